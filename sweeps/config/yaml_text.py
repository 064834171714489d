"""YAML as people save and type it."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import yaml

from scalesweep.trainables.vocabulary.errors import InputError

_TAG = "tag:yaml.org,2002:"
_MOST_BYTES = 2**18
_INVISIBLE = str.maketrans("\u00a0", " ", "\ufeff\u200b\x1a")
_OPENING, _CLOSING = "\u201c\u2018", "\u201d\u2019"


class _Refusal(yaml.MarkedYAMLError):
    """Its problem names the fix."""


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: Any) -> Any:
        @functools.cache
        def size(each: yaml.Node) -> int:
            """With every alias written out."""
            if isinstance(each, yaml.ScalarNode):
                return 1 + len(each.value)
            members = (
                each.value if isinstance(each, yaml.SequenceNode) else [part for pair in each.value for part in pair]
            )
            return 1 + sum(map(size, members))

        if size(node) > 2 * _MOST_BYTES:
            raise _Refusal(problem=f"its aliases make it over the limit of {_MOST_BYTES // 1024} KiB. Use fewer")
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # a parameter may be called `on` or `no`
                if key.value in seen:
                    raise _Refusal(
                        problem=f"'{key.value}' is already set on line {seen[key.value]}; keep one of them",
                        problem_mark=key.start_mark,
                    )
                seen[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-2 as text, 010 as eight, 1:30 as ninety and 2024-01-02 as a date.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def _text(_: Any, node: yaml.ScalarNode) -> str:
    """A word processor's quotes, to which YAML gives no meaning, are taken for quotes."""
    if "\ufffd" in node.value:
        problem = "this is not UTF-8, and its letters cannot be told. Save the file as UTF-8"
        raise _Refusal(problem=problem, problem_mark=node.start_mark)
    if node.style or not node.value.startswith(tuple(_OPENING)):
        return str(node.value)
    if not node.value.endswith(tuple(_CLOSING)):
        raise _Refusal(problem="a curly quote is not closed. Use straight quotes", problem_mark=node.start_mark)
    return str(node.value[1:-1])


_Loader.add_constructor(f"{_TAG}str", _text)


class _AsTyped(_Loader):
    """Numbers and switches stay text."""


for _kind in ("int", "float", "bool"):
    _AsTyped.add_constructor(f"{_TAG}{_kind}", lambda _, node: node.value)


def parse(text: str, source: str, as_typed: bool = False) -> Any:
    text = "\n".join(text.translate(_INVISIBLE).replace("\r\n", "\n").split("\r"))
    text = re.sub(r"(?m)^[ \t]++|(?<=[:,-])[ \t]++|(?<![ \t])[ \t]++(?=#|$)", lambda gap: gap[0].expandtabs(4), text)
    try:
        return yaml.load(text, _AsTyped if as_typed else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "" if isinstance(error, _Refusal) else " Check the indentation, brackets and quotes there."
        raise InputError(f"{source}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is not YAML text ({str(error).splitlines()[0]}). Give a sweep file.") from None


def read(path: Path, as_typed: bool = False) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a sweep file that you can read.") from None
    if len(raw) > _MOST_BYTES:
        raise InputError(f"{path} is over the limit of {_MOST_BYTES // 1024} KiB. Sweep fewer values at a time.")
    return parse(raw.decode(json.detect_encoding(raw), "replace"), str(path), as_typed)
