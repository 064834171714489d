"""Is told of a rank's steps, and says when its figure is steady. It runs in the supervisor, not in the rank."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace

import numpy as np

from scalesweep.trainables.timing.memory import MemoryLog
from scalesweep.trainables.timing.messages import MARK_SECONDS, TOLD, Hello, Rhythm, Update, Verdict
from scalesweep.trainables.timing.window import (
    Steps,
    Window,
    awaits_repeat,
    estimate,
    has_backlog,
    has_short_epochs,
    is_starved,
    pause_share,
    rare_share,
    refilled,
    restart_share,
    staggered,
    warm_up,
)
from scalesweep.trainables.vocabulary.job import Measure, Report

_GIVE_UP_SECONDS, _UNSTEADY = 0.3, 0.05


class Meter:
    def __init__(self, measure: Measure, hello: Hello) -> None:
        self._measure, self._hello = measure, hello
        self._memory = MemoryLog(hello.pid)
        self._told = np.zeros((0, len(TOLD)))
        self._seconds = np.zeros(0)  # of the steps that the device has finished
        self._paused: defaultdict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by kind and step
        self._update = Update()
        self._result: tuple[Steps, int, Window] | None = None
        self._flags: list[str] = []
        self.stepped_s = 0.0  # since the warm-up

    def tell(self, update: Update) -> Verdict:
        self._update = update
        steps = self._read(update)
        known, count = len(steps.seconds), len(self._told)
        self._memory.read(count, self._column("ended")[-1], update.card_memory)
        start = max(warm_up(steps), update.floor)
        self.stepped_s = float(steps.seconds[start:].sum())
        starved = drain = done = False
        if start < known:
            starved = is_starved(steps, start, update.rhythm)
            drain, done = self._judge(steps, start, starved or update.peers_starved)
        recent = steps.seconds[known // 2 :].mean() if known else math.inf
        gap = max(1, min(2 * count, int(self._horizon(self.stepped_s, recent) / recent)))
        return Verdict(drain, done, starved, gap, stride=max(1, min(gap // 4, int(MARK_SECONDS / recent))))

    def shorten(self) -> None:
        """Beside other processes the rate will not settle, so a longer window would only keep the user waiting."""
        self._measure = replace(
            self._measure, max_seconds=min(self._measure.max_seconds, 2 * self._measure.min_seconds)
        )

    def _horizon(self, measured_s: float, step_s: float) -> float:
        """Seconds until the next check. Checks are close only when the end is, and rarer where steps are short."""
        to_end = min(abs(self._measure.min_seconds - measured_s), abs(self._measure.max_seconds - measured_s))
        return float(np.clip(to_end, 0.2, 0.8 if step_s < 0.01 else 0.4))

    def _column(self, name: str) -> np.ndarray:
        return self._told[:, TOLD.index(name)]

    def _read(self, update: Update) -> Steps:
        """The device's time between two marks is shared among its steps as the host's was."""
        self._told = np.concatenate([self._told, np.frombuffer(update.told).reshape(-1, len(TOLD))])
        on_host = np.maximum(np.diff(self._column("ended"), prepend=self._hello.began) - self._column("paused"), 1e-9)
        pieces, known = [self._seconds], len(self._seconds)
        for end, seconds in update.spans:
            pieces.append(max(seconds, 1e-9) * on_host[known:end] / on_host[known:end].sum())
            known = end
        self._seconds = np.concatenate(pieces)
        for kind, step, seconds in update.pauses:
            self._paused[kind][step] += seconds
        wait, samples, first, skipped = (self._column(name)[:known] for name in ("wait", "samples", "first", "skipped"))
        return Steps(self._seconds, wait, samples, first > 0, skipped > 0)

    def _judge(self, steps: Steps, start: int, starved: bool) -> tuple[bool, bool]:
        """Whether this rank needs a drain, and whether it has its figure."""
        measure, rhythm, drained = self._measure, self._rhythm(steps), self._update.drained
        known = len(steps.seconds)
        late = self.stepped_s >= measure.max_seconds or steps.seconds[2:].sum() >= 4 * measure.max_seconds
        short = has_short_epochs(steps, start, rhythm, starved, measure.min_seconds)
        # The first epoch starts cold, so only a later start says what a restart costs.
        unsure = not steps.first[1:].any() and (
            restart_share(steps, np.arange(start, known), rhythm) > 0.005 * steps.seconds[start:].mean()
        )
        if not short:
            backlog = starved and has_backlog(steps, drained, start, rhythm)
            is_ahead = rhythm.round and not rhythm.restarts  # its workers may have begun long before the first step
            if drained < 0 and (backlog or unsure or is_ahead):
                return True, False
            if backlog and not late:
                return True, False
            if drained >= 0:
                start = max(refilled(steps, start, rhythm), staggered(steps, start, rhythm))
        window = estimate(steps, start, rhythm, starved, short)
        if window is None:
            return False, False
        if awaits_repeat(steps, window) and steps.seconds[2:].sum() - steps.busy[2:].max() < 4 * measure.max_seconds:
            return False, False  # as when an epoch's short last batch is compiled, or tuned by cuDNN
        self._result = steps, start, window
        self._flags = ["restart_estimated"] if unsure and window.restart_s > 0.01 * window.step_s else []
        if self._is_clearly_slower(window, refilling=drained >= max(0, known - rhythm.round)):
            self._flags.append("cut_short")
            return False, True
        if self._flags and (rhythm.epoch or 0) * window.step_s < measure.max_seconds and not late:
            return False, False  # a real restart is within reach
        if window.margin > measure.tolerance:
            self._flags += ["unsteady"] if window.margin > _UNSTEADY else []
            if not late:
                return False, False
        return False, bool(window.seconds >= measure.min_seconds or (late and short))

    def _is_clearly_slower(self, window: Window, refilling: bool) -> bool:
        if refilling or window.seconds < _GIVE_UP_SECONDS:
            return False
        return window.samples / window.step_s * (1 + min(window.margin, 0.25)) < self._hello.give_up_below

    def _rhythm(self, steps: Steps) -> Rhythm:
        """A source of unknown length shows it by restarting."""
        rhythm = self._update.rhythm
        if rhythm.epoch is None and len(starts := np.flatnonzero(steps.first)) > 1:
            return Rhythm(rhythm.round, float(np.diff(starts).max()))
        return rhythm

    def report(self) -> Report:
        assert self._result, "the meter has no figure yet"
        steps, start, window = self._result
        index, count, epoch = window.index, len(steps.seconds), self._rhythm(steps).epoch
        begin = int(index[0])
        figures = self._memory.figures(start) | {
            "samples_per_step": window.samples,
            "usual_samples": statistics.mode(steps.samples[index][steps.samples[index] > 0].tolist() or [0]),
            "tokens_per_step": float(self._column("tokens")[index].mean()),
            "step_ms": 1000 * window.step_s,
            "wait_ms": 1000 * float(steps.wait[index].mean()),
            "restart_ms": 1000 * window.restart_s,
            "rare_ms": 1000 * rare_share(steps, index),
            "epoch_steps": epoch if epoch != math.inf else None,
            "window_s": window.seconds,
            "window_steps": len(index),
            "whole_epochs": window.is_whole,
            "validations": len(self._paused.get("validation", ())),
            "window_margin": window.margin if math.isfinite(window.margin) else None,
            "warmup_steps": begin,
            "warmup_s": float(steps.seconds[:begin].sum()),
        }
        for kind, pauses in self._paused.items():
            figures[f"{kind}_s"] = sum(pauses.values())
            if (owed_s := pause_share(pauses, steps, epoch)) is not None:
                figures[f"{kind}_ms"] = 1000 * owed_s
        flags = self._flags + (["skipped_steps"] if steps.skipped[index].mean() > 0.1 else [])
        columns = {
            "step": np.arange(count),
            "step_ms": 1000 * steps.seconds,
            "wait_ms": 1000 * steps.wait,
            "samples": steps.samples.astype(int),
            "epoch_start": steps.first,
            "warmup": np.arange(count) < begin,
            "measured": np.isin(np.arange(count), index),
        }
        return Report(
            self._hello.rank,
            figures=figures,
            flags=flags,
            steps={name: values.tolist() for name, values in columns.items()},
            window=(float(self._column("ended")[begin - 1]), float(self._column("ended")[index[-1]])),
        )
