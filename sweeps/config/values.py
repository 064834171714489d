"""The values under `grid`, `params` and `exclude`. Each `typed` is the same value with its numbers left as text."""

import contextlib
import json
import re
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from scalesweep.sweeps.config import grid
from scalesweep.trainables.vocabulary.axes import AXES, ENV, PARAM, Axis, spell
from scalesweep.trainables.vocabulary.errors import InputError, suggest

_SWITCH = TypeAdapter(bool)
_COUNT = TypeAdapter[int](Annotated[int, Field(lt=2**31)])
_OURS = ("CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTHONPATH")

Variables = dict[str, str | None]


def listed(values: Any, key: str) -> list[Any]:
    each = list(values) if isinstance(values, list | tuple | range) else [values]
    if not each:
        raise InputError(f"{key}: the list is empty. Give a value, or remove the key.")
    try:
        return list(json.loads(json.dumps(each, allow_nan=False)))
    except (TypeError, ValueError):
        raise InputError(f"{key}: use numbers, text, true, false, null, or lists and mappings of those.") from None


def of_axis(axis: Axis, values: Any, key: str) -> list[Any]:
    if isinstance(values, str) and "," in values:  # brackets forgotten; 1,024 could be one number or two
        if axis.kind is int and any(len(part) == 3 and part.isdigit() for part in values.split(",")[1:]):
            raise InputError(f"{key}: {values!r} is ambiguous. Write a list in brackets, and numbers without commas.")
        values = values.split(",")
    return list(dict.fromkeys(_axis_value(axis, value, key) for value in listed(values, key)))


def _axis_value(axis: Axis, value: Any, key: str) -> Any:
    word = str(value).strip().lower()
    if value is None and axis.name in ("precision", "nodes", "accelerator"):
        return axis.default
    if axis.kind is bool:
        try:
            return _SWITCH.validate_python(word)
        except ValidationError:
            raise InputError(f"{key}: {value!r} is not a switch. {suggest(word, ['true', 'false'])}") from None
    if axis.kind is int:
        if word == grid.MAX and axis.name == "batch_per_gpu":
            return word
        with contextlib.suppress(ValidationError):
            if (number := _COUNT.validate_python(word)) >= axis.minimum:
                return number
        raise InputError(f"{key}: {value!r} is not allowed. Give a whole number from {axis.minimum}.")
    if not axis.choices:
        return str(value).strip()
    word = word.replace("bfloat", "bf").replace("float", "fp")
    if word not in axis.choices:
        raise InputError(f"{key}: unknown value {value!r}. {suggest(word, axis.choices)}")
    return word


def word(value: Any) -> str:
    """A parameter as one argument of a command."""
    return ",".join(map(spell, value)) if isinstance(value, list) else spell(value)


def key(name: str, value: Any) -> str:
    return f"params.{name}={json.dumps(value)}"


def of_script(name: str, values: list[Any], typed: list[Any]) -> tuple[list[Any], dict[str, str]]:
    """A script's parameter, and how each value was spelt. A number stays one in the results unless that loses it."""
    words = {at: word(typed[at]) for at, value in enumerate(values) if isinstance(value, int | float | list)}
    spelling = {key(name, values[at]): text for at, text in words.items()}
    is_lost = len(spelling) < len(set(words.values()))  # 1.1 beside 1.10
    if is_lost or any(re.match(r"[-+]?0\d", text) for text in words.values()):
        return [words.get(at, value) for at, value in enumerate(values)], {}
    return values, spelling


def of_variables(typed: Any) -> list[list[Variables]]:
    """`grid.env` as dimensions of the grid: one for each name of a mapping, or one for a list of mappings."""
    if typed is None:
        return []
    if isinstance(typed, dict):
        return [[_variable(name, value) for value in listed(each, f"grid.env.{name}")] for name, each in typed.items()]
    choices = [choice or {} for choice in listed(typed, "grid.env")]
    if not all(isinstance(choice, dict) for choice in choices):
        raise InputError("grid.env: give each variable its values, as in `env: {NCCL_ALGO: [Ring, Tree]}`.")
    names = list(dict.fromkeys(name for choice in choices for name in choice))
    return [[{k: v for name in names for k, v in _variable(name, choice.get(name)).items()} for choice in choices]]


def _variable(name: Any, value: Any) -> Variables:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
        raise InputError(f"grid.env: {name!r} cannot name a variable. Use letters, digits and underscores.")
    if name in _OURS:
        raise InputError(f"grid.env.{name}: the sweep sets it for each rank. Remove it; for cards, use grid.gpus.")
    if isinstance(value, list | dict) or "\0" in str(value):
        raise InputError(f"grid.env.{name}: {value!r} cannot be a variable's value. Give text, or null to unset it.")
    return {ENV + name: None if value is None else spell(value)}


def rule(given: dict[str, Any], typed: dict[str, Any], others: set[str], at: str) -> dict[str, list[Any]]:
    """One of `exclude`. `others` are the settings that are no axes."""
    if not given:
        raise InputError(f"{at}: an empty rule would exclude every point. Remove it.")
    if isinstance(nested := typed.get("env"), dict) and PARAM + "env" not in others:
        flat = {f"env.{name}": values for name, values in nested.items()}
        given, typed = {name: values for name, values in given.items() if name != "env"} | flat, typed | flat
    checked = {}
    for name, values in given.items():
        spellings = [PARAM + name, name, name.replace("params.", PARAM, 1), name.replace("env.", ENV, 1), ENV + name]
        if name in AXES:
            checked[name] = of_axis(AXES[name], values, f"{at}.{name}")
        elif setting := next((each for each in spellings if each in others), None):
            checked[setting] = listed(values, f"{at}.{name}") + [
                word(each) for each in listed(typed[name], at) if each is not None
            ]
        else:
            known = [*AXES, *sorted(each.removeprefix(PARAM) for each in others)]
            raise InputError(f"{at}.{name}: neither an axis nor one of `params`. {suggest(name, known)}")
    return checked
