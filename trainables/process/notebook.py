"""Runs a notebook's code cells in order, as a script: python -m scalesweep.trainables.process.notebook FILE"""

import ast
import builtins
import json
import linecache
import os
import re
import sys
import types
from pathlib import Path

_WRAPPERS = ("time", "timeit", "capture", "prun")  # magics that only run the code they are given


def cells(path: Path) -> list[str]:
    content = json.loads(path.read_bytes())
    return ["".join(cell["source"]) for cell in content["cells"] if cell["cell_type"] == "code"]


def python(cell: str) -> str:
    """The cell without IPython's syntax, line for line."""
    if magic := re.match(r"\s*%%(\w+)(.*)", cell):
        body = cell[magic.end() :]
        if magic[1] in _WRAPPERS:
            return python(body)
        if magic[1] == "writefile":
            return f"__import__('pathlib').Path({magic[2].split()[-1]!r}).write_text({body[1:]!r})"
        return _shell(body) if magic[1] in ("bash", "sh") else ""
    try:
        ast.parse(cell)
    except SyntaxError:
        return re.sub(r"(?m)^([ \t]*)(?:!(?!=)(.*)|%([a-z]\w*)[ \t]*(.*))$", _line, cell)
    return cell


def _line(match: re.Match[str]) -> str:
    indent, shell, magic, rest = match.groups()
    if shell is not None:
        return indent + _shell(shell)
    if magic in _WRAPPERS:
        return indent + rest
    if magic == "cd":
        return f"{indent}__import__('os').chdir({rest.strip()!r})"
    if magic == "env" and (setting := re.fullmatch(r"(\w+)[= ] *(.*)", rest)):
        return f"{indent}__import__('os').environ[{setting[1]!r}] = {setting[2]!r}"
    return f"{indent}pass"


def _shell(command: str) -> str:
    if re.match(r"\s*(\S+ -m )?(pip3?|uv|conda|mamba|apt(-get)?)\b", command):  # it would run again in every trial
        return "pass"
    return f"__import__('os').system({command!r})"


def run(path: Path) -> None:
    code = [python(cell) for cell in cells(path)]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(builtins)["display"] = print
    os.environ.setdefault("MPLBACKEND", "Agg")
    os.chdir(path.parent)  # as a kernel does
    sys.path.insert(0, str(path.parent))
    for number, source in enumerate(code, 1):
        name = f"{path.name}, cell {number}"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec", dont_inherit=True), vars(main))


if __name__ == "__main__":
    notebook = Path(sys.argv[1]).absolute()
    del sys.argv[0]
    run(notebook)
