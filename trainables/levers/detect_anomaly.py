"""Autograd's anomaly mode, which the training's own calls can no longer change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit


def watch(run: Run) -> None:
    run.steps.on_first_backward.append(lambda: run.seen.update(detect_anomaly=torch.is_anomaly_enabled()))


def apply(run: Run, on: bool) -> None:
    torch._C.set_anomaly_enabled(on, True)
    vars(torch)["set_anomaly_enabled"] = lambda *_, **__: None


def observe(run: Run) -> bool | None:
    return run.seen.get("detect_anomaly")


def suspect(run: Run, figures: dict[str, Any]) -> bool:
    return bool(observe(run))


@contextlib.contextmanager
def relieved(run: Run) -> Iterator[None]:
    setter, was_on = torch.set_anomaly_enabled, torch.is_anomaly_enabled()
    apply(run, False)
    yield
    vars(torch)["set_anomaly_enabled"] = setter
    torch._C.set_anomaly_enabled(was_on, True)


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    return sites.before_training(f"torch.autograd.set_detect_anomaly({on})  # and remove any `with detect_anomaly()`")
