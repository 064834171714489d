"""The sweep file: what it may hold, and errors that name the key and the fix."""

import copy
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from scalesweep.sweeps.config import command, freedom, grid, target, values, yaml_text
from scalesweep.sweeps.config.grid import Point
from scalesweep.trainables.vocabulary.axes import AXES, PARAM
from scalesweep.trainables.vocabulary.errors import InputError, suggest
from scalesweep.trainables.vocabulary.job import Job, Measure
from scalesweep.trainables.vocabulary.secrets import remember

STUDIES = Path(__file__).parents[1] / "studies"


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(given: Any) -> list[str]:
    """One word or a list of them, with or without its brackets."""
    return re.findall(r"[^\s,]+", ",".join(map(str, given if isinstance(given, list | tuple) else [given])))


def _words(known: Iterable[str]) -> BeforeValidator:
    def read(given: Any) -> list[str]:
        words = [word.lower() for word in _listed(given)]
        if unknown := [word for word in words if word not in known]:
            raise ValueError(f"is not known. {suggest(unknown[0], known).rstrip('.')}")
        return words

    return BeforeValidator(read)


_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_no_switch)]
_Count = Annotated[int, Field(ge=1), BeforeValidator(_no_switch)]
_Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True
    )


class _Measure(_Section):
    min_seconds: _Positive = Measure.min_seconds
    max_seconds: _Positive = Measure.max_seconds
    tolerance: Annotated[_Positive, Field(le=1)] = Measure.tolerance
    timeout_seconds: _Positive = Measure.timeout_seconds


class _Typed(_Section, extra="ignore"):
    """The keys whose numbers and switches can reach a script. They are also read as text, just as they were typed."""

    command: str | list[str] | None = None
    grid: dict[str, Any] = {}
    params: dict[str, Any] = {}
    exclude: Annotated[list[dict[str, Any]], BeforeValidator(lambda one: [one] if isinstance(one, dict) else one)] = []


class _File(_Typed, extra="forbid"):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    workload: str | None = None
    repeats: _Count = 3
    measure: _Measure = _Measure()
    diagnose: bool = True
    pack: bool = False
    max_nodes: _Count | None = None
    avoid_hosts: Annotated[list[str], BeforeValidator(_listed)] = []
    side_effects: bool = False
    in_place: bool = False
    price_per_gpu_hour: _Positive | None = None
    epochs: _Positive | None = None
    steps: _Count | None = None
    search: Annotated[Literal["grid", "best"], _Lowered] = "grid"
    objective: Annotated[Literal["throughput", "cost"], _Lowered] = "throughput"
    budget_seconds: _Positive | None = None
    allow: Annotated[list[str], _words(freedom.CAUTIONS)] = []
    forbid: Annotated[list[str], _words(freedom.LEVERS)] = []


@dataclass(frozen=True)
class Sweep:
    source: str
    target: target.Target
    points: Sequence[Point]
    given: Mapping[str, Sequence[Any]]  # the axes that the file names
    tunes: bool
    name: str
    repeats: int
    measure: Measure
    diagnose: bool
    pack: bool
    max_nodes: int | None
    avoid_hosts: Sequence[str]
    side_effects: bool
    in_place: bool
    price_per_gpu_hour: float | None
    epochs: float | None
    steps: int | None
    search: str
    objective: str
    budget_seconds: float | None
    allow: Sequence[str]
    forbid: Sequence[str]

    def job(self, point: Point, device: str, nodes: int) -> Job:
        """A plain trial of the point."""
        settings = {**point.settings, "nodes": nodes}
        return Job(
            settings={name: settings[name] for name in AXES},
            device=device,
            folder=str(self.target.folder),
            workload=self.target.workload,
            params={**self.target.fixed, **point.params},
            command=command.fill(self.target.command, settings, self.target.spelling),
            variables=point.variables,
            passed=self.target.passed,
            measure=self.measure,
            modes=self.target.modes,
            side_effects=self.side_effects,
            in_place=self.in_place,
            guarded=self.tunes,
        )


def studies() -> list[str]:
    return sorted(path.stem for path in STUDIES.glob("*.yaml"))


def _assigned(assignments: Sequence[str], as_typed: bool = False) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set 'grid.gpus=[1,2]'.")
        overrides[key.strip()] = yaml_text.parse(value, f"--set {key}", as_typed)
    return overrides


