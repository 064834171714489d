"""A private view of the machine's files, in which every write goes to a layer of our own.

As a program, with a folder for its argument, it prints what this host could not cover.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import psutil

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_SYSTEM = tuple(map(Path, ("/proc", "/sys", "/dev", "/run")))  # devices, sockets and shared memory must stay real
_SECONDS = 20  # a dead network mount never answers


def _call(name: str, *arguments: object) -> None:
    values = [os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*values):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


class View:
    """Raises OSError if the working folder cannot be covered."""

    def __init__(self, scratch: Path, folder: Path, shared: Sequence[Path]) -> None:
        """The layers are in `scratch`/upper, each named after the folder it covers. `shared` folders stay real."""
        self._root, self._namespaces = scratch / "root", []
        answers, answering = os.pipe()
        if not (pid := os.fork()):
            try:
                signal.alarm(_SECONDS)
                try:
                    answer: object = _Builder(scratch, folder).build(shared)
                except OSError as error:
                    answer = error.strerror or str(error)
                os.write(answering, json.dumps(answer).encode() + b"\n")
                signal.pause()
            finally:
                os._exit(1)
        os.close(answering)
        try:
            with os.fdopen(answers) as pipe:
                found = json.loads(pipe.readline() or '"a mount does not answer"')
            if isinstance(found, str):
                raise OSError(found)
            self.exposed: list[str] = found  # writable folders that could not be covered
            for name in ("user", "mnt"):
                theirs = Path(f"/proc/{pid}/ns", name)
                if theirs.exists() and not theirs.samefile(f"/proc/self/ns/{name}"):
                    self._namespaces.append(os.open(theirs, os.O_RDONLY))
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def enter(self) -> None:
        for namespace in self._namespaces:
            _call("setns", namespace, 0)
        os.chroot(self._root)

    def close(self) -> None:
        while self._namespaces:
            os.close(self._namespaces.pop())


class _Builder:
    def __init__(self, scratch: Path, folder: Path) -> None:
        self._scratch, self._folder = scratch, folder.resolve()
        self._mounts = {Path(each.mountpoint): each for each in psutil.disk_partitions(all=True)}
        self._points = {point for point, each in self._mounts.items() if each.fstype != "autofs"}
        self._options = "redirect_dir=on"
        self._exposed: list[Path] = []

    def build(self, shared: Sequence[Path]) -> list[str]:
        self._unshare()
        _call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)
        (self._scratch / "root").mkdir()
        self._bind(Path("/"))
        if self._is_system(self._folder):
            self._points.add(self._folder)
        self._cover(Path("/"))
        for place in shared:
            self._bind(place.resolve())
        if self._folder in self._exposed or self._nearest(self._folder) in self._exposed:
            raise OSError(f"an overlay cannot be mounted over {self._folder} from {self._scratch.parent}")
        return list(map(str, self._exposed))

    def _unshare(self) -> None:
        user, group = os.geteuid(), os.getegid()
        with contextlib.suppress(PermissionError):
            return _call("unshare", _NEW_MOUNTS)
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
        self._options = "userxattr"
        # Without privileges a write fails if it passes through a folder of another user or group, so start below it.
        top = None
        for place in (self._folder, *self._folder.parents):
            if (place.stat().st_uid, place.stat().st_gid) != (user, group):
                break
            top = place
        if top is None and os.access(self._folder, os.W_OK):
            raise OSError(f"{self._folder} belongs to another user or group")
        self._points.add(top or Path("/"))

    def _inside(self, place: Path) -> Path:
        return self._scratch / "root" / place.relative_to("/")

    def _bind(self, place: Path) -> None:
        _call("mount", place, self._inside(place), None, _BIND | _RECURSIVE, None)

    def _is_system(self, place: Path) -> bool:
        return any(map(place.is_relative_to, _SYSTEM))

    def _nearest(self, place: Path) -> Path:
        """The point that a place is directly under."""
        return next(each for each in (place, *place.parents) if each in self._points or each.name == "")

    def _cover(self, place: Path) -> None:
        below = [point for point in self._points if point != place and point.is_relative_to(place)]
        next_below = [point for point in below if not any(other in point.parents for other in below)]
        if self._needs_cover(place):
            try:
                self._overlay(place)
            except OSError:
                if os.access(place, os.W_OK):
                    self._exposed.append(place)
                if below:  # without privileges, a folder that has a mount under it cannot be covered whole
                    next_below = _folders(place)
                    self._points.update(next_below)
            else:
                for point in next_below:
                    with contextlib.suppress(FileNotFoundError, PermissionError):  # hidden under another mount
                        self._bind(point)
        for point in next_below:
            self._cover(point)

    def _needs_cover(self, place: Path) -> bool:
        if self._is_system(place) and (place in self._mounts or not self._folder.is_relative_to(place)):
            return False
        with contextlib.suppress(OSError):
            return place.is_dir() and not os.statvfs(place).f_flag & os.ST_RDONLY
        return False

    def _overlay(self, place: Path) -> None:
        layers = [self._scratch / name / quote(str(place), safe="") for name in ("upper", "work")]
        for layer in layers:
            layer.mkdir(parents=True, exist_ok=True)
        shutil.copymode(place, layers[0])
        layers[0].chmod(layers[0].stat().st_mode | 0o700)
        lower, upper, work = (f"/proc/self/fd/{os.open(each, os.O_PATH)}" for each in (place, *layers))
        options = f"lowerdir={lower},upperdir={upper},workdir={work},volatile,{self._options}"
        _call("mount", "overlay", self._inside(place), "overlay", 0, options)


def _folders(place: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [Path(entry) for entry in os.scandir(place) if entry.is_dir(follow_symlinks=False)]
    return []


def warning(folder: Path) -> str:
    """What this host cannot protect, if anything. Another process finds out, since one with threads must not fork."""
    return subprocess.run([sys.executable, "-P", "-m", __name__, folder], capture_output=True, text=True).stdout.strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="scalesweep-") as trial:
        try:
            view = View(Path(trial), Path(sys.argv[1]) if Path(sys.argv[1]).is_dir() else Path(trial).parent, [])
            view.close()
            if view.exposed:
                print(f"On {os.uname().nodename}, what the script writes under {', '.join(view.exposed)} is kept.")
        except OSError as failure:
            print(
                f"{os.uname().nodename} allows no overlay ({failure}). The files that the script's Python changes are "
                "put back after each trial, but not those that other programs or C libraries change. Back those up."
            )
