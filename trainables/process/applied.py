"""The real training under `scalesweep apply`: a trial's levers, guards and audits, and nothing that times it."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
from pathlib import Path
from typing import Any

import torch

from scalesweep.trainables import levers
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.live import reporting
from scalesweep.trainables.training.training import Training
from scalesweep.trainables.vocabulary.job import ACCOUNT, Job

_AUDIT_EVERY = 32_768  # calls; an audit costs as much as 30 to 50 tuned steps
_ACCOUNT_EVERY = 1000  # steps, for a training that is killed


class Applied:
    def __init__(self, job: Job, mailbox: str | None, patches: Patches) -> None:
        """Its account goes to the `mailbox`, for a process that has started this one and tells the user."""
        self._mailbox = mailbox
        self.training = training = Training(job.device, True, lambda stream: stream.__qualname__ == job.trains_on)
        self.surroundings: dict[str, str] = {}
        self._pid = 0
        self._patches = patches  # dropping them would take the levers out
        training.audit_every = _AUDIT_EVERY
        training.watch(patches)
        training.steps.after(1, self._now_and_then)
        training.tally.on_aside.append(self._post)
        patches.enter_context(levers.installed(training, job.applied()))

    def _now_and_then(self) -> None:
        if not self._pid:  # a rank may be a fork, and then runs no `atexit`
            self._pid, weight = os.getpid(), self.training.steps.first_weight()
            self.surroundings = reporting.describe(torch.device("cpu") if weight is None else weight.device)
            atexit.register(self._post)
            multiprocessing.util.Finalize(None, self._post, exitpriority=0)
        self._post()
        self.training.steps.after(_ACCOUNT_EVERY, self._now_and_then)

    def account(self) -> dict[str, Any] | None:
        """None before the first step, and in a loader's worker."""
        if self._pid != os.getpid():
            return None
        tally, audits = self.training.tally, len(self.training.audited)
        return {"steps": tally.count, "acted": tally.steps, "reasons": tally.reasons, "audits": audits}

    def _post(self) -> None:
        if self._mailbox and (account := self.account()):
            draft = Path(self._mailbox, f"{os.getpid()}.draft")
            with contextlib.suppress(OSError):  # a full disk must not end the training
                draft.write_text(json.dumps(account | {"on": self.surroundings}))
                draft.replace(draft.with_suffix(ACCOUNT))