def load(
    sweep: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any], assignments: Sequence[str] = ()
) -> Sweep:
    """`assignments` are overrides as `--set` takes them."""
    changes, typed_changes = (_assigned(assignments, as_typed) | dict(overrides) for as_typed in (False, True))
    if isinstance(sweep, Mapping):
        content, typed = copy.deepcopy(dict(sweep)), copy.deepcopy(dict(sweep))
        source, name, folder = "the sweep", "sweep", Path.cwd()
    else:
        path = Path(sweep).expanduser()
        folder = path.absolute().parent
        if not path.is_file() and str(sweep) in studies():
            path, folder = STUDIES / f"{sweep}.yaml", Path.cwd()
        elif not path.is_file():
            nearby = [str(path.with_name(file.name)) for file in folder.glob("*.y*ml")] if path.name else []
            raise InputError(
                f"{sweep} is neither a sweep file nor a shipped study. {suggest(sweep, nearby + studies())}"
            )
        content, typed = yaml_text.read(path), yaml_text.read(path, as_typed=True)
        source, name = str(sweep), path.stem
    try:
        if not isinstance(content, dict):
            raise InputError("this is not a sweep. It needs at least a line such as `workload: train.py:build`.")
        file = _validate({"name": name} | _override(content, changes))
        return _build(file, _Typed.model_validate(_override(typed, typed_changes)), source, folder)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _override(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        *sections, last = key.split(".")
        place = content
        for section in sections:
            place[section] = place.get(section) or {}
            if not isinstance(place := place[section], dict):
                raise InputError(f"{key}: {section} has no keys inside it. Set {section} as a whole.")
        place[last] = copy.deepcopy(value)
    return {key: value for key, value in content.items() if value is not None}  # `exclude:` with nothing under it


def _validate(content: dict[str, Any]) -> _File:
    try:
        return _File.model_validate(content)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    key = ".".join(map(str, error["loc"][: 1 if error["loc"][0] == "command" else None]))
    if error["type"] == "extra_forbidden":
        word, section = error["loc"][-1], _Measure if len(error["loc"]) > 1 else _File
        home = "grid" if word in (*AXES, "env") else "measure" if word in _Measure.model_fields else None
        raise InputError(
            f"{key}: unknown key. " + (f"Put it under `{home}:`." if home else suggest(word, section.model_fields))
        )
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace(" or instance of _Measure", "")
    raise InputError(f"{key}: {error['input']!r} {problem if problem.endswith('?') else problem + '.'}")


def _build(file: _File, typed: _Typed, source: str, folder: Path) -> Sweep:
    if (file.workload is None) == (file.command is None):
        raise InputError("give exactly one of `workload: train.py:build` and `command: python train.py`.")
    if file.epochs and file.steps:
        raise InputError("epochs and steps both give the run's length. Leave one out.")
    axes = named = _axes({name: given for name, given in file.grid.items() if name != "env"})
    params = {name: values.listed(given, f"params.{name}") for name, given in file.params.items()}
    if file.command is None:
        found, params = target.workload(str(file.workload), folder, params)
    else:
        found, axes = command.script(typed.command or file.command, folder, axes, params)
        for name in params:
            params[name], spelling = values.of_script(name, params[name], values.listed(typed.params[name], name))
            found = replace(found, spelling={**found.spelling, **spelling})
    others: list[Any] = [[{PARAM + name: value} for value in given] for name, given in params.items()]
    others += values.of_variables(typed.grid.get("env"))
    names = {name for choices in others for name in choices[0]}
    rules = enumerate(zip(file.exclude, typed.exclude, strict=True))
    exclude = [values.rule(rule, as_typed, names, f"exclude.{number}") for number, (rule, as_typed) in rules]
    points = grid.expand(axes, others, exclude, file.repeats, leave_open=file.command is not None)
    settings = [pair for choices in others for choice in choices for pair in choice.items()]
    remember([found.text, *(f"{name}={shlex.quote(str(value))}" for name, value in (*settings, *os.environ.items()))])
    plain: dict[str, Any] = {field.name: getattr(file, field.name) for field in fields(Sweep)[5:]}
    plain["measure"] = _measure(file.measure)
    return Sweep(source, found, points, named, False, **plain)


def _axes(given: dict[str, Any]) -> dict[str, list[Any]]:
    for name in given:
        if name not in AXES:
            hint = "Move it out of `grid:`." if name in _File.model_fields else suggest(name, [*AXES, "env"])
            raise InputError(f"grid.{name}: unknown axis. {hint} A workload's own arguments go under `params:`.")
    return {name: values.of_axis(AXES[name], each, f"grid.{name}") for name, each in given.items() if each is not None}


def _measure(given: _Measure) -> Measure:
    values = given.model_dump()
    if given.min_seconds > given.max_seconds:
        if {"min_seconds", "max_seconds"} <= given.model_fields_set:
            raise InputError("measure.min_seconds: it is above max_seconds. Lower it, or raise that.")
        one = given.min_seconds if "min_seconds" in given.model_fields_set else given.max_seconds
        values |= {"min_seconds": one, "max_seconds": one}
    if values["min_seconds"] >= given.timeout_seconds:
        raise InputError("measure.timeout_seconds: it covers the whole trial. Raise it above min_seconds.")
    return Measure(**values)
