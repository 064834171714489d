"""Results as pandas frames. Imports neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalesweep.analysis.comparison import compare
    from scalesweep.analysis.influence import effects
    from scalesweep.analysis.prediction import predict
    from scalesweep.analysis.series import scaling
    from scalesweep.analysis.summary import load

__all__ = ["compare", "effects", "load", "predict", "scaling"]
_HOMES = dict(zip(__all__, ["comparison", "influence", "summary", "prediction", "series"], strict=True))


def __getattr__(name: str) -> Any:
    # `scalesweep plan` needs the axes alone, and should not wait for pandas.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
