"""Many container images hold no bytecode, so each start compiles torch's source. A sweep keeps its own in a cache."""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from scalesweep.trainables.training.origins import OURS, owner

_SAMPLE = 40  # files


def _is_lacking() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and not Path(importlib.util.cache_from_source(spec.origin)).exists())


def cache(variables: Mapping[str, str]) -> str:
    return str(Path(variables.get("XDG_CACHE_HOME") or Path.home() / ".cache", "scalesweep", "bytecode"))


def keep(variables: MutableMapping[str, str]) -> None:
    """For the processes that will have these variables, and for this one if they are its own."""
    if _is_lacking():
        prefix = variables.setdefault("PYTHONPYCACHEPREFIX", cache(variables))
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        if variables is os.environ:
            sys.pycache_prefix, sys.dont_write_bytecode = prefix, False


def saved_s(began: float) -> float:
    """What the cache has saved this process, which began at that monotonic time. The real training will spend it."""
    if sys.pycache_prefix != cache(os.environ):
        return 0
    sizes, born = {}, time.time() - (time.monotonic() - began)
    for module in list(sys.modules.values()):
        with contextlib.suppress(KeyError, TypeError, OSError):  # it has no source
            source, cached = (Path(vars(module)[name]) for name in ("__file__", "__cached__"))
            has_own = source.suffix != ".py" or (source.parent / "__pycache__" / cached.name).exists()
            if not has_own and cached.stat().st_mtime < born and owner(str(source)) != OURS:
                sizes[source] = source.stat().st_size
    sample, before = list(sizes)[:: 1 + len(sizes) // _SAMPLE], time.thread_time()
    for source in sample:
        compile(source.read_bytes(), source, "exec", dont_inherit=True)
    return (time.thread_time() - before) * sum(sizes.values()) / (sum(map(sizes.__getitem__, sample)) or 1)
