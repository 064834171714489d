"""`command:` in a sweep file: its placeholders, and which axes can reach the script."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scalesweep.sweeps.config.target import Params, Target, existing, module_file, reached, syntax
from scalesweep.trainables.script.start import RANKED
from scalesweep.vocabulary.axes import AXES, BATCH_AXES, DEFAULT_BATCH_PER_GPU, PARAM, Settings, spell
from scalesweep.vocabulary.errors import InputError, suggest

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{([A-Za-z_]\w*)\}")  # {{name}} is a literal {name}
_FROM_OUTSIDE = {"gpus", "nodes", "accelerator", "cudnn_benchmark", "precision", "workers", "pin_memory"}
_FROM_OUTSIDE |= {"persistent_workers", "prefetch_factor", *BATCH_AXES}
_SHELL = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_TORCHRUN_SWITCHES = {"--standalone", "--use-env", "--virtual-local-rank"}


def script(command: str | list[str], folder: Path, axes: Params, params: Params) -> tuple[Target, Params]:
    """The target, and the axes with a default for each placeholder that the grid leaves out."""
    words = _split(command)
    words, mode, ranks = _without_torchrun(words)
    names = list(dict.fromkeys(match[2] for word in words for match in _PLACEHOLDER.finditer(word) if match[2]))
    axes = ({"gpus": [ranks]} if ranks else {}) | axes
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
    for name, values in axes.items():
        if name not in names and (name not in _FROM_OUTSIDE or {"fp16", "bf16"} & set(values)):
            what = "fp16 and bf16" if name == "precision" else "it"
            raise InputError(
                f"grid.{name}: {what} cannot be applied from outside a script. Pass {{{name}}} in `command`."
            )
    passed = [name for name in names if name in AXES] + list(BATCH_AXES) * bool(set(names) & set(BATCH_AXES))
    text = command if isinstance(command, str) else shlex.join(command)
    return Target(text, folder, _sources(words, folder), command=tuple(words), passed=tuple(passed), mode=mode), axes


def fill(words: Sequence[str], settings: Settings) -> tuple[str, ...]:
    """Each word stays one argument, whatever the values hold."""

    def value(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        found: Any = settings[match[2] if match[2] in AXES else PARAM + match[2]]
        return ",".join(map(spell, found)) if isinstance(found, list) else spell(found)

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


def _without_torchrun(words: list[str]) -> tuple[list[str], str | None, int | None]:
    """The sweep starts the ranks itself. Returns the script's own command, the way to start it, and its rank count."""
    if Path(words[0]).name == "torchrun":
        rest = words[1:]
    elif words[1:3] == ["-m", "torch.distributed.run"]:
        rest = words[3:]
    else:
        return words, None, None
    python, ranks = ["python"], None
    while rest and rest[0].startswith("-"):
        option, has_value, value = rest.pop(0).partition("=")
        option = option.replace("_", "-")
        if option in ("-m", "--module", "--no-python"):
            python = [] if option == "--no-python" else ["python", "-m"]
        elif option not in _TORCHRUN_SWITCHES and not has_value and rest:
            value = rest.pop(0)
        ranks = int(value) if option.startswith("--nproc") and value.isdigit() else ranks
    if not rest:
        raise InputError("command: torchrun is given no script. Add one.")
    return python + rest, RANKED, ranks


def _sources(words: list[str], folder: Path) -> tuple[Path, ...]:
    """The script with its imports, and the small text files that the command names, such as a configuration."""
    program = words[0]
    places = [str(Path(sys.executable).parent), None]
    if program not in ("python", "python3") and not any(
        shutil.which(str(folder / program) if "/" in program else program, path=place) for place in places
    ):
        raise InputError(f"command: there is no program '{program}'. To run a script, write: python {program}")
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
