"""Whether a step's results are another's, up to rounding. No fixed tolerance suits all models, so each sets its own."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from scalesweep.trainables.training.tally import StepAside
from scalesweep.trainables.vocabulary.recipe import MOST_STEP_ERROR

Results = Mapping[str, torch.Tensor | None]  # by a name for the user, such as "the gradient of fc.weight"

_TIMES = 5  # the yardstick's error; bf16 autocast makes about twice it
_SLACK = 0.03  # of a tensor's norm, that is always tolerated
_CHAOTIC = 0.15  # where mere rounding moves a tensor by more, only its norm can be judged
_FEW = 32  # numbers, of which the yardstick's error is too much a matter of chance
_MANY, _RESIZED = 4096, 0.4  # in so many numbers, chaos does not change the norm by so much


class _Row(NamedTuple):
    name: str
    size: int
    norm: float  # the script's
    found_norm: float
    error: float
    usual_norm: float
    usual_error: float


def _rows(own: Results, found: Results, usual: Results) -> Iterator[_Row]:
    for name, tensor in own.items():
        other, yardstick = found.get(name), usual.get(name)
        if (tensor is None) != (other is None):
            raise StepAside(f"{name} was {'missing' if other is None else 'there, though the script has none'}")
        if tensor is None or other is None or not tensor.numel():
            continue
        if other.shape != tensor.shape:
            if yardstick is None or yardstick.shape == tensor.shape:
                raise StepAside(f"{name} had another shape")
            continue
        if yardstick is None or yardstick.shape != tensor.shape:  # its very shape is a matter of rounding
            continue
        kind = torch.complex128 if tensor.is_complex() else torch.float64  # squares of small gradients would vanish
        a, b, c = (each.detach().to_dense().to(kind) for each in (tensor, other, yardstick))
        is_finite = a.isfinite()  # an attention mask has infinities, and a gradient scaler probes for them
        parts = torch.stack([each.where(is_finite, 0).norm() for each in (a, b, b - a, c, c - a)])
        yield _Row(name, tensor.numel(), *parts.tolist())


def require_alike(own: Results, found: Results, usual: Results, norms: bool = True) -> float:
    """Returns the relative error of them all. `usual` are the script's own results under mere rounding.

    Raises:
        StepAside: one is further from the script's than rounding explains.
    """
    rows = [row for row in _rows(own, found, usual) if math.isfinite(row.usual_error)]
    whole = math.hypot(*(row.norm for row in rows))
    typical = whole / math.sqrt(sum(row.size for row in rows) or 1)  # of one number
    for row in rows:
        if not math.isfinite(row.error):
            raise StepAside(f"{row.name} overflowed")
        negligible = (0.1 if row.size < _FEW else 1e-4) * typical * math.sqrt(row.size)
        if row.usual_error < _CHAOTIC * row.norm:
            tolerated = min(MOST_STEP_ERROR * row.norm, _TIMES * row.usual_error + _SLACK * row.norm)
            if row.error > tolerated + negligible or not row.found_norm:
                raise StepAside(
                    f"{row.name} was off by {row.error / row.norm:.0%}, "
                    f"where rounding explains {row.usual_error / row.norm:.1%}"
                )
        elif norms and row.norm > 100 * negligible:
            usual_ratio, ratio = row.usual_norm / row.norm, row.found_norm / row.norm
            is_resized = row.size >= _MANY and abs(ratio - 1) > max(_RESIZED, 3 * abs(usual_ratio - 1))
            if is_resized or ratio < 0.1 * min(1, usual_ratio):
                raise StepAside(f"{row.name} was {ratio:.2f} times the script's in size")
    found_whole, usual_whole = (
        math.hypot(*each) for each in zip(*((r.found_norm, r.usual_norm) for r in rows), (0, 0), strict=True)
    )
    if norms and whole and abs(found_whole / whole - 1) > max(0.3, 3 * abs(usual_whole / whole - 1)):
        raise StepAside(f"{rows[0].name} and the rest were {found_whole / whole:.2f} times the script's in size")
    return math.hypot(*(row.error for row in rows)) / whole if whole else 0.0
