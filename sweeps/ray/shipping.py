"""Carries the user's code to nodes that share no filesystem with the driver."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scalesweep.sweeps.config.target import Target

_CODE = {".py", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".cu", ".cpp", ".h"}
_SMALL_TEXT = {".json", ".txt"}  # often settings, as often a dataset: only a few of them in a folder are settings
_FILE_BYTES, _TOTAL_BYTES, _FOLDERS, _FEW = 2**20, 2**25, 2000, 20
_LEFT = {"results", "mlruns", "mlartifacts", "ray_results", "__pycache__", "node_modules", "site-packages"}


@dataclass(frozen=True)
class Code:
    folder: Path
    files: dict[Path, tuple[bytes, int]]  # content and mode, by absolute path on the driver
    sources: tuple[Path, ...]

    def place(self, scratch: Path) -> Path:
        """The folder to run in: the original if this node has the same code there, else a copy under `scratch`."""
        if self.folder.is_dir() and all(
            path.is_file() and path.read_bytes() == self.files[path][0] for path in self.sources
        ):
            return self.folder
        copy = scratch / self.folder.relative_to("/")
        copy.mkdir(parents=True, exist_ok=True)
        for path, (content, mode) in self.files.items():
            target = scratch / path.relative_to("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
            target.chmod(mode)
        for beside in self.folder.glob("*"):  # data that this node keeps next to an older copy of the code
            if not (copy / beside.name).exists():
                (copy / beside.name).symlink_to(beside)
        return copy


def gather(target: Target, travels: bool) -> Code:
    """The files that the target imports, and as much of the code around them as the limits allow."""
    if not travels:
        return Code(target.folder, {}, ())
    shipped = str(target.workload).startswith("scalesweep.")
    sources = () if shipped else tuple(Path(os.path.normpath(path)) for path in target.sources)
    files, total = {}, 0
    for path in (*sources, *(() if shipped else _nearby(target.folder))):
        status = path.stat()
        if path in sources or (status.st_size <= _FILE_BYTES and total + status.st_size <= _TOTAL_BYTES):
            files[path] = path.read_bytes(), status.st_mode & 0o777 | 0o600
            total += status.st_size
    return Code(target.folder, files, sources)


def _nearby(folder: Path) -> Iterator[Path]:
    for _, (place, folders, names) in zip(range(_FOLDERS), os.walk(folder), strict=False):
        if Path(place) != folder and {"pyvenv.cfg", "conda-meta", "trials.parquet"} & {*names, *folders}:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name not in _LEFT and name[0] != ".")
        paths = [Path(place, name) for name in sorted(names) if name[0] != "."]
        texts = [path for path in paths if path.suffix in _SMALL_TEXT]
        wanted = [path for path in paths if path.suffix in _CODE] + (texts if len(texts) <= _FEW else [])
        yield from (path for path in wanted if path.is_file() and os.access(path, os.R_OK))


def commit(folder: Path) -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=folder, capture_output=True, text=True)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None
