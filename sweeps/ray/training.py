"""The real training on a cluster: on as many GPUs and nodes as it was tuned for, started as its trials were."""

import contextlib
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scalesweep.sweeps.ray import cluster
from scalesweep.sweeps.ray.placement import Nodes
from scalesweep.sweeps.ray.shipping import Code
from scalesweep.trainables.process.background import Background
from scalesweep.trainables.vocabulary.errors import InputError, SweepError
from scalesweep.trainables.vocabulary.job import Job, NodeShare

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 30  # between SIGTERM and SIGKILL, for the peers of a rank that has failed


class _Host:
    def prepare(self, code: Code, name: str, gpus: int) -> tuple[NodeShare, str, str]:
        """Its share, its name, and the folder to run in. A copy of the code stays, with what the training writes."""
        from scalesweep.sweeps.ray import shares

        self._folder = str(code.place(Path.home() / "scalesweep/trainings" / name))
        return shares.take(gpus), socket.gethostname(), self._folder

    def start(self, job: Job, node_share: NodeShare, threads: str | None) -> None:
        self._ranks = Background(replace(job, folder=self._folder), node_share, threads)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._ranks, method)(*arguments)


class OnCluster:
    def __init__(self, hosts: dict[Any, str]) -> None:
        """`hosts` has the name of each actor's machine."""
        self._hosts = hosts
        self._signals: list[int] = []
        self._failure: tuple[int, float] | None = None  # the first rank's status, and when it was seen
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: self._signals.append(number))

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        import ray

        answers = []
        for host, name in self._hosts.items():
            try:
                answers.append(ray.get(host.call.remote(method, *arguments)))
            except ray.exceptions.RayActorError:
                raise SweepError(f"{name} was lost, and the training with it. Resume from its checkpoint.") from None
        return answers

    def accounts(self) -> list[dict[str, Any]]:
        return [account for each in self.ask("accounts") for account in each]

    def wait(self, seconds: float) -> int | None:
        """The status of the first rank that failed, or 0; or None while any is running."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            polled = self.ask("poll")
            print("".join(text for _, text in polled), end="", file=sys.stdout, flush=True)
            statuses = [status for own, _ in polled for status in own]
            if not self._failure and (failed := next(filter(None, statuses), None)):
                self._failure = failed, time.monotonic()
                self._signals.append(signal.SIGTERM)
            if None not in statuses:
                return self._failure[0] if self._failure else 0
            if self._failure and time.monotonic() > self._failure[1] + _GRACE_SECONDS:
                self._signals.append(signal.SIGKILL)
            while self._signals:
                self.ask("send", self._signals.pop(0))
            if not any(text for _, text in polled):
                time.sleep(0.2)
        return None


@contextlib.contextmanager
def started(
    address: str, job: Job, code: Code, avoided: Sequence[str], say: Callable[[str], None]
) -> Iterator[OnCluster]:
    with cluster.connect(address, job.device) as connected:
        import ray
        from ray.util.placement_group import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        from scalesweep.sweeps.ray import shares

        connected.avoid(avoided, must_exist=False)
        nodes = Nodes(connected.shapes(), job.device, pack=False)
        if (placement := nodes.take(job.settings)) is None:
            raise InputError(f"The recipe does not fit. {nodes.why_not(job.settings)} Add nodes, or run `tune` here.")
        selectors: Any = list(map(connected.selector, placement.shapes))
        labels = {"bundle_label_selector": selectors} if any(selectors) else {}
        group = placement_group(list(map(dict, placement.bundles)), "STRICT_SPREAD", **labels)
        with contextlib.ExitStack() as stack:
            stack.callback(remove_placement_group, group)
            if not group.wait(10):
                say("waiting for nodes to come free.")
                ray.get(group.ready())
            remote: Any = ray.remote(_Host)
            hosts = [
                remote.options(
                    num_cpus=bundle.get("CPU", 0),
                    num_gpus=bundle.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                ).remote()
                for index, bundle in enumerate(placement.bundles)
            ]
            name, gpus = time.strftime("%Y-%m-%d-%H%M%S"), job.settings["gpus"] // len(hosts)
            prepared = zip(hosts, ray.get([host.prepare.remote(code, name, gpus) for host in hosts]), strict=True)
            # Rank 0 writes the checkpoints, which are best found on the machine where the command was given.
            places = dict(sorted(prepared, key=lambda each: each[1][1] != socket.gethostname()))
            say(f"training in {' and '.join(f'{folder} on {host}' for _, host, folder in places.values())}.")
            job = replace(job, settings={**job.settings, "nodes": len(hosts)})
            placed = zip(places, shares.joined([node_share for node_share, _, _ in places.values()]), strict=True)
            ray.get([host.start.remote(job, node_share, connected.users_threads()) for host, node_share in placed])
            training = OnCluster({host: place[1] for host, place in places.items()})
            yield training
            training.ask("close")
