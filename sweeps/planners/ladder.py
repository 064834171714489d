"""The levers that `tune` has kept and rejected so far, and those that are still worth a trial."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from scalesweep.analysis.diagnosis.flags import FLAGS, has
from scalesweep.analysis.diagnosis.remedies import Change, Step, changes
from scalesweep.analysis.report import digits
from scalesweep.analysis.stats import runs
from scalesweep.sweeps.config import freedom
from scalesweep.sweeps.config.grid import Point
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.schedule import Row
from scalesweep.trainables.vocabulary.axes import LIVE_AXES, label

WORTH = 1.05  # the least gain of one lever in its look
SLOWEST = "compile", "cudnn_benchmark"  # either look may take minutes, and the first has more to gain
_CLOSE = 0.8, 1.25  # gains that the host's drift could explain or hide
_CLEARLY_SHORTER = 1.15
_HARMS = 0.8  # on a CPU, where no wait for a card can come to hide its cost, such a lever is not tried again
_PAUSES_DIFFER = 1.3
_AGAIN = 1.5  # a lever that gained nothing is tried again once the rest has become this much faster
# A lever that cuts one of these so far, and gains nothing, is hidden by another limit. The replay is the noisier.
_HIDDEN = {"kernel_ms": 0.9, "replay_device_ms": 0.75, "busy_cores": 0.5}
_OF_KERNELS = {"precision", "channels_last", "cudnn_benchmark"}  # if these lengthen them, no other limit is the cause
_FAILURES = "skipped", "failed"
_DISQUALIFYING = {
    "nonfinite_loss": "The loss overflowed, or became NaN.",
    "skipped_steps": "The gradients overflowed, so the scaler skipped over a tenth of the steps.",
    "skipped_batches": "The script gave up batches, as after running out of memory.",
    "recompiles": FLAGS["recompiles"],
}


@dataclass(frozen=True)
class Stage:
    """The script with some levers. `added` are those that the last kept stage lacks."""

    point: Point
    row: Row
    added: Mapping[str, Any] = field(default_factory=dict)
    gain: float = 1  # over that stage

    @property
    def is_cold(self) -> bool:
        """Whether its trial started the script."""
        return self.row.get("switch_s") is None


@dataclass(frozen=True)
class Candidate:
    change: Change
    on: Stage  # whose diagnosis suggested it

    @property
    def point(self) -> Point:
        return self.on.point.changed(self.change.settings)


@dataclass(frozen=True)
class Rejection:
    settings: Mapping[str, Any]
    reason: str
    status: str = "ok"
    until: float = math.inf  # the rate above which it is worth another try


class Ladder:
    def __init__(self, sweep: Sweep, device: str, first: Row) -> None:
        self.stages = [Stage(sweep.points[0], first)]
        self.rejected: dict[str, Rejection] = {}  # by the lever's label
        self._sweep, self._device = sweep, device
        self._hidden: Stage | None = None  # its lever gains only once the next limit is lifted too
        self._again: dict[str, list[float]] = {}  # the rates of each stage that was measured again
        self._looked: dict[str, str] = {}  # each look's status, by its point

    def open(self) -> list[Candidate]:
        """Most promising first, except that those come late which need another start, or take long."""
        beside = self._open(self._hidden, math.inf) if self._hidden else iter(())
        found = [*list(beside)[:1], *self._open(self.stages[-1], self.stages[-1].row["samples_per_s"])]
        return sorted(found, key=lambda each: _lateness(each.change.settings))

    def untried(self) -> list[Mapping[str, Any]]:
        """A second try of what has failed is not worth a larger budget."""
        found = [each.change.settings for each in self.open()]
        return [each for each in found if getattr(self.rejected.get(_lever(each)), "status", None) not in _FAILURES]

    def _open(self, stage: Stage, rate: float) -> Iterator[Candidate]:
        suggested = changes(Step.of(stage.row, self.stages[0].row, self._sweep.budget_seconds or math.inf))
        listed = [Change(settings, 0) for settings in freedom.listed(self._sweep)]
        for change in (*listed, *suggested):
            settings = change.settings if change in listed else freedom.permitted(self._sweep, change.settings)
            if not settings:
                continue
            axis, value = next(iter(settings.items()))
            if any(value in (each.row.get(axis), each.added.get(axis)) for each in (*self.stages, stage)):
                continue  # it is in effect, or has been bettered
            before, other = self.rejected.get(_lever(settings)), change.after
            if before and rate <= before.until:
                continue
            is_moot = (
                other and other[0] not in change.settings and not freedom.permitted(self._sweep, dict([other[:2]]))
            )
            if (
                other
                and not is_moot
                and getattr(self.rejected.get(label({other[0]: other[1]})), "status", None) != other[2]
            ):
                continue
            candidate = Candidate(replace(change, settings=settings), stage)
            if candidate.point.id not in self._looked and not candidate.point.conflict(self._device):
                yield candidate

    def reject(self, candidate: Candidate, reason: str, status: str = "ok", until: float = math.inf) -> None:
        """Beside a hidden lever the fault may be that one's, so only a lever that cannot act is ruled out."""
        settings = candidate.change.settings
        if candidate.on is self._hidden and reason.startswith(tuple(candidate.on.added)):
            self._hidden = None
        elif candidate.on is self.stages[-1] or status == "skipped":
            self.rejected[_lever(settings)] = Rejection(settings, reason, status, until)

    def _is_stale(self) -> bool:
        """Whether the last stage was timed only before its probes, whose profiler slows a card's later launches."""
        return self._device == "cuda" and self.stages[-1].is_cold and self.stages[-1].point.id not in self._again

    def _gain(self, row: Row, again: Row | None = None) -> float:
        """Over the last stage just before and after, or as it usually is if that is faster: one look may be slow."""
        first, kept = self.stages[0].row, self.stages[-1]
        is_first_stale = self._device == "cuda" and kept.is_cold
        rates = [kept.row["samples_per_s"]] * (not is_first_stale) + self._again.get(kept.point.id, [])
        later = [again["samples_per_s"]] if again and again["samples_per_s"] else []
        around = statistics.geometric_mean(rates[-1:] + later or [kept.row["samples_per_s"]])
        rate = max(around, statistics.median(rates + later)) if len(rates + later) > 2 else around
        before = {**kept.row, "samples_per_s": rate}
        for name in runs.PAUSES:  # a shorter one may be the work of an earlier lever, whose look did not meet it
            is_own = name == "checkpoint_ms" and row.get("background_saves") != before.get("background_saves")
            if row.get(name) and not (before.get(name) or is_own):
                before[name] = min(row[name], first.get(name) or math.inf)
        return whole_rate(self._with_pauses(row), first) / whole_rate(before, first)

    def _with_pauses(self, row: Row) -> Row:
        """Those that its look did not meet are as the last stage's were, unless that is the script's own."""
        kept = self.stages[-1].row if len(self.stages) > 1 else {}
        return {**row, **{name: kept[name] for name in runs.PAUSES if kept.get(name) and not row.get(name)}}

    def is_close(self, row: Row) -> bool:
        """The host's drift does not move kernels. So a gain is no close call if they are clearly shorter too."""
        if not row["samples_per_s"]:
            return False
        gain, kept = self._gain(row), self.stages[-1].row
        shortened = (kept.get("kernel_ms") or 0) / (row.get("kernel_ms") or math.inf)
        if self._device == "cuda" and gain >= WORTH and shortened >= _CLEARLY_SHORTER:
            return False
        return (0 if self._is_stale() else _CLOSE[0]) < gain < _CLOSE[1]

    def is_ahead(self, row: Row, again: Row | None) -> bool:
        return self._gain(row, again) >= WORTH

    def judge(self, candidate: Candidate, row: Row, again: Row | None) -> Stage | None:
        """The next stage, if its look was faster than the last stage before it, and `again` after it."""
        settings, before, rate = candidate.change.settings, candidate.on.row, self.stages[-1].row["samples_per_s"]
        self._looked[candidate.point.id] = row["status"]
        raised = [reason for flag, reason in _DISQUALIFYING.items() if has(row, flag) and not has(before, flag)]
        if has(row, f"no_effect:{next(iter(settings))}"):
            raised.append("It has nothing to act on here.")
        if not row["samples_per_s"] or raised:
            self.reject(candidate, raised[0] if raised else row["error"], row["status"])
            return None
        added = {**candidate.on.added, **settings} if candidate.on is self._hidden else settings
        gain = self._gain(row, again)
        stage, self._hidden = Stage(candidate.point, self._with_pauses(row), added, gain), None
        if again and again["samples_per_s"]:
            self._again.setdefault(self.stages[-1].point.id, []).append(again["samples_per_s"])
        if gain >= WORTH:
            return stage
        cuts = [(row.get(name) or math.inf) < most * (before.get(name) or 0) for name, most in _HIDDEN.items()]
        is_longer = (row.get("kernel_ms") or 0) > WORTH * (before.get("kernel_ms") or math.inf)
        harms = gain < _HARMS if self._device == "cpu" else is_longer and settings.keys() <= _OF_KERNELS
        if self._device == "cuda" and any(cuts):
            self._hidden = stage
            until = rate
        elif harms:
            until = math.inf
        else:
            until = _AGAIN * rate
        slower = f"It was {digits.number(1 / gain, 2)} times slower."
        self.reject(
            candidate, slower if gain < _HARMS else f"It was not clearly faster: {digits.times(gain)}.", until=until
        )
        return None

    def named_in(self, refusal: str) -> int | None:
        """The last stage to set the lever that stepped aside so."""
        said = refusal.partition("=")[0]
        return max((at for at, stage in enumerate(self.stages) if said in stage.added), default=None)

    def reopen(self, candidate: Candidate) -> None:
        del self._looked[candidate.point.id]

    def retry_failures(self) -> None:
        """Of an earlier run. What they lacked may be there by now."""
        self._looked = {point: status for point, status in self._looked.items() if status not in _FAILURES}
        self.rejected |= {
            name: replace(each, until=0) for name, each in self.rejected.items() if each.status in _FAILURES
        }

    def keep(self, stage: Stage) -> None:
        self.stages.append(stage)
        for axis, value in stage.added.items():
            self.rejected.pop(label({axis: value}), None)

    def drop(self, at: int, reason: str) -> None:
        """Of levers that were kept together, the first was the hidden one. The other is still to be tried alone."""
        added = self.stages[at].added
        self.rejected[_lever(added)] = Rejection(added, reason)
        self.stages, self._hidden = self.stages[:at], None


