"""One rank's training as it is seen from outside, from its first step to its report."""

import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client
from typing import Any, NoReturn

import torch

from scalesweep.trainables import levers, probes
from scalesweep.trainables.attach import origins, pauses, reporting
from scalesweep.trainables.attach.cruise import Cruise
from scalesweep.trainables.attach.ledger import Ledger
from scalesweep.trainables.attach.loaders import Loaders
from scalesweep.trainables.attach.models import Models
from scalesweep.trainables.attach.passes import Passes
from scalesweep.trainables.attach.peers import Peers
from scalesweep.trainables.attach.steps import Steps
from scalesweep.trainables.attach.trail import READY, SAVED, Trail
from scalesweep.trainables.job import FIND_UNUSED, VERIFY, Brief, Invalid, Report, TrialError
from scalesweep.trainables.probes import lines, losses
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.timing.messages import Hello, address
from scalesweep.trainables.timing.recorder import Next, Recorder

_EARLY = 8  # steps in which there may be more to do than to count


class Run:
    clock: Clock  # from the first step on

    def __init__(self, brief: Brief) -> None:
        """Applies the point's settings. Nothing is counted before `watch`."""
        self.brief, self.job, self.rank = brief, brief.job, brief.rank
        self.passes = Passes()
        self.ledger = Ledger(self.job, self.passes)
        self.loaders = Loaders(self.passes, self.job.trains_on)
        self.models = Models(self.job.device, self.ledger)
        self.steps = Steps(self.passes, self.ledger, self._on_step)
        self.peers = Peers(brief, self.ledger, self.abort)
        self.flags: list[str] = []
        self.figures: dict[str, Any] = {}
        self.seen: dict[str, Any] = {}  # the levers' own notes
        self.after_step: defaultdict[int, list[Callable[[], Any]]] = defaultdict(list)  # by step, from 1 to _EARLY
        self.experiment: Iterator[None] | None = None  # advanced after each step, in place of timing it
        self._recorder: Recorder | None = None
        self._cruise = Cruise(self, self._obey)
        self._began = 0.0
        self._saved = False
        self._born = time.monotonic()
        self._started = 0, 0.0  # an early step, and the time from the import of torch to its end
        built_for = torch._C._cuda_getArchFlags() if brief.capability and torch.backends.cuda.is_built() else None
        if error := reporting.missing_kernels(brief.capability, built_for):
            self.abort(error)
        self.origins = origins.watch(self) if self.job.profile or self.job.kind == VERIFY else {}
        if self.job.profile:
            lines.prepare()
        self.steps.watch_optimizers()
        levers.apply(self)
        if self.job.kind == VERIFY:
            losses.verify(self)

    def watch(self, trail: Trail) -> None:
        self.loaders.on_first_pass = lambda: trail.moment(READY)
        self.steps.on_first_backward[:0] = [self.peers.check_ranks, lambda: trail.moment(READY)]
        self.steps.on_succession = self.ledger.on_change = self._disturb
        self.passes.on_turn = self._cruise.end
        self.after_step[2].append(self.models.stop_looking)
        for part in (self.loaders, self.models, self.steps, self.peers):
            part.watch()
        pauses.watch(self.passes, self.steps, functools.partial(self._saving, trail))

    def weights(self) -> list[torch.Tensor]:
        """All that are trained."""
        known = [weight for model in self.models.trained() for weight in model.trainable] + self.steps.weights
        return list({id(weight): weight for weight in known}.values())

    def all_weights(self) -> list[torch.Tensor]:
        """With those that are frozen."""
        known = [weight for model in self.models.all for weight in model.module.parameters()] + self.steps.weights
        return list({id(weight): weight for weight in known}.values())

    def send(self, report: Report) -> None:
        reporting.send(report, self.brief.mailbox)

    def abort(self, error: BaseException) -> NoReturn:
        """Never by an exception, which the script might catch."""
        self.send(reporting.failure(self.rank, error))
        reporting.linger()

    def _saving(self, trail: Trail, file: Any, is_model: bool) -> None:
        trail.writing(file)
        if is_model and not self._saved and self.steps.first_backward is None:
            self._saved = True
            trail.moment(SAVED)

    def _disturb(self) -> None:
        if self._recorder:
            self._recorder.disturb()
            self._recorder.rhythm = self.ledger.rhythm()

    def _on_step(self, skipped: bool) -> None:
        passes, recorder = self.passes, self._recorder
        try:
            if passes.stretches:
                passes.settle()
            samples, tokens = self.ledger.close()
            wait, first = passes.wait, passes.first
            passes.wait, passes.first, passes.steps = 0.0, False, passes.steps + 1
            if first or passes.steps <= _EARLY or passes.pauses or recorder is None:
                recorder = self._attend()
                if recorder is None:
                    return
            if verdict := recorder.step(samples, tokens, wait if wait > 0 else 0, first, skipped):
                self._obey(verdict)
            else:
                self._cruise.consider(recorder, tokens)
        except TrialError as error:
            self.abort(error)

    def _attend(self) -> Recorder | None:
        """All that a usual step does not need. Returns the recorder if the step is to be timed."""
        if self.passes.steps == 1:
            self._begin()
        if self.passes.steps <= 4:
            self._started = self.passes.steps, time.monotonic() - self._born
        for action in self.after_step.pop(self.passes.steps, ()):
            action()
        if self.experiment:
            if next(self.experiment, StopIteration) is StopIteration:
                self.experiment = None
                self._start_recorder(warm="replay_host_ms" in self.figures)
            return None
        recorder = self._recorder or self._start_recorder(warm=False)
        recorder.rhythm = self.ledger.rhythm()
        while self.passes.pauses:
            recorder.pause(self.passes.pauses.pop())
        return recorder

    def _begin(self) -> None:
        devices = [weight.device for weight in self.steps.weights]
        device = next((each for each in devices if each.type == self.job.device), devices[0])
        if device.type != self.job.device:
            raise Invalid(f"The script trains on {device.type}, not {self.job.device}. Pass --device {device.type}.")
        self.peers.check_ranks()
        self.rank = self.peers.join()
        self.clock = self.passes.clock = Clock(device)
        self._began = self.passes.first_fetch or self.steps.first_backward or time.monotonic()
        self.send(Report(self.rank, "running"))

    def _start_recorder(self, warm: bool) -> Recorder:
        with address(self.brief.mailbox) as path:
            meter = Client(path)
        share = self.ledger.cards / self.job.settings["gpus"]
        hello = Hello(self.rank, os.getpid(), self._began, self.job.give_up_below * share, warm)
        self.passes.pauses.clear()
        self._recorder = Recorder(self.clock, meter, hello, self.peers.agree, time.monotonic() - self._began)
        self.loaders.on_short_epoch = self._recorder.forget_drain
        return self._recorder

    def _obey(self, verdict: Next) -> None:
        if verdict is Next.DRAIN:
            self.loaders.drain = True
            return
        assert self._recorder
        try:
            report = self._complete(self._recorder.report())
        except TrialError as error:
            self.abort(error)
        report.final = not self.job.probe or "replay_host_ms" in self.figures
        self.send(report)  # the figure is safe now, whatever a probe does
        if report.final:
            reporting.linger()
        self._recorder, self.loaders.drain = None, False
        self.experiment = probes.diagnose(self, report)
        next(self.experiment)

    def _complete(self, report: Report) -> Report:
        if not report.figures["samples_per_step"]:
            raise TrialError("No batch was fetched during the timed steps, so their samples are not known.")
        report.gpus = self.ledger.cards
        report.figures |= reporting.describe(self.clock.device) | levers.observe(self) | self.figures
        report.figures["inert_axes"] = ",".join(levers.inert(self))
        report.figures["gradient_mib"] = sum(each.numel() * each.element_size() for each in self.weights()) / 2**20
        steps, seconds = self._started
        report.figures["startup_s"] = max(0.0, seconds - steps * report.figures["step_ms"] / 1000)
        overflows = [bool(overflow) for overflow in self.steps.overflows][len(self.steps.overflows) // 2 :]
        raised = {
            "nonfinite_loss": not all(loss.isfinite() for loss in self.steps.losses),
            "skipped_steps": sum(overflows) > 0.1 * len(overflows),
            "skipped_batches": self.ledger.mishaps > 0,
            "unused_parameters": FIND_UNUSED in self.job.modes,
        }
        report.flags += self.flags + [flag for flag, is_raised in raised.items() if is_raised]
        return report
