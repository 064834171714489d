"""What a sweep's trials read, kept beside them so that none is reused once that has changed."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from scalesweep.analysis.record.store import Store
from scalesweep.sweeps.config.target import Target, meaning
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.job import Inputs

FILE = "inputs.json"
_READ_BYTES = 2**24  # a larger file is known by its size and time
_ALIKE = 256  # files of one suffix, other than code; a dataset has no end of them
# Libraries read these in C, where nobody sees it.
_TUNING = re.compile(r"(OMP|MKL|NCCL|CU(BLAS|DNN)|\w*TORCH\w*|CUDA_LAUNCH|NVIDIA_TF32)_(?!.*(DEBUG|HOME|DIR|VERS))")
# These differ from one shell or batch job to the next, and the training does not.
_PASSING = re.compile(r"(OLD)?PWD|SHLVL|_|TERM|COLUMNS|LINES|HOSTNAME|TMPDIR|CUDA_VISIBLE_DEVICES|SLURM_\w+|SSH_\w+")


class InputLog:
    def __init__(self, target: Target, store: Store, has_trials: bool) -> None:
        self._folder, self._store, self._environment = target.folder, store, dict(os.environ)
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._of_shell = _of_shell(target)
        self.is_unknown = has_trials and not store.folder.has(FILE)  # an earlier release stored them
        try:
            stored = json.loads(store.folder.read(FILE)) if has_trials and not self.is_unknown else {}
            self._files: dict[str, str | None] = dict(stored.get("files", {}))
            self._variables: dict[str, str | None] = dict(stored.get("variables", {}))
            self._written: set[str] = set(stored.get("written", ()))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{store.folder}/{FILE} is damaged: {error}. Restore it, or give another --out.") from None
        if stored:
            self._variables = dict.fromkeys(filter(_TUNING.match, self._environment)) | self._variables

    def changed(self) -> str | None:
        """The first input that is no longer what the trials read."""
        for name, digest in self._files.items():
            path = self._folder / name
            if self._stamps.get(name, ()) != (stamp := _stamp(path)):
                if _digest(path) != digest and (stamp or not _is_installed(path)):  # a whole environment may move
                    return str(path)
                self._stamps[name] = stamp
        return next((f"${name}" for name, digest in self._variables.items() if self._value(name) != digest), None)

    def add(self, inputs: Inputs, swept: Iterable[str]) -> None:
        """`swept` are the variables that the trial's point sets."""
        inputs |= self._of_shell
        before = len(self._files), len(self._variables), len(self._written)
        self._written |= set(map(self._name, inputs.written))
        self._files = {name: digest for name, digest in self._files.items() if name not in self._written}
        alike = Counter(Path(name).suffix for name in self._files)
        for name in sorted(set(map(self._name, inputs.files)) - self._files.keys() - self._written):
            path = self._folder / name
            alike[path.suffix] += 1
            if (path.suffix == ".py" or alike[path.suffix] <= _ALIKE) and not path.is_relative_to(
                self._store.folder.path
            ):
                self._stamps[name], self._files[name] = _stamp(path), _digest(path)
        for name in {*inputs.variables, *filter(_TUNING.match, self._environment)} - set(swept):
            if not _PASSING.fullmatch(name):
                self._variables.setdefault(name, self._value(name))
        if before != (len(self._files), len(self._variables), len(self._written)) or not self._store.folder.has(FILE):
            content = {"files": self._files, "variables": self._variables, "written": sorted(self._written)}
            self._store.folder.write(FILE, json.dumps(content, indent=0).encode())

    def _name(self, file: str) -> str:
        """Within the sweep's folder where it can be, so that the folder may move."""
        for folder in (self._folder, self._folder.resolve()):
            if file.startswith(f"{folder}/"):
                return file.removeprefix(f"{folder}/")
        return file

    def _value(self, name: str) -> str | None:
        """A variable may be a secret, so only a salted hash of it is kept."""
        if name not in self._environment:
            return None
        return hashlib.sha256(os.fsencode(self._store.manifest.sweep_id + self._environment[name])).hexdigest()[:12]


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_size, status.st_ctime_ns
    except (OSError, ValueError):
        return None


def _digest(path: Path) -> str | None:
    try:
        status = path.stat()
        if not path.is_file():
            return "exists"
        if status.st_size > _READ_BYTES:
            return f"{status.st_size} bytes at {int(status.st_mtime)}"
        return hashlib.sha256(path.read_bytes() if _is_installed(path) else meaning(path)).hexdigest()[:16]
    except (OSError, ValueError):
        return None


def _of_shell(target: Target) -> Inputs:
    """A shell cannot be watched, so its scripts are read for the files and variables that they name."""
    files: set[str] = set()
    variables: set[str] = set()
    shell = target.command and not Path(target.command[0]).name.startswith("python")
    texts = [(" ".join(target.command), target.folder)] if shell else []
    for text, beside in texts:
        variables.update(re.findall(r"\$\{?([A-Za-z_]\w*)", text))
        for word in set(re.findall(r"[\w./-]{1,250}", re.sub(r"(>|\btee( -a)?) *\S+|(?<!\S)#.*", "", text))):
            for path in {target.folder / word, beside / word.lstrip("/")}:
                if (
                    str(path) not in files
                    and os.access(path, os.R_OK)
                    and path.is_file()
                    and path.stat().st_size < 2**20
                ):
                    files.add(str(path))
                    content = path.read_text(errors="replace")
                    if path.suffix in (".sh", ".bash", ".env") or re.match(r"#!.*sh\b", content):
                        texts.append((content, path.parent))
    return Inputs(frozenset(files), frozenset(variables))
