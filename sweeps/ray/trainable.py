"""The Tune trainable. Its actor is reused and keeps a warm parent on each of its nodes; the ranks are always fresh."""

import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from scalesweep.sweeps.ray import shares
from scalesweep.sweeps.ray.shipping import Code
from scalesweep.trainables.process.node import Node
from scalesweep.trainables.process.trial import Outcome, run_trial
from scalesweep.trainables.vocabulary.job import Invalid, Job, NodeResult, NodeShare


@dataclass(frozen=True)
class Order:
    """A Tune trial's whole configuration."""

    job: Job
    bundles: list[dict[str, float]]
    selectors: list[dict[str, str]]


class Member(Node):
    """A node of the trial's placement group."""

    def __init__(self, code: Code, threads: str | None) -> None:
        super().__init__(threads)
        self._scratch = Path(tempfile.gettempdir(), f"scalesweep-code-{ray.get_runtime_context().get_worker_id()}")
        self._folder = code.place(self._scratch)

    def node_share(self, count: int) -> NodeShare:
        return shares.take(count)

    def start(self, job: Job, node_share: NodeShare) -> None:
        super().start(replace(job, folder=str(self._folder)), node_share)

    def stop(self) -> NodeResult:
        """Names the files of a shipped copy as the driver knows them."""
        result = super().stop()
        files, written = (
            frozenset(name.removeprefix(str(self._scratch)) for name in names)
            for names in (result.inputs.files, result.inputs.written)
        )
        return replace(result, inputs=replace(result.inputs, files=files, written=written))

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._scratch, ignore_errors=True)


class _Remote:
    """A Member on another node."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def node_share(self, count: int) -> Any:
        return ray.get(self._actor.node_share.remote(count))

    def wait_until_ready(self) -> None:
        ray.get(self._actor.wait_until_ready.remote())

    def start(self, job: Job, node_share: NodeShare) -> None:
        ray.get(self._actor.start.remote(job, node_share))

    def poll(self, seconds: float) -> Any:
        return ray.get(self._actor.poll.remote(seconds))

    def stop(self) -> NodeResult:
        result: Any = ray.get(self._actor.stop.remote())
        return result

    def close(self) -> None:
        self._actor.close.remote()


class Trial(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        order: Order | None = config.get("order")
        if order is None:
            return None
        labels = {"bundle_label_selector": order.selectors} if any(order.selectors) else {}
        return tune.PlacementGroupFactory(order.bundles, "STRICT_SPREAD", **labels)

    def setup(self, config: dict[str, Any], code: Code, threads: str | None) -> None:  # type: ignore[override]
        group = ray.util.get_current_placement_group()
        assert group
        others = [
            ray.remote(Member)
            .options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            .remote(code, threads)
            for index, bundle in enumerate(config["order"].bundles)
            if index
        ]
        self._members: list[Member | _Remote] = [Member(code, threads), *map(_Remote, others)]

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        job: Job = self.config["order"].job
        began = time.monotonic()
        try:
            for member in self._members:
                member.wait_until_ready()
        except Invalid as error:
            return {"done": True, "outcome": Outcome(error.status, str(getattr(error, "cause", error)))}
        taken = [member.node_share(job.settings["gpus"] // len(self._members)) for member in self._members]
        job = replace(job, budget_s=job.budget_s - (time.monotonic() - began))
        return {"done": True, "outcome": run_trial(job, self._members, shares.joined(taken))}

    def cleanup(self) -> None:
        for member in self._members:
            member.close()
