"""Reads the trail that a trial's processes left."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scalesweep.trainables.hooks import trail
from scalesweep.trainables.vocabulary.job import Inputs

_LARGE_BYTES = 2**20


class Traces:
    def __init__(self, mailbox: Path, began: float) -> None:
        self._began = began
        self._notes: defaultdict[str, set[Any]] = defaultdict(set)
        with contextlib.suppress(FileNotFoundError):
            for line in (mailbox / trail.FILE).read_text().split("\n")[:-1]:
                kind, what = json.loads(line)
                self._notes[kind].add(what)

    def inputs(self, really_writes: bool, caches: Iterable[Path]) -> Inputs:
        """Call it once the trial's own files are gone."""
        cached = tuple(f"{cache}/" for cache in caches)
        files = {name for name in self._notes[trail.READ] if os.path.lexists(name)} | self._notes[trail.MISSED]
        written = self._notes[trail.WROTE] if really_writes else set()
        kept = frozenset(name for name in files if not name.startswith(cached))
        return Inputs(kept, frozenset(self._notes[trail.VARIABLE]), frozenset(written))

    def downloads(self, files: dict[Path, os.stat_result]) -> list[Path]:
        """Of a new file, or of the files in a new folder, those that later trials should find.

        They were finished before the training began and before any model was saved, so none is a checkpoint. And
        they are more than a note of the run's arguments: the script read one, or looked for it first, or it is large.
        """
        ready = min([max(self._notes[trail.READY], default=self._began), *self._notes[trail.SAVED]])
        early = {path: status for path, status in files.items() if status.st_ctime <= ready}
        for path, status in early.items():
            if status.st_ctime < self._began or status.st_size >= _LARGE_BYTES or str(path) in self._notes[trail.READ]:
                return list(early)
        compiled = [path for path in files if path.suffix == ".pyc" and "site-packages" in path.parts]
        return [path for path in early if str(path) in self._notes[trail.MISSED]] + compiled
