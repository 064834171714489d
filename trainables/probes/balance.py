"""How long ranks wait for each other, where the slowest of them changes from step to step."""

import inspect
import re
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.timing.clock import Mark
from scalesweep.trainables.training import batches, origins
from scalesweep.trainables.training.origins import Site

# An index by rank, but not a stride by it, which deals evenly.
_DEALS = re.compile(r"^[^#]*\w\[(?![^\]]*::)[^\]]*rank\b")


class Balance:
    """A rank's own time runs from the end of one backward pass, where all meet, until its next gradients are ready."""

    def __init__(self, run: Run, patches: Patches) -> None:
        self._run = run
        self._spans: list[list[tuple[Mark, Mark]]] = [[]]  # by step
        self._sizes = [0]  # of the models' inputs
        self._met: Mark | None = None
        if run.job.settings["gpus"] > 1 and run.peers.uses_ddp:
            patches.add(run.steps.around_backward, self._backward)
            for model in run.trained():
                patches.set(model, "call", self._sized(model.call))

    def _sized(self, inner: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                self._sizes[-1] += sum(each.numel() for each in batches.reachable_tensors((args, kwargs)))
            return inner(*args, **kwargs)

        return call

    def _backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        clock, ready = self._run.clock, list[Mark]()
        engine: Any = torch.autograd.Variable._execution_engine
        for node in [each.grad_fn for each in batches.tensors(tensors) if each.grad_fn][:1]:
            # Queued this early, it runs before DDP's own callback, which waits for the exchange.
            node.register_prehook(lambda _: engine.queue_callback(lambda: ready.append(clock.mark())))
        inner(tensors, *args, **kwargs)
        if self._met and ready:
            self._spans[-1].append((self._met, ready[0]))
        self._met = clock.mark()

    def end_step(self) -> None:
        self._spans.append([])
        self._sizes.append(0)

    def figures(self, step_ms: float) -> dict[str, float]:
        """As shares of a step of this length. Every rank must ask."""
        clock, sampled_s = self._run.clock, step_ms / 1000
        clock.wait(clock.mark())
        own = [sum(clock.between(*span) for span in spans) for spans in self._spans[1:-1]]
        ranks = self._run.peers.gather(list(zip(self._sizes[1:-1], own, strict=True)))
        steps = [step for step in zip(*ranks, strict=False) if all(seconds for _, seconds in step)]
        if len(ranks) < 2 or not steps:
            return {}
        means = [statistics.fmean(seconds for _, seconds in step) for step in steps]
        # The rank with the largest input is chosen without a look at the times, so their noise cancels.
        largest = [statistics.fmean(seconds for size, seconds in step if size == max(step)[0]) for step in steps]
        slowest = [max(seconds for _, seconds in step) for step in steps]
        return {
            "uneven_share": max(0, statistics.fmean(largest) - statistics.fmean(means)) / sampled_s,
            "waiting_share": statistics.median(map(float.__sub__, slowest, means)) / sampled_s,
        }


def site(loader: Any, made_at: Site | None) -> Site | None:
    """The line that deals samples out by rank, in the loader's sampler or in a function that its statement names."""
    for code in _candidates(loader, made_at):
        try:
            file, (lines, first) = inspect.getfile(code), inspect.getsourcelines(code)
        except (OSError, TypeError):
            continue
        if origins.owner(file) is None and (found := [at for at, text in enumerate(lines) if _DEALS.search(text)]):
            return Site(file, first + found[0])
    return made_at


def _candidates(loader: Any, made_at: Site | None) -> Iterator[Any]:
    yield from (type(getattr(loader, name, None)) for name in ("batch_sampler", "sampler"))
    for module in list(sys.modules.values()) if made_at else ():
        if made_at and vars(module).get("__file__") == made_at.file:
            yield from filter(inspect.isfunction, map(vars(module).get, re.findall(r"\w+", made_at.text())))
