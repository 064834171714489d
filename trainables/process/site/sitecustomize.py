"""Python runs this at the start of every process of a watched script. Keep its syntax readable by an old Python."""

import importlib.machinery
import importlib.util
import sys
import types
from pathlib import Path

_HERE = Path(__file__).parent


def _attach() -> None:
    # The script's interpreter may lack scalesweep, or have another version, so load the one that this file is in.
    package = sys.modules["scalesweep"] = types.ModuleType("scalesweep")
    package.__path__ = [str(_HERE.parents[2])]
    importlib.import_module("scalesweep.trainables.process.boot").attach()


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    if sys.version_info >= (3, 10):  # noqa: UP036
        _attach()
    else:
        sys.stderr.write("scalesweep cannot watch a Python older than 3.10: " + sys.executable + "\n")
    _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")  # the one this file stands in front of
    if _hidden and _hidden.loader:
        _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
