"""Finds a workload and checks its parameters from its source alone, since importing it would mean waiting for torch."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

import scalesweep.trainables
from scalesweep.trainables.process import notebook
from scalesweep.trainables.vocabulary.axes import BATCH_AXES
from scalesweep.trainables.vocabulary.errors import InputError, suggest

_SHIPPED = Path(scalesweep.trainables.__file__).with_name("workloads")
_PACKAGE = "scalesweep.trainables.workloads"
_KINDS = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,), "None": (type(None),)}
_LOOP_APPLIES = (*BATCH_AXES, "accumulate", "read_loss", "strategy")  # the levers apply the other axes
_APPLIES = re.compile(rb"^((import|from) scalesweep.trainables( import apply)?|([\w.]+s\.)?apply\('.*'\))\n", re.M)

Params = dict[str, list[Any]]


@dataclass(frozen=True)
class Target:
    """What the trials run."""

    text: str  # as the user wrote it
    folder: Path
    sources: tuple[Path, ...]  # the user's code that it reaches
    workload: str | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)  # arguments that the workload's name implies
    command: tuple[str, ...] = ()
    passed: tuple[str, ...] = _LOOP_APPLIES
    modes: tuple[str, ...] = ()
    spelling: Mapping[str, str] = field(default_factory=dict)  # of the parameters that are not text; see values.key

    def fingerprint(self) -> str:
        """Of the code. Comments and layout do not change it."""
        digest = hashlib.sha256(repr((self.workload, dict(self.fixed), self.command)).encode())
        for path in self.sources:
            digest.update(meaning(path) if path.is_file() else b"")
        return digest.hexdigest()[:16]


def digests(sources: Iterable[Path], folder: Path) -> dict[str, str]:
    """By path from the folder."""
    return {os.path.relpath(path, folder): digest(path) for path in sources if path.is_file()}


def digest(path: Path, content: bytes | None = None) -> str:
    """Of a file's `meaning`. The lines that apply a recipe are no change to it."""
    return hashlib.sha256(_APPLIES.sub(b"", meaning(path, content))).hexdigest()[:16]


def meaning(path: Path, content: bytes | None = None) -> bytes:
    """A file's content, less a Python file's comments and layout, and all of a notebook but its code."""
    with contextlib.suppress(SyntaxError, ValueError, LookupError, TypeError, RecursionError):
        if path.suffix == ".py":
            return ast.unparse(ast.parse(content or path.read_bytes())).encode()
        if path.suffix == ".ipynb":
            return repr(notebook.cells(path)).encode()
    return content or path.read_bytes()


def workload(text: str, folder: Path, params: Params) -> tuple[Target, Params]:
    source, _, function = text.rpartition(":")
    fixed: dict[str, Any] = {}
    path: Path | None
    if not source:
        module, fixed = _shipped(text)
        source, function, path = f"{_PACKAGE}.{module}", "build", _SHIPPED / f"{module}.py"
        for model in params.get("model", []) if module == "classifier" else []:
            if model not in _classifiers():
                raise InputError(f"params.model: torchvision has no {model!r}. {suggest(model, _classifiers())}")
    elif source.endswith(".py"):
        source = source.replace("\\", "/")
        path = existing(folder, source, "workload")
        source = str(path) if source.startswith("~") else source
    else:
        path = module_file(source, [folder, *map(Path, sys.path)])
        if path is None and not (
            source.partition(".")[0].isidentifier() and importlib.util.find_spec(source.partition(".")[0])
        ):
            raise InputError(f"workload: there is no module {source}. Install it, or write {source}.py:{function}.")
    if path:
        params = _check(path, function, params, fixed)
    sources = reached([path], [folder, path.parent]) if path else ()
    return Target(text, folder, sources, f"{source}:{function}", fixed), params


def existing(folder: Path, name: str, key: str) -> Path:
    path = folder / Path(name).expanduser()
    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py")]
        hint = suggest(path.name, nearby[:20]) if nearby else "Paths are relative to the sweep file."
        raise InputError(f"{key}: there is no file {path}. {hint}")
    return path


