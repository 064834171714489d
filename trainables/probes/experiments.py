"""Choices of the script's that may cost time. Each is undone for a few steps, which measures what its cure gains."""

import contextlib
import statistics
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data import DataLoader

from scalesweep.trainables import levers
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes.replay import Stopwatch
from scalesweep.trainables.timing import limits
from scalesweep.trainables.vocabulary.job import Report

Cure = Callable[[], AbstractContextManager[Any]]
Cures = dict[str, Cure | None]  # by kind of finding; None where it is not suspected. All ranks have the same keys
_TURNS_MS = 1200  # a turn of a long step is a single one, and the host's speed drifts, so it gets several turns
_LEAST_TURNS, _MOST_TURNS, _BRIEF_STEP_MS = 2, 4, 100
_DOUBTFUL, _SURE_TURNS, _STEADY_STEP_MS = (1.1, 1.6), 3, 3000  # one slow step may give such a gain, unless it is long


def on_the_loader(run: Run, report: Report) -> Cures:
    """Those that are tried on the script's own batches."""
    figures, cores = report.figures, max(1, limits.cores() // limits.local_ranks())
    on_card, step_ms = run.job.device == "cuda", figures["step_ms"] - figures["restart_ms"]
    # A few steps would live on the batches that starved workers had fetched ahead.
    is_starved = figures.get("workers") and figures["wait_ms"] - figures["restart_ms"] > 0.25 * step_ms
    waits = figures["wait_ms"] > 0.1 * figures["step_ms"]
    has_few_threads = not on_card and not figures.get("workers") and 4 * figures["threads"] <= cores
    suspects: dict[str, tuple[Any, dict[str, Any]]] = {
        # cuDNN tries all its algorithms again on each new shape.
        "shapes": (
            on_card and figures["cudnn_benchmark"] and (figures["input_shapes"] or 0) > 1,
            {"cudnn_benchmark": False},
        ),
        "threads": (figures["threads"] > cores or (has_few_threads and run.origins.get("threads")), {"threads": cores}),
        "rows": (figures.get("batched_fetch") is False and not figures["workers"] and waits, {"batched_fetch": True}),
        "nosync": (figures.get("no_sync") is False, {"no_sync": True}),
        "unused": (figures.get("static_graph") is False and not figures["cuda_graphs"], {"static_graph": True}),
        "collection": (figures["collection_share"] > 0.1, {"gc_freeze": True}),
        "anomaly": (figures.get("detect_anomaly"), {"detect_anomaly": False}),
        "deterministic": (
            figures["deterministic"] if on_card else torch.are_deterministic_algorithms_enabled(),
            {"deterministic": False},
        ),
    }
    cures = {kind: _lever(run, cure) if is_it and not is_starved else None for kind, (is_it, cure) in suspects.items()}
    return cures | {"iterator": (lambda: _one_iterator(run)) if waits and _drops_iterators(run, report) else None}


def on_a_replay(run: Run, report: Report) -> Cures:
    """Those that a script might not survive, and that therefore come last. They would part ranks."""
    figures, rows = report.figures, report.profile["rows"]
    libraries = torch.backends.cudnn if run.job.device == "cuda" else torch.backends.mkldnn
    is_compiling = any(row["part"] == "compiling" for row in rows)
    suspects = {
        "autocast": (figures["precision"] in ("bf16", "fp16"), _without_autocast),
        "compiled": (
            figures["compile"] and not is_compiling and hasattr(torch.compiler, "set_stance"),
            lambda: torch.compiler.set_stance("force_eager"),
        ),
        "backend": (not libraries.enabled, lambda: _switched_on(libraries)),
    }
    # What the point asked for is no choice of the script's.
    is_own = {"autocast": not run.job.asked("precision"), "compiled": not run.job.asked("compile"), "backend": True}
    return {kind: cure if is_it and is_own[kind] else None for kind, (is_it, cure) in suspects.items()}


def _lever(run: Run, settings: dict[str, Any]) -> Cure:
    return lambda: levers.installed(run.training, settings)


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with Patches() as patches:

        @patches.around(torch.autocast, "__enter__")
        def enter(original: Function, region: Any) -> Any:
            region._enabled = False
            return original(region)

        yield


@contextlib.contextmanager
def _switched_on(library: Any) -> Iterator[None]:
    library.enabled = True
    yield
    library.enabled = False


def _drops_iterators(run: Run, report: Report) -> bool:
    """Whether the script begins its loader again long before that has run out."""
    starts, current = report.steps["epoch_start"], run.iterations.current
    if current is None or run.iterations.loader() is None or sum(starts) < 4:
        return False
    period = len(starts) / sum(starts) * run.ledger.usual()[0]  # in batches
    return 2 * period < current.length if current.length else period < 2


@contextlib.contextmanager
def _one_iterator(run: Run) -> Iterator[None]:
    trained, kept = run.iterations.loader(), list[Any]()

    def endless(original: Function) -> Iterator[Any]:
        while True:
            yield from original(trained)

    with Patches() as patches:

        @patches.around(DataLoader, "__iter__")
        def iterate(original: Function, loader: DataLoader[Any]) -> Any:
            if loader is not trained:
                return original(loader)
            kept[:] = kept or [endless(original)]
            return kept[0]

        yield


def _is_doubtful(gain: float) -> bool:
    return _DOUBTFUL[0] < gain < _DOUBTFUL[1]


def measure(run: Run, figures: dict[str, Any], cures: Cures) -> Generator[None, None, dict[str, float]]:
    """How many times faster each cure makes the step."""
    gains, whole_ms = {}, figures["step_ms"]
    for kind, cure in cures.items():
        if run.peers.agree([cure is None])[0] or cure is None:
            continue
        # A replay does not wait, and a few steps meet no restart.
        fixed_ms = figures["wait_ms"] if run.taps.replay else 0 if kind == "iterator" else figures["restart_ms"]
        before, after = [] if run.taps.replay else [whole_ms - fixed_ms], list[float]()
        stopwatch = Stopwatch(run, (whole_ms - fixed_ms) / 1000)
        turns = _LEAST_TURNS if whole_ms < _BRIEF_STEP_MS else max(1, min(_MOST_TURNS, _TURNS_MS // whole_ms))
        turns = 1 if kind == "collection" else int(run.peers.agree([turns])[0])  # its pauses are too rare for turns
        may_go_on = kind != "collection" and whole_ms <= _STEADY_STEP_MS  # ranks may differ in this, so they vote
        for turn in range(max(turns, _SURE_TURNS)):
            if turn >= turns and not run.peers.agree([may_go_on and _is_doubtful(min(before) / min(after))])[0]:
                break
            if turn or not before or turns > 1:
                stopwatch.step_s = (whole_ms - fixed_ms) / 1000
                before.append((yield from stopwatch.time_ms(1)))
            with cure():
                steps, timed = stopwatch.length(), (yield from stopwatch.time_ms(1))
                after.append((yield from stopwatch.time_ms(1)) if stopwatch.length() > 3 * steps else timed)
        usual = min if turns > 1 else statistics.median_low  # a lone step may be lucky, too
        cured_ms = (whole_ms - fixed_ms) * usual(after) / usual(before) + fixed_ms
        gains[kind] = whole_ms / cured_ms
    return gains
