"""The samples in a batch that has no indices of its own."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from scalesweep.trainables.training import batches

UNKNOWN = 0
_MOST_COLUMNS = 4  # that look alike, as token ids, their mask, their types and their labels do


def of_batch(batch: Any, asked: int | None) -> int:
    """`asked` is the loader's batch size, if it does the batching. A stream's last batch may be smaller."""
    if (listed := _listed(batch, asked)) is not None:
        return listed
    shapes = [tensor.shape for tensor in batches.tensors(batch) if tensor.dim()]
    if not shapes:
        return asked or getattr(batch, "num_graphs", 1)
    count, votes = Counter(shape[0] for shape in shapes).most_common(1)[0]
    if asked:
        is_full = count > asked or any(asked in shape[:2] for shape in shapes)
        return asked if is_full else count if 2 * votes > len(shapes) else UNKNOWN
    return count if 2 * votes > len(shapes) else UNKNOWN


def of_item(batch: Any) -> int:
    """Of one that may be a batch itself. Its collate function may have wrapped it in a batch of one."""
    shape = next((tensor.shape for tensor in batches.tensors(batch) if tensor.dim()), [1])
    return int(shape[1] if shape[0] == 1 and len(shape) > 1 else shape[0])


def _listed(batch: Any, asked: int | None) -> int | None:
    """The length of its list of samples, such as sequences that were not padded. None if it has none."""
    if isinstance(batch, list | tuple) and len({_kind(each) for each in batch}) == 1:
        lengths = {len(each) for each in batch if isinstance(each, torch.Tensor) and each.dim()}
        is_ragged = len(lengths) > 1 and len(batch) > (2 if asked else _MOST_COLUMNS)
        if len(batch) == asked or isinstance(batch[0], str) or is_ragged:
            return min(len(batch), asked or len(batch))
        if len(batch) > _MOST_COLUMNS and lengths != {asked}:
            return len(batch) if not lengths or len(batch) < (asked or 0) < max(lengths) else UNKNOWN
    inside = (_listed(each, asked) for each in (batches.members(batch) or {}).values())
    return next((each for each in inside if each is not None), None)


def _kind(member: Any) -> Any:
    if isinstance(member, torch.Tensor):
        return member.dtype, member.dim()
    return tuple(member) if isinstance(member, Mapping) else type(member)
