"""The plain data that passes between the driver, a node and its ranks."""

import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from scalesweep.trainables.vocabulary.axes import AXES, share_a_process


@dataclass(frozen=True)
class Measure:
    min_seconds: float = 2
    max_seconds: float = 30
    tolerance: float = 0.01
    timeout_seconds: float = 600


# The kinds of trial. All but the first only serve to choose, and their kind becomes a flag of their row.
TIME, LOOK, FIT, VERIFY = "time", "search", "fit", "verify"
ENOUGH = -1  # steps to verify: see `enough_steps`
APPLY = "apply"  # no trial, but the real training
ACCOUNT = ".account"  # the suffix of what each of its processes writes of the levers

# Ways to start a trial, each learnt from an attempt that needed it. See Relaunch.
RANKED = "ranked"  # torchrun's variables, even on one GPU
SPAWNS = "spawns"  # one process, which starts its own ranks
ONE_PROCESS = "one_process"  # one process, which drives all the cards through DataParallel
WRAPPED = "wrapped"  # a copy of a single-process script on each card, joined by DDP from outside
FIND_UNUSED = "find_unused_parameters"
TERMINAL = "terminal"


def enough_steps(step_s: float) -> int:
    """To verify a loss curve: those of three seconds, or of up to sixteen where steps are long."""
    return min(max(int(3 / step_s), min(16, int(16 / step_s)), 8), 60)


