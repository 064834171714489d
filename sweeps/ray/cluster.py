"""Ray itself: starting or joining it, and asking what nodes it has or may add."""

import contextlib
import importlib.metadata
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import psutil

from scalesweep.sweeps.ray import autoscaler, signals
from scalesweep.sweeps.ray.placement import Shape
from scalesweep.trainables.process import cards
from scalesweep.trainables.timing import limits
from scalesweep.trainables.vocabulary.errors import InputError, SweepError, suggest
from scalesweep.trainables.vocabulary.job import Invalid
from scalesweep.trainables.vocabulary.secrets import redact

_DEVICES = ("auto", "cuda", "cpu")
_JOIN_SECONDS = 900
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AIR_NEW_OUTPUT": "0"}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # serve on loopback only
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets those that the user has not, for the length of the block."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def check_device(device: str) -> None:
    if device not in _DEVICES:
        raise InputError(f"--device {device}: unknown device. {suggest(device, _DEVICES)}")


@contextlib.contextmanager
def connect(address: str | None, device: str) -> Iterator["Cluster"]:
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with variables(_QUIET | (_EMBEDDED if address == "local" else {})):
        import ray

        if ray.is_initialized():  # the caller's own
            yield Cluster(embedded=False)
            return
        options: dict[str, Any] = {}
        if address == "local":
            try:
                gpus = 0 if device == "cpu" else cards.count()
            except Invalid as error:
                raise SweepError(str(error)) from None
            options = {"num_cpus": limits.cores(), "num_gpus": gpus, "object_store_memory": 2**28}
            options["include_dashboard"] = False
        else:
            _knock(address)
        earlier = psutil.Process().children(recursive=True)
        try:
            try:
                with signals.held():
                    ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
            except (ConnectionError, ValueError) as error:
                raise InputError(redact(f"Ray at '{address}' cannot be used: {error}")) from None
            yield Cluster(embedded=address == "local")
        finally:
            started = [each for each in psutil.Process().children(recursive=True) if each not in earlier]
            ray.shutdown()
            for process in started if address == "local" else ():  # an agent that is still starting outlives Ray
                with contextlib.suppress(psutil.Error):
                    if "agent" in " ".join(process.cmdline()).lower():
                        process.kill()


