"""`fused=True` for each optimizer that has such a form."""

from typing import Any

from scalesweep.trainables.attach.run import Run
from scalesweep.trainables.attach.scaler import prime
from scalesweep.trainables.attach.sites import Sites
from scalesweep.trainables.job import Edit


def apply(run: Run, on: bool) -> None:
    def convert() -> None:
        """By now the weights are on their device, and any saved state has been loaded."""
        for optimizer in run.steps.optimizers:
            if "fused" in optimizer.defaults and _is_fused(optimizer) != on:
                _save_as_it_was(optimizer)
                _switch(optimizer, on)

    run.steps.on_first_backward.append(convert)


def _save_as_it_was(optimizer: Any) -> None:
    """A checkpoint's options replace those of the optimizer that loads it."""
    own = {name: optimizer.defaults.get(name) for name in ("fused", "foreach")}

    def restore(_: Any, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:
            group.update(own)
        for number, state in saved["state"].items():
            if hasattr(state.get("step"), "cpu") and not own["fused"]:
                saved["state"][number] = state | {"step": state["step"].cpu()}

    optimizer.register_state_dict_post_hook(restore)


def _switch(optimizer: Any, on: bool) -> None:
    optimizer._step_supports_amp_scaling = on
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=on or None, foreach=None)  # fused=False would turn the default foreach off too
    for weight, state in optimizer.state.items():
        if hasattr(state.get("step"), "to"):
            state["step"] = state["step"].to(weight.device if on else "cpu")
    prime(optimizer)


def _is_fused(optimizer: Any) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def _able(run: Run) -> list[Any]:
    return [each for each in run.steps.stepped or run.steps.optimizers if "fused" in each.defaults]


def can_act(run: Run) -> bool:
    return bool(_able(run))


def observe(run: Run) -> bool:
    able = _able(run)
    return bool(able) and all(map(_is_fused, able))


def paste(run: Run, sites: Sites, on: bool) -> list[Edit]:
    able = [each for each in run.steps.optimizers if "fused" in each.defaults]
    return [edit for each in able for edit in sites.in_optimizer(each, f"fused={on or None}")]
