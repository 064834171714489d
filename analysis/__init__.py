"""Results as pandas frames. Imports neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalesweep.analysis.scale.fitting import fit_links, predict_steps
    from scalesweep.analysis.scale.prediction import predict
    from scalesweep.analysis.scale.series import scaling
    from scalesweep.analysis.stats.comparison import compare
    from scalesweep.analysis.stats.influence import effects
    from scalesweep.analysis.stats.summary import load

__all__ = ["compare", "effects", "fit_links", "load", "predict", "predict_steps", "scaling"]
_HOMES = {
    "compare": "stats.comparison",
    "effects": "stats.influence",
    "fit_links": "scale.fitting",
    "predict_steps": "scale.fitting",
    "load": "stats.summary",
    "predict": "scale.prediction",
    "scaling": "scale.series",
}


def __getattr__(name: str) -> Any:
    # Whoever needs one of these should not wait for what the others import.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
