"""The real training under `scalesweep apply`: a trial's levers, guards and audits, and nothing that times it."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
from pathlib import Path

import torch

from scalesweep.trainables import levers
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.job import ACCOUNT, Brief
from scalesweep.trainables.live import reporting
from scalesweep.trainables.training.training import Training

_AUDIT_EVERY = 16_384  # calls; an audit costs as much as 30 to 50 tuned steps
_ACCOUNT_EVERY = 1000  # steps, for a training that is killed


class Applied:
    def __init__(self, brief: Brief, patches: Patches) -> None:
        job, self._mailbox = brief.job, brief.mailbox
        self.training = training = Training(job.device, True, lambda stream: stream.__qualname__ == job.trains_on)
        self._surroundings: dict[str, str] = {}
        self._pid = 0
        self._patches = patches  # dropping them would take the levers out
        training.audit_every = _AUDIT_EVERY
        training.watch(patches)
        training.steps.after(1, self._now_and_then)
        training.tally.on_aside.append(self._account)
        patches.enter_context(levers.installed(training, job.applied()))

    def _now_and_then(self) -> None:
        if not self._pid:  # a rank may be a fork, and then runs no `atexit`
            self._pid, weight = os.getpid(), self.training.steps.first_weight()
            self._surroundings = reporting.describe(torch.device("cpu") if weight is None else weight.device)
            atexit.register(self._account)
            multiprocessing.util.Finalize(None, self._account, exitpriority=0)
        self._account()
        self.training.steps.after(_ACCOUNT_EVERY, self._now_and_then)

    def _account(self) -> None:
        """For the process that started the command, which tells the user."""
        training, draft = self.training, Path(self._mailbox, f"{os.getpid()}.draft")
        if self._pid != os.getpid():
            return
        account = {"steps": training.tally.count, "acted": training.tally.steps, "reasons": training.tally.reasons}
        with contextlib.suppress(OSError):  # a full disk must not end the training
            draft.write_text(json.dumps(account | {"audits": len(training.audited), "on": self._surroundings}))
            draft.replace(draft.with_suffix(ACCOUNT))
