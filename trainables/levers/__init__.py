"""The axes at work. A lever is a file with its axis's name, and any of these functions:

- `watch(run)`, called in every trial before the training starts;
- `apply(run, value)`, called then if the point gives a value and no placeholder carries it;
- `observe(run)`, called after the timed window. It returns the value in effect, or None where there is nothing for
  the axis to act on;
- `accepts(run)`, called if that is not the point's value. It returns whether the difference is harmless;
- `can_act(run)`, called after the timed window too. `tune` spends no trial on an axis for which it returns false;
- `paste(run, sites, value)`, called in a verifying trial. It returns the same change as edits in plain PyTorch;
- `suspect(run, figures)`, called when the lines are profiled. It returns whether the axis may be costing time. The
  context manager `relieved(run)` then lifts that cost for a few steps.

They are called in the order of the axes' declarations.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from scalesweep.trainables.job import Edit, Invalid, Unsupported
from scalesweep.vocabulary.axes import AXES, spell

if TYPE_CHECKING:
    from scalesweep.trainables.attach.run import Run
    from scalesweep.trainables.attach.sites import Sites


def _functions(name: str) -> Iterator[tuple[str, Any]]:
    for axis in (*AXES, "env"):
        module = f"{__name__}.{axis}"
        if importlib.util.find_spec(module) and (function := getattr(importlib.import_module(module), name, None)):
            yield axis, function


def apply(run: Run) -> None:
    for _, watch in _functions("watch"):
        watch(run)
    for axis, act in _functions("apply"):
        if (value := run.job.asked(axis)) is not None and axis not in run.job.passed:
            act(run, value)


def observe(run: Run) -> dict[str, Any]:
    """What is in effect, by axis. A row must never carry a setting that the training did not run with."""
    job, found, accepts = run.job, {}, dict(_functions("accepts"))
    for axis, look in _functions("observe"):
        actual, asked = look(run), job.asked(axis) if axis in AXES else None
        if actual is not None:
            found[axis] = actual
        if asked is None or asked == actual or not AXES[axis].matters({**job.settings, **found, axis: asked}):
            continue
        if axis in accepts and accepts[axis](run):
            continue
        if actual is None:
            run.flags.append(f"no_effect:{axis}")
        else:
            fix = "Check that the script honours its argument" if axis in job.passed else AXES[axis].remedy
            raise Unsupported(f"The point has {axis}={spell(asked)}, but the training ran with {spell(actual)}. {fix}.")
    return found


def inert(run: Run) -> list[str]:
    return [axis for axis, can_act in _functions("can_act") if not can_act(run)]


def paste(run: Run, sites: Sites) -> Iterator[tuple[str, Edit]]:
    """Precision comes last, since autocast goes around what is compiled or captured."""
    for axis, write in sorted(_functions("paste"), key=lambda pair: pair[0] == "precision"):
        if (value := run.job.asked(axis)) is not None and axis not in run.job.passed:
            yield from ((axis, edit) for edit in write(run, sites, value))


def suspects(run: Run, figures: dict[str, Any]) -> list[tuple[str, bool, Any]]:
    """Each axis that can be tried in a running training, whether it is worth it, and its `relieved`."""
    relieved = dict(_functions("relieved"))
    return [(axis, suspect(run, figures), relieved[axis]) for axis, suspect in _functions("suspect")]


def of_loader(run: Run, axis: str) -> Any:
    """The training loader's own setting."""
    if run.passes.current is None and axis in run.job.swept and axis not in run.job.passed:
        raise Invalid(f"grid.{axis} cannot reach a script that has no DataLoader. Pass {{{axis}}} in `command`.")
    return run.loaders.setting(axis)
