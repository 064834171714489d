"""Watches one node's ranks from outside, and leaves no process behind."""

import contextlib
import json
import os
import re
import shutil
import signal
import sysconfig
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from scalesweep.trainables.live.reporting import is_out_of_memory, is_too_large
from scalesweep.trainables.process import command, host
from scalesweep.trainables.process.cards import CardWatch, capability
from scalesweep.trainables.process.cores import CoreWatch
from scalesweep.trainables.process.launch import launch
from scalesweep.trainables.process.shield import Shield, caches
from scalesweep.trainables.process.traces import Traces
from scalesweep.trainables.timing import limits
from scalesweep.trainables.timing.service import Meters
from scalesweep.trainables.vocabulary.job import Job, NodeResult, NodeShare, RankSetup, Report

_LOW_MEMORY = 0.07  # Ray starts killing its own workers at 0.05
_SAMPLER = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


class Supervisor:
    def __init__(self, job: Job, node_share: NodeShare) -> None:
        self._node_share, self._began = node_share, time.time()
        self._mailbox = Path(tempfile.mkdtemp(prefix="scalesweep-"))
        # Apart from the mailbox, since what is written by way of that is not put back.
        self._scratch = tempfile.TemporaryDirectory(prefix="scalesweep-", ignore_cleanup_errors=True)
        self._cards, self._cores = CardWatch(node_share.cards), CoreWatch()
        self._free_memory, self._oom_kills = limits.memory()[0], host.oom_kills()
        self._next_look, self._number = 0.0, 0
        self._await(job)
        self.meters = Meters(self._mailbox, job.measure)
        self._shield = Shield(job, self._mailbox) if job.command and not job.side_effects else None
        oldest = min(filter(None, map(capability, node_share.cards)), default=None)
        self._setup = setup = RankSetup(
            job, node_share, 0, str(self._mailbox), self._shield.backups if self._shield else None, _SAMPLER, oldest
        )
        self._ranks, self._outputs = launch(setup, self._shield, Path(self._scratch.name))
        self._first_rank = min(self._ranks.values())

    def _await(self, job: Job) -> None:
        self._job, self._deadline = job, time.monotonic() + min(job.measure.timeout_seconds, job.budget_s)
        self._reports: dict[str, Report] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        self._faults: list[Report] = []

    def stays(self) -> bool:
        """Whether all ranks wait for another trial. Without an overlay, their files must be put back now."""
        waiting = sum(report.gpus for report in self._reports.values() if report.stays)
        is_safe = self._node_share.nodes == 1 and not (self._shield and self._shield.backups)
        return is_safe and waiting == self._job.settings["gpus"] and not self._faults

    def go_on(self, job: Job, node_share: NodeShare) -> bool:
        """Hands the waiting ranks this trial, if they can run it."""
        if not (job.can_follow(self._job) and node_share.cards == self._node_share.cards):
            return False
        for name in self._reports:
            (self._mailbox / name).unlink()
        for output in self._outputs.values():
            output.clear()
        self._await(job)
        self._number += 1
        self.meters.measure, self.meters.stepped_s = job.measure, 0.0
        replace(self._setup, job=job).post(self._number)
        return True

    def poll(self) -> str | None:
        """'done', 'broken', or None while the ranks are at work."""
        ended = [(pid, os.waitpid(pid, os.WNOHANG)) for pid in self._ranks]
        self._read_reports()  # after waitpid, so that a rank's last word is not missed
        for output in self._outputs.values():
            output.collect()
        reports = list(self._reports.values())
        finished = [report for report in reports if report.status == "ok" and report.final]
        expected = self._job.settings["gpus"] // self._node_share.nodes
        if sum(report.gpus for report in finished) >= expected:
            return "done"
        for pid, (reaped, status) in ended:
            if reaped:
                self._note_exit(self._ranks.pop(pid), os.waitstatus_to_exitcode(status), finished)
        if self._faults or any(report.status not in ("ok", "running") for report in reports):
            return "broken"
        if not self._ranks:
            return "done"
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 0.1
            self._cards.sample()
            if self._reports:
                self._cores.sample(self.meters.stepped_s)
                if self._cores.is_disturbed(expected):
                    self.meters.shorten()
            self._check_limits()
        return "broken" if self._faults else None

    def _read_reports(self) -> None:
        for entry in os.scandir(self._mailbox):
            if entry.name.endswith(".report"):
                version = entry.inode(), entry.stat().st_size
                if self._versions.get(entry.name) != version:
                    self._versions[entry.name] = version
                    self._reports[entry.name] = Report(**json.loads(Path(entry).read_text()))

    def _note_exit(self, rank: int, code: int, finished: list[Report]) -> None:
        if code == 0 and any(report.rank == rank for report in finished):
            return
        last = "\n".join(self._log(rank).strip().splitlines()[-12:])[-1500:]
        starved = host.oom_kills() > self._oom_kills and code == -signal.SIGKILL
        if self._job.command and not self._reports and (mode := command.lacking(self._job, self._log(rank)[-4000:])):
            self._faults.append(Report(rank, "relaunch", mode=mode))
            return
        if code < 0:
            what = f"Rank {rank} was killed by {signal.Signals(-code).name}"
            what += " for lack of host memory" if starved else ""
        elif code:
            what = f"Rank {rank} exited with status {code}"
        else:
            stepped = "before its rate could be measured; give it more epochs or steps"
            what = f"Rank {rank} ended {stepped if self._reports else 'without an optimizer step'}"
        oom = starved or (code > 0 and is_out_of_memory(last))
        too_large = code == 0 or is_too_large(last)
        # Peers fail because of a killed rank, so it counts as the first to go.
        when = 0 if code < 0 else time.time()
        message = f"{what}." + (f" Its last output:\n{last}" if last else "")
        status = "oom" if oom else "failed"
        figures = {"stepped_s": self.meters.stepped_s} if code == 0 else {}
        self._faults.append(Report(rank, status, message, too_large=too_large, figures=figures, time=when))

    def _check_limits(self) -> None:
        free, total = limits.memory()
        if free < _LOW_MEMORY * total and self._free_memory - free > _LOW_MEMORY * total:
            message = f"The trial was stopped with {free / 2**30:.1f} GiB of host memory left. Use fewer workers."
            self._faults.append(Report(self._first_rank, "oom", message))
        elif time.monotonic() > self._deadline:
            self._faults.append(Report(self._first_rank, "timeout", self._why_stopped()))

    def _why_stopped(self) -> str:
        if self._job.budget_s < self._job.measure.timeout_seconds:
            return f"It was stopped after {max(0, self._job.budget_s):.0f} s. A larger --budget gives it more time."
        output = "\n".join(self._log(self._first_rank).strip().splitlines()[-8:])[-1000:]
        what = "No optimizer step" if self._job.command and not self._reports else "No result"
        message = f"{what} within {self._job.measure.timeout_seconds:g} s. {self._whereabouts()}"
        message += "Raise measure.timeout_seconds if it is only slow."
        return message + (output and f" Its last output:\n{output}")

    def _whereabouts(self) -> str:
        """Has the ranks write their stacks to the log."""
        if self._job.command:
            return ""
        for pid in self._ranks:
            os.kill(pid, signal.SIGUSR1)
        time.sleep(0.2)
        frame = re.search(r'Current thread .*\n  File "(.*)", (line \d+ in .*)', self._log(self._first_rank))
        return f"Rank {self._first_rank} was at {Path(frame[1]).name}, {frame[2]}. " if frame else ""

    def _log(self, rank: int) -> str:
        return self._outputs[rank].text()

    def stop(self) -> NodeResult:
        """Ranks that stay are left waiting."""
        self._read_reports()  # before the kill, which makes the last ranks to die report their peers' absence
        if not (stays := self.stays()):
            _kill_descendants()
        reports = [report for report in self._reports.values() if report.status != "running"]
        measured = [report for report in reports if report.status == "ok"]
        window = measured[0].window if measured else (0, 0)
        figures, flags = self._cards.result(window, len(self._node_share.cards))
        used, disturbed = self._cores.result(window, self._job.settings["gpus"] // self._node_share.nodes)
        figures, flags = figures | used | {"cards": ",".join(self._node_share.cards) or None}, flags + disturbed
        log = "".join(f"--- rank {number} ---\n{text}" for number in self._outputs if (text := self._log(number)))
        traces = Traces(self._mailbox, self._began)
        if not stays:
            self.close()
        if self._shield and self._shield.backups:
            flags.append("no_overlay")
        if len(set(self._node_share.cards)) < len(self._node_share.cards):
            flags.append("shared_card")
        inputs = traces.inputs(self._shield is None, [*caches(self._job), Path(self._scratch.name)])
        return NodeResult(reports + self._faults, log, host.describe() | figures, flags, inputs, self._number > 0)

    def close(self) -> None:
        _kill_descendants()
        self.meters.close()
        for output in self._outputs.values():
            output.close()
        if self._shield:
            self._shield.close(Traces(self._mailbox, self._began))
        shutil.rmtree(self._mailbox, ignore_errors=True)
        self._scratch.cleanup()


def _kill_descendants() -> None:
    """This process is a subreaper, so even daemons that a trial started remain its descendants."""
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.005)
