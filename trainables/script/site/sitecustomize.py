"""Python runs this at the start of every process of a watched script. It starts the watcher once torch is imported."""

import importlib.machinery
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def _watch() -> None:
    # The script's interpreter may be another environment's, so load the package from where this file is.
    if "scalesweep.trainables" not in sys.modules:
        if importlib.util.find_spec("scalesweep") is None:
            sys.modules["scalesweep"] = types.ModuleType("scalesweep")
            sys.modules["scalesweep"].__path__ = []
        _load(importlib.util.spec_from_file_location("scalesweep.trainables", _HERE.parents[1] / "__init__.py"))
    importlib.import_module("scalesweep.trainables.script.watcher").install()


def _load(spec: Any) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_watch(module: types.ModuleType) -> None:
                execute(module)
                _watch()

            spec.loader.exec_module = execute_then_watch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):  # the one this file stands in front of
        _load(hidden)