@dataclass(frozen=True)
class Job:
    """One trial, wherever it runs."""

    settings: Mapping[str, Any]  # by axis; None leaves the training's own setting alone
    device: str
    folder: str  # the working directory
    workload: str | None = None  # file.py:function or package.module:function
    params: Mapping[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    variables: Mapping[str, str | None] = field(default_factory=dict)  # the point's `env`; None unsets one
    passed: tuple[str, ...] = ()  # the axes that the training is told of, and applies itself
    swept: tuple[str, ...] = ()  # the axes that differ between the sweep's points
    measure: Measure = Measure()
    budget_s: float = math.inf  # it is stopped then, even before its timeout
    kind: str = TIME
    probe: bool = False
    profile: bool = False  # the probes also find the lines that the time goes to
    give_up_below: float = 0  # samples/s; a trial clearly slower than this ends early
    modes: tuple[str, ...] = ()
    side_effects: bool = False
    in_place: bool = False  # without an overlay, the user lets trials change the real files
    guarded: bool = False  # a lever that would change what is learned steps aside, as it must in `tune` and `apply`
    sweep_id: str = "alone"  # the trials of one sweep share their downloads
    steps: int = 0  # that it first takes from a seed, to note their losses; or ENOUGH
    seed: int = 0
    stays: bool = False  # afterwards its ranks wait for the next trial
    continues: bool = False  # it may be run by ranks that wait so
    patched: Mapping[str, bytes] = field(default_factory=dict)  # files that stand in for the folder's own, by path
    adopts: bool = False  # the script must bring the settings about by itself
    trains_on: str | None = None  # when applied: the class of the dataset that was verified

    def asked(self, axis: str) -> Any:
        """What must be in effect, or None. A workload's defaults leave what it sets up itself alone."""
        value = self.settings[axis]
        if value == "default" or (self.workload and value == AXES[axis].default and axis != "cudnn_benchmark"):
            return None
        return value

    def applied(self) -> dict[str, Any]:
        """The settings that levers put in. The training is told of the others."""
        return {axis: self.asked(axis) for axis in AXES if self.asked(axis) is not None and axis not in self.passed}

    def can_follow(self, earlier: "Job") -> bool:
        """In the same processes."""
        started = [(each.command, dict(each.variables), each.modes, each.sweep_id) for each in (self, earlier)]
        return self.continues and started[0] == started[1] and share_a_process(self.settings, earlier.settings)

    def local_ranks(self, nodes: int) -> int:
        """The processes to start on each node."""
        return 1 if self.starts_alone else int(self.settings["gpus"] // nodes)

    @property
    def starts_alone(self) -> bool:
        return SPAWNS in self.modes or ONE_PROCESS in self.modes or self.settings["strategy"] == "dp"

    @property
    def gets_rank_variables(self) -> bool:
        """On one GPU a script gets them only if it needs them: many frameworks turn DDP on at the sight of them."""
        if self.workload:
            return True
        if self.starts_alone or WRAPPED in self.modes:
            return False
        return RANKED in self.modes or self.settings["gpus"] > 1


@dataclass(frozen=True)
class NodeShare:
    """One node's share of a trial."""

    node: int = 0
    nodes: int = 1
    cards: tuple[str, ...] = ()  # entries of CUDA_VISIBLE_DEVICES, one per GPU of the trial on this node
    address: str = "127.0.0.1"  # this node's
    master: str = "127.0.0.1"
    port: int = 0


@dataclass(frozen=True)
class RankSetup:
    """All that a rank is told. A script's processes find it in their environment."""

    job: Job
    node_share: NodeShare
    rank: int
    mailbox: str  # a folder that the node's supervisor reads
    backups: str | None = None  # where to copy a file before the trial changes it, on a host without overlays
    sampler: str | None = None  # the path of py-spy
    capability: tuple[int, int] | None = None  # of the oldest card
    began: float = field(default_factory=time.monotonic)

    VARIABLE = "SCALESWEEP_TRIAL"

    def exported(self) -> dict[str, str]:
        return {self.VARIABLE: json.dumps(asdict(self))}

    def post(self, number: int) -> None:
        """For the ranks that stay, whose trials are numbered from 0."""
        (draft := Path(self.mailbox, "order.draft")).write_text(self.exported()[self.VARIABLE])
        draft.replace(draft.with_suffix(f".{number}"))

    def await_job(self, number: int) -> Job:
        while not (path := Path(self.mailbox, f"order.{number}")).exists():
            time.sleep(0.02)
        return self._parse(path.read_text()).job

    @classmethod
    def inherited(cls) -> "RankSetup":
        return cls._parse(os.environ[cls.VARIABLE])

    @classmethod
    def _parse(cls, text: str) -> "RankSetup":
        told = json.loads(text)
        job = Job(**told["job"] | {"measure": Measure(**told["job"]["measure"])})
        return cls(**told | {"job": job, "node_share": NodeShare(**told["node_share"])})


@dataclass
class Report:
    """What one rank found, or why it found nothing."""

    rank: int
    status: str = "ok"  # a trial's status; or "running", "relaunch", or "invalid" when no trial of the sweep can work
    error: str | None = None
    final: bool = True
    stays: bool = False  # the rank now waits for another trial
    diagnosed: bool = False  # the probes that split the step are done
    mode: str | None = None  # what a relaunch needs
    too_large: bool = False  # a smaller batch might have worked
    figures: dict[str, Any] = field(default_factory=dict)  # by result column
    flags: list[str] = field(default_factory=list)
    steps: dict[str, list[Any]] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)  # a verifying trial's, by step
    profile: dict[str, Any] = field(default_factory=dict)
    window: tuple[float, float] = (0, 0)  # on the node's monotonic clock
    gpus: int = 1  # how many of the trial's GPUs this process drives
    time: float = field(default_factory=time.time)

    def save(self, folder: str) -> None:
        kind = "progress" if self.status in ("ok", "running") else "fault"  # a later fault leaves the figure standing
        draft = Path(folder, f"{os.getpid()}-{kind}.draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(draft.with_suffix(".report"))


@dataclass(frozen=True)
class Inputs:
    """What a trial took from its surroundings."""

    files: frozenset[str] = frozenset()  # read, imported, or looked for
    variables: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()  # really written, and so no inputs

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(self.files | other.files, self.variables | other.variables, self.written | other.written)


@dataclass(frozen=True)
class NodeResult:
    reports: list[Report]
    log: str
    figures: dict[str, Any]
    flags: list[str]
    inputs: Inputs
    continued: bool = False  # in the processes of the trial before


class TrialError(Exception):
    """Ends a trial with a message for the user instead of a traceback."""

    status = "failed"


class TooLarge(TrialError):
    """The batch is larger than the data."""


class Unsupported(TrialError):
    status = "skipped"


class Invalid(TrialError):
    status = "invalid"


class Relaunch(TrialError):
    """The ranks must be started again, with one more of `Job.modes`."""

    status = "relaunch"

    def __init__(self, mode: str) -> None:
        super().__init__(f"The trial must be started in mode {mode}.")
        self.mode = mode