def _knock(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    if address == "auto":
        return
    name, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise InputError(
            redact(f"--address {address}: give 'auto' or the head's HOST:PORT. From outside, use `ray job submit`.")
        )
    try:
        socket.create_connection((name.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(redact(f"--address {address}: nothing answers ({error}). Is Ray running there?")) from None


def _names(node: Mapping[str, Any]) -> tuple[str, str]:
    return node["NodeManagerHostname"], node["NodeManagerAddress"]


class Cluster:
    def __init__(self, embedded: bool) -> None:
        import ray

        self.embedded = embedded
        self.live: dict[str, Shape] = {}  # by node id
        self.lost: list[str] = []  # the names of nodes that have died since they were seen
        self._addresses: dict[str, tuple[str, str]] = {}  # each node's name and address
        self._avoided: set[str] = set()  # names and addresses
        self._others: set[str] = set()  # the ids of their nodes
        self._cards: dict[str, str] = {}  # Ray gives cards of 40 and 80 GB one type
        session = ray.get_runtime_context().get_session_name()
        self._file, self._launched = ({}, 0.0) if embedded else autoscaler.cluster_file(session)

    def avoid(self, hosts: Iterable[str], must_exist: bool = True) -> None:
        import ray

        known = {name for node in ray.nodes() for name in _names(node)}
        known |= set(self._file.get("provider", {}).get("worker_ips", ()))
        for host in (each for each in hosts if must_exist and each not in known):
            raise InputError(f"avoid_hosts: the cluster has no host {host}. {suggest(host, sorted(known))}")
        self._avoided = set(hosts)

    def shapes(self) -> Counter[Shape]:
        """Looks at the cluster again. Counts the nodes that an autoscaler may add."""
        import ray

        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self.lost += ("{} ({})".format(*self._addresses[node]) for node in self.live if node not in alive)
        self._others = {number for number, node in alive.items() if self._avoided.intersection(_names(node))}
        self._avoided.update(name for number in self._others for name in _names(alive[number]))
        nodes = [node for number, node in alive.items() if number not in self._others]
        self.live = {node["NodeID"]: Shape.of(node["Resources"]) for node in nodes}
        if not self.embedded:
            new = [node for node in nodes if node["NodeID"] not in self._addresses]
            self._check_versions(new)
            self._cards |= self.ask(cards.kind, [node["NodeID"] for node in new if node["Resources"].get("GPU")])
            self.live = {node: replace(shape, card=self._cards.get(node, "")) for node, shape in self.live.items()}
        counts = Counter(self.live.values())
        for shape, most in autoscaler.most_nodes(self._file).items():
            # Until a node is up, its type may not be known by card.
            same = [live for live in counts if (live.gpus, live.cpus) == (shape.gpus, shape.cpus)]
            shape = next((live for live in same if shape.accelerator in ("", live.accelerator)), shape)
            counts[shape] = max(counts[shape], most)
        return counts

    def users_threads(self) -> str | None:
        """OMP_NUM_THREADS, unless it is the 1 that `ray up`, `ray submit` and Ray's jobs export."""
        threads = os.environ.get("OMP_NUM_THREADS")
        return None if threads == "1" and not self.embedded else threads

    def absent(self) -> list[str]:
        """The machines in the cluster file that have not joined."""
        joined = {name for node in self.live for name in self._addresses.get(node, ())}
        return autoscaler.absent(self._file, joined | self._avoided)

    def joining_seconds(self) -> float:
        """How much longer an absent machine may only be slow: `ray up` returns before the workers are installed."""
        return max(0, self._launched + _JOIN_SECONDS - time.time()) if self.absent() else 0

    def may_gain_gpus(self) -> bool:
        """KubeRay does not tell a driver which workers its autoscaler could add."""
        return bool(self.absent()) or (not self.embedded and "RAY_CLUSTER_NAME" in os.environ)

    def ask(self, function: Callable[[], Any], nodes: Iterable[str] | None = None) -> dict[str, Any]:
        """What a function returns on each live node, by the node's id."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if self.embedded:
            return dict.fromkeys(self.live, function())
        remote, answers = ray.remote(num_cpus=0)(lambda: function()), {}
        asked = {
            node: remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
            for node in (self.live if nodes is None else nodes)
        }
        for node, answer in asked.items():
            with contextlib.suppress(ray.exceptions.RayError):  # a node that is dying will get no trial
                answers[node] = ray.get(answer, timeout=120)
        return answers

    def _check_versions(self, nodes: list[dict[str, Any]]) -> None:
        def version() -> str:  # nested, so that it travels by value to nodes that lack this package
            try:
                return importlib.metadata.version("scalesweep")
            except importlib.metadata.PackageNotFoundError:
                return "none"

        versions = self.ask(version, [node["NodeID"] for node in nodes])
        for node in nodes:
            self._addresses[node["NodeID"]] = _names(node)
            if (theirs := versions.get(node["NodeID"])) and theirs != version():
                raise SweepError(
                    f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) has scalesweep version "
                    f"{theirs}, and this machine has {version()}. Install the same version on every node."
                )

    def selector(self, shape: Shape) -> dict[str, str]:
        """Keeps a reservation for a whole small node off a larger one, where it would leave room for a neighbour."""
        larger = [
            node
            for node, other in self.live.items()
            if other != shape and other.gpus >= shape.gpus and other.cpus >= shape.cpus
        ]
        barred = sorted({*larger, *self._others})
        return {"ray.io/node-id": f"!in({','.join(barred)})"} if barred else {}