def _shipped(name: str) -> tuple[str, dict[str, Any]]:
    ours = [path.stem.replace("_", "-") for path in sorted(_SHIPPED.glob("*.py")) if "def build(" in path.read_text()]
    if name.replace("_", "-") in ours:
        return name.replace("-", "_"), {}
    if name in _classifiers():
        return "classifier", {"model": name}
    if name.endswith(".py"):
        raise InputError(f"workload: name the function too, as in {name}:build. To run a script, use `command:`.")
    hint = suggest(name, ours + _classifiers())
    hint = (
        hint
        if hint.startswith("Did")
        else f"Use file.py:function, a torchvision classifier, or one of: {', '.join(ours)}."
    )
    raise InputError(f"workload: nothing is called {name!r}. {hint}")


@functools.cache
def _classifiers() -> list[str]:
    import torchvision  # slow, so only for a name that is none of ours

    return list(torchvision.models.list_models(torchvision.models))


def module_file(name: str, roots: Iterable[Path]) -> Path | None:
    for root in roots:
        base = root.joinpath(*name.split("."))
        for path in (base / "__init__.py", base.parent / f"{base.name}.py"):
            if path.is_file():
                return path
    return None


def syntax(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError, OSError) as error:
        raise InputError(f"{path} is not valid Python: {error}. Fix it first.") from None


def reached(entries: list[Path], roots: list[Path]) -> tuple[Path, ...]:
    """These files, and all under `roots` that they import, directly or not."""
    found = list(entries)
    for path in found:
        try:
            nodes = list(ast.walk(syntax(path))) if path.suffix == ".py" else []
        except InputError:
            continue  # Python will say so if it is ever imported
        for node in nodes:
            if isinstance(node, ast.Import):
                names, places = [alias.name for alias in node.names], roots
            elif isinstance(node, ast.ImportFrom):
                names = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
                places = list(path.parents[node.level - 1 : node.level]) if node.level else roots
            else:
                continue
            for parts in (name.removeprefix(f"{_PACKAGE}.").split(".") for name in names):
                files = (module_file(".".join(parts[:end]), places) for end in range(1, len(parts) + 1))
                found += [file for file in files if file and file not in found]
    return tuple(found)


def _check(path: Path, function: str, params: Params, fixed: Mapping[str, Any]) -> Params:
    tree = syntax(path)
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if function not in defined or defined[function].decorator_list:
        bound = {getattr(node, key, None) for node in ast.walk(tree) for key in ("id", "name", "asname")}
        if bound & {function, "*", "__getattr__"}:
            return params  # only importing can tell, and the first trial will
        hint = suggest(function, defined) if defined else "Define one that returns a Workload."
        raise InputError(f"workload: {path} has no function '{function}'. {hint}")
    signature = defined[function].args
    known = {argument.arg: argument for argument in signature.args + signature.kwonlyargs if argument.arg not in fixed}
    required = signature.args[: len(signature.args) - len(signature.defaults)]
    required += [
        argument for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if not default
    ]
    for name in params:
        if name not in known and not signature.kwarg:
            hint = suggest(name, known) if known else "It takes none; remove the key."
            raise InputError(f"params.{name}: {function}() in {path.name} has no such parameter. {hint}")
    for argument in required:
        if argument.arg not in params:
            raise InputError(f"params.{argument.arg}: {function}() in {path.name} needs it. Give it a value.")
    return {name: [_typed(name, value, known.get(name)) for value in values] for name, values in params.items()}


def _typed(name: str, value: Any, argument: ast.arg | None) -> Any:
    """Holds a value to a plain annotation such as `int` or `str | None`."""
    annotation = ast.unparse(argument.annotation) if argument and argument.annotation else "?"
    kinds = [kind for word in annotation.split(" | ") for kind in _KINDS.get(word, (object,))]
    if object in kinds or type(value) in kinds or value is None:
        return value
    for kind in {int, bool} & set(kinds) if type(value) in (int, float) else ():
        with contextlib.suppress(pydantic.ValidationError):
            return pydantic.TypeAdapter(kind).validate_python(value)
    raise InputError(f"params.{name}: the workload takes {annotation}, not {value!r}. Quote text, and only text.")
