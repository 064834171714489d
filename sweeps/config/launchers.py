"""Commands that start ranks. The sweep starts them itself, so a launcher's flags are honoured or refused."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from scalesweep.trainables.vocabulary.errors import InputError, suggest
from scalesweep.trainables.vocabulary.job import RANKED, SPAWNS

_TORCHRUN_PROGRAMS = {"-m": ["python", "-m"], "--module": ["python", "-m"], "--no-python": [], "--run-path": ["python"]}
_TORCHRUN_SWITCHES = ("--standalone", "--use-env")
# Where the ranks meet, log and restart is the sweep's business, and changes no rate.
_TORCHRUN_IGNORED = (
    *("--master-addr", "--master-port", "--local-addr", "--node-rank", "--role", "--start-method"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--max-restarts", "--monitor-interval"),
    *("--log-dir", "-r", "--redirects", "-t", "--tee", "--local-ranks-filter", "--logs-specs", "--event-log-handler"),
    *("--signals-to-handle", "--duplicate-stdout-filters", "--duplicate-stderr-filters", "--shutdown-timeout"),
)
_TORCHRUN_COUNTS = ("--nproc-per-node", "--nnodes")


@dataclass(frozen=True)
class Launch:
    words: list[str]  # the command to run
    modes: tuple[str, ...] = ()
    gpus: int | None = None
    nodes: int | None = None


def read(words: list[str], has_gpus: bool) -> Launch:
    """`has_gpus` is whether the grid gives the count, which then replaces the command's."""
    program = Path(words[0]).name
    if program == "torchrun":
        return _torchrun(words[1:], has_gpus)
    if words[1:3] == ["-m", "torch.distributed.run"]:
        return _torchrun(words[3:], has_gpus)
    if program == "accelerate" and words[1:2] == ["launch"]:
        return _accelerate(words)
    return Launch(words)


def _torchrun(rest: list[str], has_gpus: bool) -> Launch:
    python, counts = ["python"], {}
    while rest and rest[0].startswith("-"):
        typed, has_value, value = rest.pop(0).partition("=")
        option = _torchrun_option(typed)
        if option in _TORCHRUN_PROGRAMS:
            python = _TORCHRUN_PROGRAMS[option]
        elif option not in _TORCHRUN_SWITCHES and not has_value and rest:
            value = rest.pop(0)
        if option in _TORCHRUN_COUNTS:
            counts[option] = value
    if not rest:
        raise InputError("command: torchrun is given no script. Add one.")
    nodes = _count("--nnodes", counts.get("--nnodes", "1"), "nodes")
    spans = nodes if nodes != 1 else None
    if has_gpus or not counts:
        return Launch(python + rest, (RANKED,), None, spans)
    each = _count("--nproc-per-node", counts.get("--nproc-per-node", "1"), "gpus")
    if each is None or nodes is None:
        raise InputError("command: torchrun's counts are placeholders without a value. Give grid.gpus, the total.")
    return Launch(python + rest, (RANKED,), each * nodes, spans)


def _torchrun_option(typed: str) -> str:
    """Like torchrun, it takes underscores, and any beginning that is not ambiguous."""
    known, name = (
        [*_TORCHRUN_PROGRAMS, *_TORCHRUN_SWITCHES, *_TORCHRUN_IGNORED, *_TORCHRUN_COUNTS],
        typed.replace("_", "-"),
    )
    matches = [name] if name in known else [option for option in known if option.startswith(name)]
    if len(matches) != 1:
        hint = suggest(name, known)
        raise InputError(
            f"command: the sweep starts the ranks itself, and cannot honour torchrun's {typed}. "
            + (hint if hint.startswith("Did") else "Remove it.")
        )
    return matches[0]


def _count(option: str, value: str, axis: str) -> int | None:
    if value == f"{{{axis}}}":
        return None
    least, *most = set(value.split(":"))
    if most or not (least.isascii() and least.isdigit() and int(least)):
        raise InputError(f"command: {option}={value} is not one count. Give a whole number, or sweep grid.{axis}.")
    return int(least)


def _accelerate(words: list[str]) -> Launch:
    """It reads a configuration of its own, so it stays. Without a count, each rank is one launch of it."""
    options = [part.replace("_", "-") for word in words[2:] for part in word.split("=", 1)]
    own = options[: next((at for at, word in enumerate(options) if word.endswith(".py")), len(options))]
    given = dict(itertools.pairwise(own))
    if given.get("--num-machines", "1") != "1":
        raise InputError("command: accelerate cannot start other machines here. Use torchrun --nnodes, or grid.nodes.")
    count = given.get("--num-processes")
    gpus = _count("--num_processes", count, "gpus") if count else None
    return Launch(words, (SPAWNS,) if count else (), gpus)
