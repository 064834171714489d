"""Keeps a script's trial from changing the user's files, and keeps its downloads for the sweep's other trials."""

import contextlib
import getpass
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from scalesweep.trainables.process import journal
from scalesweep.trainables.process.mounts import View, refusal
from scalesweep.trainables.process.traces import Traces
from scalesweep.trainables.vocabulary.job import Invalid, Job

_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "PYTHONPYCACHEPREFIX")
_SHELF_SECONDS = 86_400


def caches(job: Job) -> list[Path]:
    """Where libraries keep their downloads and compiled code. What a trial adds there is kept."""
    home, named = Path.home(), {**os.environ, **job.variables}
    usual = {
        "XDG_CACHE_HOME": home / ".cache",
        "TRITON_CACHE_DIR": home / ".triton",
        "CUDA_CACHE_PATH": home / ".nv",
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{_user()}"),
    }
    found = [named.get(name) or usual.get(name) for name in (*usual, *_CACHES)]
    places = [Path(job.folder, each).resolve() for each in found if each]
    return [place for place in places if not Path(job.folder).resolve().is_relative_to(place)]


def _user() -> str:
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid_{os.getuid()}"


class Shield:
    """An overlay where the host allows one. Else, if the user has agreed, copies that are put back after the trial."""

    def __init__(self, job: Job, mailbox: Path) -> None:
        self.backups: str | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="scalesweep-files-", ignore_cleanup_errors=True)
        self._upper, self._shelf = Path(self._scratch.name, "upper"), _shelf(job.sweep_id)
        self._caches = caches(job)
        self._view: View | None = None
        for cache in self._caches:
            with contextlib.suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # there is none yet, or a trial beside this one has it
            self._shelf.rename(self._upper)
        try:
            self._view = View(self._upper.parent, Path(job.folder), [mailbox])
        except OSError as error:
            self._lack = error
            self.backups = tempfile.mkdtemp(dir=mailbox) if job.in_place else None

    def enter(self) -> None:
        if self._view:
            self._view.enter()
        elif not self.backups:
            raise Invalid(refusal(os.uname().nodename, self._lack))

    def close(self, traces: Traces) -> None:
        """Call it once the trial's processes are dead."""
        if self.backups:
            journal.restore(Path(self.backups), traces, self._caches)
        elif self._view:
            self._view.close()
            with contextlib.suppress(OSError):
                self._keep_downloads(traces)
        self._scratch.cleanup()

    def _keep_downloads(self, traces: Traces) -> None:
        kept = self._upper.with_name("kept")
        for layer in list(self._upper.iterdir()):
            real = Path(unquote(layer.name))
            for new in _new(layer, real):
                if any(map((place := real / new.relative_to(layer)).is_relative_to, self._caches)):
                    _add_to_cache(new, place)
                    continue
                files = {real / path.relative_to(layer): path for path in journal.files(new)}
                wanted = set(traces.downloads({name: path.lstat() for name, path in files.items()}))
                if wanted:
                    for name in files.keys() - wanted:
                        files[name].unlink()
                    target = kept / new.relative_to(self._upper)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    new.rename(target)
        if kept.is_dir():
            kept.rename(self._shelf)


def _add_to_cache(new: Path, place: Path) -> None:
    """Whole or not at all, since another trial may be reading there."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix=".scalesweep-", dir=place.parent) as draft:
        moved = Path(shutil.move(new, Path(draft, "new")))
        if not os.path.lexists(place):
            moved.rename(place)


def _new(layer: Path, real: Path) -> Iterator[Path]:
    """The topmost files and folders of a layer that do not exist under it."""
    for entry in list(layer.iterdir()):
        if not os.path.lexists(real / entry.name):
            yield entry
        elif stat.S_ISDIR(entry.lstat().st_mode) and (real / entry.name).is_dir():
            yield from _new(entry, real / entry.name)


def _shelf(sweep_id: str) -> Path:
    """Where a sweep's downloads lie between its trials. Those of sweeps that have not run for a day go."""
    home = Path(tempfile.gettempdir(), f"scalesweep-downloads-{os.getuid()}")
    home.mkdir(0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():
        return Path(os.devnull, "nowhere")  # another user's files must not pass for downloads
    for other in home.iterdir():
        with contextlib.suppress(OSError):
            if other.name != sweep_id and time.time() - other.stat().st_mtime > _SHELF_SECONDS:
                shutil.rmtree(other)
    return home / sweep_id
