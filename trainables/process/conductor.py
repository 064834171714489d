"""Conducts one rank's trial: puts the point's levers in, times the steps, runs the probes, and reports.

A rank that stays is then sent another trial, for which it switches the levers and does all that again.
"""

import functools
import itertools
import os
import time
from collections.abc import Generator, Iterator
from multiprocessing.connection import Client
from typing import Any

import torch

from scalesweep.trainables import levers, probes
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.hooks.trail import READY, SAVED, Trail
from scalesweep.trainables.levers import precision
from scalesweep.trainables.live import duplicates, pauses, replicas, reporting
from scalesweep.trainables.live.length import Length
from scalesweep.trainables.live.observed import Observed
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.live.startup import Startup
from scalesweep.trainables.probes import choices, collector, gradients, lines, losses
from scalesweep.trainables.process import bytecode
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.timing.messages import Hello, address
from scalesweep.trainables.timing.recorder import Next, Recorder
from scalesweep.trainables.training.model import Model
from scalesweep.trainables.vocabulary.job import (
    FIND_UNUSED,
    ONE_PROCESS,
    VERIFY,
    WRAPPED,
    Invalid,
    RankSetup,
    Report,
    TrialError,
    Unsupported,
)

_EARLY = 8  # steps in which there may be more to do than to count


