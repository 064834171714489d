"""How much of a batch of sequences is padding, and which line adds it."""

import inspect
import re
from typing import Any

import torch

from scalesweep.trainables.training import batches
from scalesweep.trainables.training.origins import Site, owner

_PADS = re.compile(
    r"^[^#]*(\bpad(_sequence)?\(|\bpadding\s*=|\[\w*pad\w*\]\s*\*|\[0\]\s*\*|\b(zeros|full)\(.*max)", re.I
)


def share(args: Any, kwargs: Any) -> float | None:
    """Of a model's input. Padding is the run of one value that most rows end with."""
    if isinstance(mask := kwargs.get("attention_mask"), torch.Tensor) and mask.dim() == 2:
        return float((mask == 0).float().mean())
    given = next((each for each in batches.tensors((args, kwargs)) if each.dim() and not each.is_nested), None)
    if given is None or given.layout is not torch.strided or given.dim() != (3 if given.is_floating_point() else 2):
        return None
    filler = (given == 0).all(2) if given.is_floating_point() else given == given[:, -1].cpu().mode().values.item()
    runs = filler.flip(1).int().cumprod(1).sum(1)
    return float(runs[runs > 1].sum() / filler.numel())


def site(loader: Any) -> Site | None:
    """The first line that pads, in the user's collate function or dataset."""
    dataset = getattr(loader, "dataset", None)
    collate = getattr(loader, "collate_fn", None)
    for code in (getattr(collate, "func", collate), type(collate), type(getattr(dataset, "dataset", dataset))):
        methods = vars(code).values() if isinstance(code, type) else [code]
        for function in filter(inspect.isfunction, methods):
            if owner(file := function.__code__.co_filename) is None:
                lines, first = inspect.getsourcelines(function)
                if found := [first + at for at, text in enumerate(lines) if _PADS.search(text)]:
                    return Site(file, found[0])
    return None
