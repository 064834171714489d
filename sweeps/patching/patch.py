"""The files that a recipe changes or adds, and their diff."""

import difflib
import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scalesweep.sweeps.applying import checks
from scalesweep.sweeps.config import target
from scalesweep.sweeps.patching.edits import Script
from scalesweep.trainables.vocabulary.axes import PARAM
from scalesweep.trainables.vocabulary.recipe import RECIPE, Recipe
from scalesweep.trainables.vocabulary.secrets import redact

_APPLIED = ("device", "point", "dataset", "command", "card", "versions", "launch", "format")


@dataclass(frozen=True)
class Patch:
    folder: Path
    files: dict[str, bytes]  # by path from the folder; the script is first
    plain: tuple[str, ...]  # the axes that need no recipe

    def diff(self) -> bytes | None:
        """None if it would show a secret. It is not in git's own form, whose paths begin at the repository's top."""
        for context in (3, 1):
            text = b"".join(self._diff(name, context) for name in self.files)
            if redact(shown := text.decode(errors="replace")) == shown:
                return text
        return None

    def _diff(self, name: str, context: int) -> bytes:
        path, spelt = self.folder / name, os.fsencode(name) + b"\t" * (" " in name)
        old, label = (path.read_bytes(), b"a/" + spelt) if path.exists() else (b"", b"/dev/null")
        sides = (io.BytesIO(each).readlines() for each in (old, self.files[name]))
        lines = difflib.diff_bytes(difflib.unified_diff, next(sides), next(sides), label, b"b/" + spelt, n=context)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def of(recipe: Recipe, code: target.Target, sites: Mapping[str, Any], plainly: bool) -> Patch | None:
    """None unless the training is a Python script in the command's folder. `sites` are those of a trial's trace."""
    name = Path(os.path.normpath(sites.get("script", {}).get("file", "..")))
    path = code.folder / name
    if name.is_absolute() or ".." in name.parts or not path.is_file() or path.is_symlink():
        return None
    script, plain = Script(path.read_bytes()), list[str]()
    file = script.applied_recipe()
    if plainly and not file:
        plain += script.switch(recipe.settings, b"".join(map(target.meaning, code.sources)).decode(errors="replace"))
        if (loader := sites.get("loader")) and loader["file"] == sites["script"]["file"]:
            own = {Path(part).stem for each in code.sources for part in Path(os.path.relpath(each, code.folder)).parts}
            plain += script.set_loader(recipe.settings, loader["line"], own)
    rest = {axis: value for axis, value in recipe.settings.items() if axis not in plain}
    pinned = {axis: value for axis, value in recipe.pinned.items() if axis not in plain and value != "default"}
    if not rest and all(axis in checks.OF_THE_LAUNCH or axis.startswith(PARAM) for axis in pinned):
        return Patch(code.folder, {str(name): script.content()}, tuple(plain))
    if not file:
        script.apply(file := f"{path.stem}.{RECIPE}" if path.with_name(RECIPE).exists() else RECIPE)
    sources = recipe.sources | {
        key: target.digest(path, script.content()) for key in recipe.sources if key == str(name)
    }
    saved = {"settings": rest, "pinned": pinned, "sources": sources} | {key: getattr(recipe, key) for key in _APPLIED}
    files = {str(name): script.content(), str(name.parent / file): json.dumps(saved, indent=2).encode() + b"\n"}
    return Patch(code.folder, files, tuple(plain))
