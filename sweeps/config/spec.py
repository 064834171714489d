"""The sweep file: what it may hold, and errors that name the key and the fix."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from scalesweep.sweeps.config import command, grid, target, yaml_text
from scalesweep.sweeps.config.grid import Point
from scalesweep.trainables.job import Job, Measure
from scalesweep.vocabulary.axes import AXES, PARAM, Axis
from scalesweep.vocabulary.errors import InputError, suggest

STUDIES = Path(__file__).parents[1] / "studies"
_SWITCHES = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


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


class _File(_Section):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    workload: str | None = None
    command: str | list[str] | None = None
    grid: dict[str, Any] = {}
    params: dict[str, Any] = {}
    exclude: Annotated[list[dict[str, Any]], BeforeValidator(lambda one: [one] if isinstance(one, dict) else one)] = []
    repeats: _Count = 3
    measure: _Measure = _Measure()
    diagnose: bool = True
    pack: bool = False
    price_per_gpu_hour: _Positive | None = None
    search: Annotated[Literal["grid", "best"], _Lowered] = "grid"
    objective: Annotated[Literal["throughput", "cost"], _Lowered] = "throughput"
    budget_seconds: _Positive | None = None


@dataclass(frozen=True)
class Sweep:
    source: str
    target: target.Target
    points: Sequence[Point]
    name: str
    repeats: int
    measure: Measure
    diagnose: bool
    pack: bool
    price_per_gpu_hour: float | None
    search: str
    objective: str
    budget_seconds: float | None

    def job(self, point: Point, device: str, nodes: int) -> Job:
        """A plain trial of the point."""
        settings = {**point.settings, "nodes": nodes}
        return Job(
            settings={name: settings[name] for name in AXES},
            device=device,
            folder=str(self.target.folder),
            workload=self.target.workload,
            params={**self.target.fixed, **point.params},
            command=command.fill(self.target.command, settings),
            passed=self.target.passed,
            measure=self.measure,
            mode=self.target.mode,
        )


def studies() -> list[str]:
    return sorted(path.stem for path in STUDIES.glob("*.yaml"))


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set 'grid.gpus=[1,2]'.")
        overrides[key.strip()] = yaml_text.parse(value, f"--set {key}")
    return overrides


def load(sweep: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]) -> Sweep:
    if isinstance(sweep, Mapping):
        content, source, name, folder = copy.deepcopy(dict(sweep)), "the sweep", "sweep", Path.cwd()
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
        content, source, name = yaml_text.read(path), str(sweep), path.stem
    try:
        if not isinstance(content, dict):
            raise InputError("this is not a sweep. It needs at least a line such as `workload: train.py:build`.")
        return _build(_validate({"name": name} | _override(content, overrides)), source, folder)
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
        place[last] = value
    return {key: value for key, value in content.items() if value is not None}  # `exclude:` with nothing under it


def _validate(content: dict[str, Any]) -> _File:
    try:
        return _File.model_validate(content)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    key = ".".join(map(str, error["loc"][: 1 if error["loc"][0] == "command" else None]))
    if error["type"] == "extra_forbidden":
        word, section = error["loc"][-1], _Measure if len(error["loc"]) > 1 else _File
        home = "grid" if word in AXES else "measure" if word in _Measure.model_fields else None
        raise InputError(
            f"{key}: unknown key. " + (f"Put it under `{home}:`." if home else suggest(word, section.model_fields))
        )
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace(" or instance of _Measure", "")
    raise InputError(f"{key}: {error['input']!r} {problem}.")


def _build(file: _File, source: str, folder: Path) -> Sweep:
    if (file.workload is None) == (file.command is None):
        raise InputError("give exactly one of `workload: train.py:build` and `command: python train.py`.")
    axes = {}
    for name, values in file.grid.items():
        if name not in AXES:
            hint = "Move it out of `grid:`." if name in _File.model_fields else suggest(name, AXES)
            raise InputError(f"grid.{name}: unknown axis. {hint} A workload's own arguments go under `params:`.")
        if values is not None:
            axes[name] = _axis_values(AXES[name], values, f"grid.{name}")
    params = {name: _listed(values, f"params.{name}") for name, values in file.params.items()}
    if file.command is None:
        found, params = target.workload(str(file.workload), folder, params)
    else:
        found, axes = command.script(file.command, folder, axes, params)
    exclude = [_rule(rule, params, f"exclude.{number}") for number, rule in enumerate(file.exclude)]
    points = grid.expand(axes, params, exclude, file.repeats, leave_open=file.command is not None)
    plain: dict[str, Any] = {field.name: getattr(file, field.name) for field in fields(Sweep)[3:]}
    plain["measure"] = _measure(file.measure)
    return Sweep(source, found, points, **plain)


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


def _listed(values: Any, key: str) -> list[Any]:
    listed = list(values) if isinstance(values, list | tuple | range) else [values]
    if not listed:
        raise InputError(f"{key}: the list is empty. Give a value, or remove the key.")
    try:
        return list(json.loads(json.dumps(listed, allow_nan=False)))
    except (TypeError, ValueError):
        raise InputError(f"{key}: use numbers, text, true, false, null, or lists and mappings of those.") from None


def _axis_values(axis: Axis, values: Any, key: str) -> list[Any]:
    if isinstance(values, str) and "," in values:  # brackets forgotten; 1,024 could be one number or two
        if axis.kind is int and any(len(part) == 3 and part.isdigit() for part in values.split(",")[1:]):
            raise InputError(f"{key}: {values!r} is ambiguous. Write a list in brackets, and numbers without commas.")
        values = values.split(",")
    return list(dict.fromkeys(_axis_value(axis, value, key) for value in _listed(values, key)))


def _axis_value(axis: Axis, value: Any, key: str) -> Any:
    word = str(value).strip().lower()
    if value is None and axis.name in ("precision", "nodes", "accelerator"):
        return axis.default
    if axis.kind is bool:
        if word not in _SWITCHES:
            raise InputError(f"{key}: {value!r} is not a switch. {suggest(word, ['true', 'false'])}")
        return _SWITCHES[word]
    if axis.kind is int:
        if word == grid.MAX and axis.name == "batch_per_gpu":
            return word
        number = word.removesuffix(".0")
        if not (number.isascii() and number.isdigit() and axis.minimum <= int(number) < 2**31):
            raise InputError(f"{key}: {value!r} is not allowed. Give a whole number from {axis.minimum}.")
        return int(number)
    if not axis.choices:
        return str(value).strip()
    word = word.replace("bfloat", "bf").replace("float", "fp")
    if word not in axis.choices:
        raise InputError(f"{key}: unknown value {value!r}. {suggest(word, axis.choices)}")
    return word


def _rule(rule: dict[str, Any], params: dict[str, list[Any]], key: str) -> dict[str, list[Any]]:
    if not rule:
        raise InputError(f"{key}: an empty rule would exclude every point. Remove it.")
    checked = {}
    for name, values in rule.items():
        param = name if name in params else name.removeprefix("params.").removeprefix(PARAM)
        if name in AXES:
            checked[name] = _axis_values(AXES[name], values, f"{key}.{name}")
        elif param in params:
            checked[PARAM + param] = _listed(values, f"{key}.{name}")
        else:
            raise InputError(f"{key}.{name}: neither an axis nor one of `params`. {suggest(name, [*AXES, *params])}")
    return checked
