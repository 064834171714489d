"""`command:` in a sweep file: its placeholders, and which axes can reach the script."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scalesweep.sweeps.config import launchers, values
from scalesweep.sweeps.config.target import Params, Target, existing, module_file, reached, syntax
from scalesweep.trainables.process import notebook
from scalesweep.trainables.vocabulary.axes import AXES, BATCH_AXES, DEFAULT_BATCH_PER_GPU, PARAM, Settings, spell
from scalesweep.trainables.vocabulary.errors import InputError, suggest

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{([A-Za-z_]\w*)\}")  # {{name}} is a literal {name}
_SHELL = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}


def script(command: str | list[str], folder: Path, axes: Params, params: Params) -> tuple[Target, Params]:
    """The target, and the axes with a default for each placeholder that the grid leaves out."""
    launch = launchers.read(_split(command), "gpus" in axes)
    words = launch.words
    names = placeholders(words)
    axes = {name: [count] for name, count in (("gpus", launch.gpus), ("nodes", launch.nodes)) if count} | axes
    for name in names:
        if name not in AXES and name not in params:
            raise InputError(
                f"command: {{{name}}} is neither an axis nor in `params`. {suggest(name, [*params, *AXES])}"
            )
        if name in BATCH_AXES and not axes.keys() & BATCH_AXES:
            axes[name] = [DEFAULT_BATCH_PER_GPU]
        elif name in AXES and name not in (*axes, *BATCH_AXES, "nodes"):
            if AXES[name].default in (None, "default"):
                raise InputError(f"command: {{{name}}} has no value. Give grid.{name}.")
            axes[name] = [AXES[name].default]
    for name in params:
        if name in AXES:
            raise InputError(f"params.{name}: that is an axis. Move it under `grid:`.")
        if name not in names:
            raise InputError(f"params.{name}: it cannot reach the script. Pass {{{name}}} in `command`, or remove it.")
    for name in axes:
        if name not in names and not AXES[name].outside:
            raise InputError(f"grid.{name}: only the script's own loop can change it. Pass {{{name}}} in `command`.")
    passed = [name for name in names if name in AXES]
    if set(names) & set(BATCH_AXES):
        passed += BATCH_AXES
    text = command if isinstance(command, str) else shlex.join(command)
    sources = sources_of(words, folder)
    return Target(text, folder, sources, command=tuple(words), passed=tuple(passed), modes=launch.modes), axes


def placeholders(words: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(match[2] for word in words for match in _PLACEHOLDER.finditer(word) if match[2]))


def fill(words: Sequence[str], settings: Settings, spelling: Mapping[str, str] | None = None) -> tuple[str, ...]:
    """Each word stays one argument, whatever the values hold."""

    def value(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        if match[2] in AXES:
            return spell(settings[match[2]])
        found: Any = settings[PARAM + match[2]]
        return (spelling or {}).get(values.key(match[2], found)) or values.word(found)

    return tuple(_PLACEHOLDER.sub(value, word) for word in words)


def _split(command: str | list[str]) -> list[str]:
    try:
        words = shlex.split(re.sub(r"\\\n|\\ (?=-)", " ", command)) if isinstance(command, str) else command
    except ValueError as error:
        raise InputError(f"command: {error}. Close the quote, or give the command as a list.") from None
    if not words:
        raise InputError("command: it is empty. Write it as you would type it: python train.py.")
    if isinstance(command, str) and (operators := _SHELL & set(words)):
        raise InputError(f"command: it runs without a shell, so '{min(operators)}' cannot work. Remove that part.")
    if re.match(r"\w+=", words[0]):
        raise InputError(f"command: it runs without a shell. Export {words[0]} first, or start the command with `env`.")
    return list(words)


def _notebook(path: Path) -> Path:
    try:
        cells = notebook.cells(path)
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise InputError(f"{path} cannot be read as a notebook ({error!r}). Save it again from Jupyter.") from None
    for number, cell in enumerate(cells, 1):
        try:
            compile(notebook.python(cell), path.name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path}: code cell {number} cannot run as Python: {error}. Fix or remove it.") from None
    return path


def require_program(program: str, folder: Path) -> None:
    places, name = [str(Path(sys.executable).parent), None], str(folder / program) if "/" in program else program
    is_ours_to_run = program in ("python", "python3") or program.endswith(".ipynb")
    if not is_ours_to_run and not any(shutil.which(name, path=place) for place in places):
        raise InputError(f"command: there is no program '{program}'. To run a script, write: python {program}")


def sources_of(words: list[str], folder: Path) -> tuple[Path, ...]:
    """The script with its imports, and the small text files that the command names, such as a configuration."""
    program = words[0]
    if program.endswith(".ipynb"):
        return (_notebook(existing(folder, program, "command")),)
    require_program(program, folder)
    entries = []
    if Path(program).name.startswith("python"):
        first = next((word for word in words[1:] if word in ("-m", "-c") or not word.startswith("-")), "")
        if first.endswith(".py") and "{" not in first:
            syntax(existing(folder, first, "command"))
        elif first == "-m":
            module = words[min(words.index("-m") + 1, len(words) - 1)]
            entries += [file for name in (module, f"{module}.__main__") if (file := module_file(name, [folder]))]
    named = [word.rpartition("=")[2] for word in words]
    entries += [
        folder / name
        for name in named
        if name.endswith((".py", ".sh", ".yaml", ".yml", ".toml")) and len(name) < 250 and (folder / name).is_file()
    ]
    return reached(entries, [folder, *(entry.parent for entry in entries[:1])])
