"""Hides all that exists as the training begins from Python's collector, and makes its full passes rare."""

import contextlib
import gc
import linecache
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from scalesweep.trainables.attach import origins
from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit

_RARE = 1000  # younger passes to a full one; Python's default is 10


def _freeze() -> None:
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], _RARE)


def apply(run: Run, on: bool) -> None:
    if on:
        run.after_step[1].append(_freeze)


def observe(run: Run) -> bool:
    return gc.get_threshold()[2] >= _RARE or bool(run.job.asked("gc_freeze") and gc.get_freeze_count())


def watch(run: Run) -> None:
    """Times the collector throughout, since a few sampled steps may fall between two of its full passes."""
    if not run.job.profile:
        return
    passes = run.seen["collections"] = []
    started = 0.0

    def note(phase: str, about: dict[str, int]) -> None:
        nonlocal started
        if phase == "start":
            started = time.monotonic()
        elif about["generation"]:
            passes.append((started, time.monotonic() - started, about["generation"] == 2, origins.here()))

    run.after_step[1].append(lambda: gc.callbacks.append(note))


def collection_share(run: Run, since: float) -> float:
    """It also blames the line that calls the collector, or else the one that most often sets it off."""
    passes = [each for each in run.seen["collections"] if each[0] >= since]
    if sum(is_full for _, _, is_full, _ in passes) == 1:  # it may never come again
        passes = [each for each in passes if not each[2]]
    sites = Counter(site for *_, site in passes if site)
    calls = [site for site in sites if "collect(" in linecache.getline(site.file, site.line)]
    run.origins["gc_freeze"] = max(calls or sites, key=sites.__getitem__, default=None)
    return float(sum(seconds for _, seconds, _, _ in passes) / (time.monotonic() - since))


def suspect(run: Run, figures: dict[str, Any]) -> bool:
    return bool(figures["collection_share"] > 0.1)


@contextlib.contextmanager
def relieved(run: Run) -> Iterator[None]:
    thresholds, was_frozen = gc.get_threshold(), gc.get_freeze_count() > 1000
    _freeze()
    yield
    gc.set_threshold(*thresholds)
    if not was_frozen:
        gc.unfreeze()


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.before_training(f"import gc\ngc.freeze()\ngc.set_threshold(*gc.get_threshold()[:2], {_RARE})")
