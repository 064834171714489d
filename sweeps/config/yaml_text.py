"""YAML as people save and type it."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from scalesweep.vocabulary.errors import InputError

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # a parameter may be called `on` or `no`
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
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


class _AsTyped(_Loader):
    """Numbers and switches stay text."""


for _kind in ("int", "float", "bool"):
    _AsTyped.add_constructor(f"{_TAG}{_kind}", lambda _, node: node.value)


def parse(text: str, source: str, as_typed: bool = False) -> Any:
    text = re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ")
    text = re.sub("[\ufeff\u200b\x1a]", "", text)
    text = re.sub(r"(?m)^[ \t]+|(?<=[:,-])[ \t]+|[ \t]+(?=#|$)", lambda space: space[0].expandtabs(4), text)
    text = re.sub(r"(?m)(?<=[\s\[{,])[\u201c\u2018]([^'\n]*?)[\u201d\u2019](?=\s*([\]},#]|$))", r"'\1'", text)
    try:
        return yaml.load(text, _AsTyped if as_typed else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "" if "keep one" in str(error.problem) else " Check the indentation, brackets and quotes there."
        raise InputError(f"{source}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is not YAML text ({str(error).splitlines()[0]}). Give a sweep file.") from None


def read(path: Path, as_typed: bool = False) -> Any:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a sweep file that you can read.") from None
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return parse(text, str(path), as_typed)
