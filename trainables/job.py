"""The plain data that passes between the driver, a node and its ranks."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measure:
    min_seconds: float = 2
    max_seconds: float = 30
    tolerance: float = 0.01
    timeout_seconds: float = 600


@dataclass(frozen=True)
class Job:
    """One trial, wherever it runs."""

    settings: Mapping[str, Any]  # by axis; for a script, None leaves the script's own setting alone
    device: str
    folder: str  # the working directory
    workload: str | None = None  # file.py:function or package.module:function
    params: Mapping[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    passed: tuple[str, ...] = ()  # the axes that reach the command through a placeholder
    swept: tuple[str, ...] = ()  # the axes that differ between the sweep's points
    measure: Measure = Measure()
    probe: bool = False
    replays_only: bool = False  # the probes that a search needs; with loader workers, they come first
    give_up_below: float = 0  # samples/s; a trial clearly slower than this ends early
    prune_below: float = 0  # samples/s; a search's trial that replays its batches slower than this is not measured
    mode: str | None = None  # how to start the ranks, when the usual way turned out wrong; see Relaunch


@dataclass(frozen=True)
class Seat:
    """One node's share of a trial."""

    node: int = 0
    nodes: int = 1
    cards: tuple[str, ...] = ()  # entries of CUDA_VISIBLE_DEVICES, one per GPU of the trial on this node
    address: str = "127.0.0.1"  # this node's
    master: str = "127.0.0.1"
    port: int = 0


@dataclass
class Report:
    """What one rank found, or why it found nothing."""

    rank: int
    status: str = "ok"  # a trial's status; or "running", "relaunch", or "invalid" when no trial of the sweep can work
    error: str | None = None
    final: bool = True
    figures: dict[str, Any] = field(default_factory=dict)  # by result column
    flags: list[str] = field(default_factory=list)
    steps: dict[str, list[Any]] = field(default_factory=dict)
    window: tuple[float, float] = (0, 0)  # on the node's monotonic clock
    gpus: int = 1  # how many of the trial's GPUs this process drives
    time: float = field(default_factory=time.time)

    def save(self, folder: str) -> None:
        kind = "progress" if self.status in ("ok", "running") else "fault"  # a later fault leaves the figure standing
        draft = Path(folder, f"{os.getpid()}-{kind}.draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(draft.with_suffix(".report"))


@dataclass(frozen=True)
class NodeResult:
    reports: list[Report]
    log: str
    figures: dict[str, Any]
    flags: list[str]


class TrialError(Exception):
    """Ends a trial with a message for the user instead of a traceback."""

    status = "failed"


class Unsupported(TrialError):
    status = "skipped"


class Invalid(TrialError):
    status = "invalid"


class Relaunch(TrialError):
    """The ranks must be started another way. The message is the `Job.mode` to use."""

    status = "relaunch"