def _lateness(settings: Mapping[str, Any]) -> int:
    lever = next(iter(settings))
    if lever in SLOWEST:
        return 2 + SLOWEST.index(lever)
    return 2 + len(SLOWEST) if lever in freedom.ALTERING else int(lever not in LIVE_AXES)


def averaged(row: Row, again: Row | None) -> Row:
    """With the mean rate of both, and the shorter of each pause, since the first may be cold.

    A lever that stepped aside in either is judged by that.
    """
    if again and again["status"] == "skipped":
        return again
    rates = [each["samples_per_s"] for each in (row, again) if each and each["samples_per_s"]]
    pauses = {name: min(row[name], again[name]) for name in runs.PAUSES if again and row.get(name) and again.get(name)}
    return {**row, **pauses, "samples_per_s": statistics.geometric_mean(rates)} if len(rates) > 1 else row


def whole_rate(row: Row, first: Row) -> float:
    """Samples a second, with validation and checkpoints.

    Those are timed only once in a trial, so the script's own stand unless a lever has clearly changed them.
    """
    paused_ms = 0.0
    for name in runs.PAUSES:
        own, scripts = ((each.get(name) or 0) / each["global_batch"] for each in (row, first))
        is_changed = own and scripts and not scripts / _PAUSES_DIFFER < own < scripts * _PAUSES_DIFFER
        paused_ms += own if is_changed else scripts
    return float(1 / (1 / row["samples_per_s"] + paused_ms / 1000))


def _lever(settings: Mapping[str, Any]) -> str:
    return label(dict(list(settings.items())[:1]))
