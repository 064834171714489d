"""One rank's trial: its training, and all that is seen of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from scalesweep.trainables.live import reporting
from scalesweep.trainables.live.counting import Counting
from scalesweep.trainables.live.iterations import Iterations
from scalesweep.trainables.live.ledger import Ledger
from scalesweep.trainables.live.peers import Peers
from scalesweep.trainables.live.taps import Taps
from scalesweep.trainables.timing.clock import Clock
from scalesweep.trainables.training.model import Model
from scalesweep.trainables.training.origins import Site
from scalesweep.trainables.training.training import Training
from scalesweep.trainables.vocabulary.job import RankSetup, Report


class Run:
    clock: Clock  # from the first step on

    def __init__(self, setup: RankSetup) -> None:
        self.setup, self.job, self.rank = setup, setup.job, setup.rank
        self.training = Training(self.job.device, self.job.guarded, lambda stream: True)
        self.steps, self.models = self.training.steps, self.training.models
        self.iterations = Iterations()
        self.ledger = Ledger(self.job, self.iterations)
        self.taps = Taps(self.iterations, self.training.loaders)
        self.counting = Counting(self.training, self.iterations, self.ledger)
        self.peers = Peers(setup, self.ledger, self.abort)
        self.is_spent = False  # a probe has changed it for good, so no other trial can follow
        self.flags: list[str] = []
        self.figures: dict[str, Any] = {}
        self.origins: dict[str, Site | None] = {}  # by kind of finding: the first line that asked for it
        self.after_step: defaultdict[int, list[Callable[[], Any]]] = defaultdict(list)  # by step, from 1 to 8
        self.experiment: Iterator[Report | None] | None = None  # advanced in place of timing; a report ends the trial

    def trained(self) -> list[Model]:
        called = {each.model for each in self.ledger.called}
        return [model for model in self.models.all if model in called]

    def weights(self) -> list[torch.Tensor]:
        """All that are trained."""
        known = [weight for each in self.ledger.called for weight in each.trainable] + self.steps.weights
        return list({id(weight): weight for weight in known}.values())

    def send(self, report: Report) -> None:
        reporting.send(report, self.setup.mailbox)

    def abort(self, error: BaseException) -> NoReturn:
        """Never by an exception, which the script might catch."""
        self.send(reporting.failure(self.rank, error))
        reporting.await_kill()