class Conductor:
    def __init__(self, setup: RankSetup) -> None:
        """Applies the point's settings. Nothing is counted before `watch`."""
        self.run = run = Run(setup)
        self._job, self._patches = setup.job, Patches()  # which stay until the rank is killed
        self._board, self._own = levers.Switchboard(run.training), Patches()  # the latter end with each trial
        self._number = 0  # of the trial
        self._verified = Report(run.rank)
        self._recorder: Recorder | None = None
        self._began, self._startup = 0.0, Startup(run.training.tally)
        self._saved = False
        built_for = torch._C._cuda_getArchFlags() if setup.capability and torch.backends.cuda.is_built() else None
        if error := reporting.missing_kernels(setup.capability, built_for):
            run.abort(error)
        self._observed, self._length = Observed(run, self._own), Length(run)
        if self._job.profile:
            choices.watch(run)
            gradients.watch(run)
            lines.prepare()
        self._collector = collector.Collector(run) if self._job.profile else None
        run.training.models.on_new.append(self._require_precision)
        if "precision" in run.job.passed and run.job.settings["precision"] in ("fp32", "tf32"):
            # Few scripts' own fp32 turns off the TF32 that PyTorch's convolutions use.
            precision.switch_tf32(run.training, run.job.settings["precision"] == "tf32", self._patches)
        if not self._job.adopts:
            self._install(self._job.applied())
        if self._job.steps:
            run.experiment = self._verify(losses.verify(run))

    def _install(self, settings: dict[str, Any]) -> None:
        job = self._job
        if "batch_per_gpu" in settings and (ONE_PROCESS in job.modes or job.settings["strategy"] == "dp"):
            settings["batch_per_gpu"] *= job.settings["gpus"]
        if job.settings["gpus"] == 1:
            settings.pop("sync_batchnorm", None)
        self._board.set(settings)

    def adopt(self, settings: dict[str, Any]) -> None:
        """They act as they will in the real training, on the axes that the point leaves open."""
        own = {axis: value for axis, value in settings.items() if self._job.settings[axis] is None}
        self._job.settings.update(own)  # type: ignore[attr-defined]
        self.run.training.guarded = self.run.models.guarded = True
        applied = self._job.applied()
        self._install({axis: applied[axis] for axis in applied if axis in settings or not self._job.adopts})

    def _require_precision(self, model: Model) -> None:
        if why := precision.lacking(self._job.settings["precision"], model.device):
            self.run.abort(Unsupported(f"{why}. Use fp16 or fp32."))

    def watch(self, trail: Trail) -> None:
        run = self.run
        run.training.watch(self._patches)
        if WRAPPED in self._job.modes:
            replicas.watch(run)
        elif self._job.command and self._job.settings["gpus"] > 1:
            duplicates.watch(run)
        run.taps.on_first_iteration = lambda: trail.moment(READY)
        run.counting.on_first_backward[:0] = [run.peers.check_ranks, lambda: trail.moment(READY)]
        run.steps.on_succession.append(self._disturb)
        run.steps.on_step.append(self._on_step)
        run.ledger.on_change = self._disturb
        for part in (run.taps, run.counting, run.peers):
            part.watch()
        pauses.watch(run.iterations, run.steps, functools.partial(self._saving, trail))

    def _saving(self, trail: Trail, file: Any, is_model: bool) -> None:
        trail.writing(file)
        if is_model and not self._saved and not self.run.steps.has_begun:
            self._saved = True
            trail.moment(SAVED)

    def _disturb(self) -> None:
        if self._recorder:
            self._recorder.disturb()
            self._recorder.rhythm = self.run.ledger.rhythm()

    def _on_step(self, skipped: bool) -> None:
        iterations, recorder, tally = self.run.iterations, self._recorder, self.run.training.tally
        try:
            if iterations.activities:
                iterations.settle()
            samples, tokens = self.run.ledger.close()
            wait, first = iterations.wait, iterations.first
            iterations.wait, iterations.first, iterations.steps = 0.0, False, iterations.steps + 1
            is_starting = (
                iterations.steps <= iterations.origin + _EARLY or tally.preparing_s != self._startup.prepared_s
            )
            if first or is_starting or iterations.pauses or recorder is None:
                recorder = self._attend()
                if recorder is None:
                    return
            if verdict := recorder.step(samples, tokens, wait if wait > 0 else 0, first, skipped):
                self._obey(verdict)
        except Unsupported as error:
            if self._job.settings["gpus"] > 1:  # the other ranks may be anywhere
                self.run.abort(error)
            self._end(reporting.failure(self.run.rank, error), may_stay=not self.run.experiment)
        except TrialError as error:
            self.run.abort(error)

    def _attend(self) -> Recorder | None:
        """All that a usual step does not need. Returns the recorder if the step is to be timed."""
        run, iterations = self.run, self.run.iterations
        if iterations.steps == 1:
            self._begin()
        has_prepared = self._startup.takes(step := iterations.steps - iterations.origin)
        for action in run.after_step.pop(step, ()):
            action()
        if run.experiment:
            if (report := next(run.experiment, None)) is not None:
                self._end(report)
            return None
        recorder = self._recorder or self._start_recorder()
        if has_prepared or (run.training.is_preparing and step <= _EARLY):
            recorder.disturb()  # a step that held an audit or a capture is no true one
        run.training.is_preparing = False
        recorder.rhythm = run.ledger.rhythm()
        for pause in self._startup.marked(iterations.pauses):
            recorder.pause(pause)
        iterations.pauses.clear()
        return recorder

    def _begin(self) -> None:
        run, job = self.run, self._job
        devices = [weight.device for weight in run.steps.weights]
        device = next((each for each in devices if each.type == job.device), devices[0])
        if device.type != job.device:
            raise Invalid(f"The script trains on {device.type}, not {job.device}. Pass --device {device.type}.")
        run.peers.check_ranks()
        run.rank = run.peers.join()
        run.clock = run.iterations.clock = Clock(device)
        self._began = run.iterations.first_fetch or run.counting.first_backward or time.monotonic()
        run.send(Report(run.rank, "running"))

    def _start_recorder(self) -> Recorder:
        run = self.run
        with address(run.setup.mailbox) as path:
            meter = Client(path)
        share = run.ledger.cards / self._job.settings["gpus"]
        hello = Hello(run.rank, os.getpid(), self._began, self._job.give_up_below * share)
        run.iterations.pauses.clear()
        self._recorder = Recorder(run.clock, meter, hello, run.peers.agree, time.monotonic() - self._began)
        run.taps.on_short_epoch = self._recorder.forget_drain
        return self._recorder

    def _obey(self, verdict: Next) -> None:
        run = self.run
        if verdict is Next.DRAIN:
            run.taps.drain = True
            return
        assert self._recorder
        report = self._complete(self._recorder.report())
        self._recorder, run.taps.drain = None, False
        if not self._job.probe:
            self._end(report)
            return
        report.final = False
        run.send(report)  # the figure is safe now, whatever a probe does
        run.experiment = itertools.chain(probes.diagnose(run, report, self._collector, self._length), [report])
        if next(run.experiment):
            self._end(report)

    def _verify(self, steps: Generator[None, None, Report]) -> Iterator[Report | None]:
        run = self.run
        self._verified = report = yield from steps
        if self._job.kind == VERIFY:
            report.figures |= reporting.describe(run.clock.device) | self._observed.settings()
            report.flags, report.gpus = report.flags + run.flags + self._observed.flags, run.ledger.cards
            yield report
        self._time_anew()

    def _end(self, report: Report, may_stay: bool = True) -> None:
        run = self.run
        is_sound = may_stay and not run.is_spent and "nonfinite_loss" not in report.flags
        report.final, report.stays = True, self._job.stays and is_sound
        run.send(report)
        if not report.stays:
            reporting.await_kill()
        self._number += 1
        self._job = run.job = run.setup.await_job(self._number)
        self._startup, self._verified = Startup(run.training.tally), Report(run.rank)
        run.iterations.origin, run.ledger.wasted, self._collector = run.iterations.steps, 0, None
        run.send(Report(run.rank, "running"))
        self._own.close()
        run.after_step.clear()
        run.training.begin_anew()
        run.counting.begin_anew()
        self._observed = Observed(run, self._own)
        try:
            self._install(self._job.applied())
            for model in run.models.all:
                self._require_precision(model)
            self._time_anew()
        except Exception as error:
            run.abort(error)

    def _time_anew(self) -> None:
        """From the next step on, with loaders that have been started again."""
        run, iterations = self.run, self.run.iterations
        run.experiment, run.taps.drain, self._recorder = None, False, None
        for each in iterations.training:
            if not each.is_over():
                each.tap().renew()
        run.clock.wait(run.clock.mark())
        self._began, iterations.wait = time.monotonic(), 0.0

    def _complete(self, report: Report) -> Report:
        run = self.run
        if not report.figures["samples_per_step"]:
            raise TrialError("No batch was fetched during the timed steps, so their samples are not known.")
        report.gpus = run.ledger.cards
        report.figures |= reporting.describe(run.clock.device) | self._observed.settings() | run.figures
        report.figures, report.losses = report.figures | self._verified.figures, self._verified.losses
        report.figures["inert_axes"] = ",".join(self._observed.inert())
        report.figures["gradient_mib"] = sum(each.numel() * each.element_size() for each in run.weights()) / 2**20
        if self._job.command:
            report.figures |= self._length.figures(report.figures["epoch_steps"])
        report.figures["switch_s" if self._number else "startup_s"] = self._startup.seconds(report.figures)
        if self._job.command and not self._number:
            report.figures["import_s"] = self._startup.began - run.setup.began
            report.figures["bytecode_s"] = bytecode.saved_s(run.setup.began)
        overflows = [bool(overflow) for overflow in run.training.overflows][len(run.training.overflows) // 2 :]
        raised = {
            "nonfinite_loss": not all(loss.isfinite() for loss in run.counting.losses),
            "skipped_steps": sum(overflows) > 0.1 * len(overflows),
            "skipped_batches": run.ledger.wasted > 0,
            "unused_parameters": FIND_UNUSED in self._job.modes,
        }
        report.flags += run.flags + self._observed.flags + self._verified.flags
        report.flags += [flag for flag, is_raised in raised.items() if is_raised]
        return report
