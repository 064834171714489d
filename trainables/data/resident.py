"""A dataset held as tensors, a shard on each rank."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from scalesweep.trainables.timing import limits
from scalesweep.trainables.training import batches
from scalesweep.trainables.training.loaders import Internal

_CHUNK, _CHUNK_BYTES, _CHUNKS = 32, 2**20, 64  # each chunk costs a millisecond, so small samples go in larger ones


class NotResidentError(ValueError):
    """The samples cannot be held as rows of tensors."""


def is_column(node: Any) -> bool:
    """A collated run of things that are not tensors, such as file names: one entry per sample."""
    return isinstance(node, list | tuple) and not batches.tensors(node) and len(batches.leaves(node)) == len(node)


def require_room(needed: int, device: torch.device, pinned: bool = False, share: float = 1) -> None:
    """`share` is how much of the free memory may be taken."""
    if device.type == "cuda":
        place, free = "the card", torch.cuda.mem_get_info(device)[0]
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        place, free = "the host", int(0.8 * limits.memory()[0] / limits.local_ranks())
        if pinned and torch.cuda.is_available():
            needed = 1 << (needed - 1).bit_length()  # the pinned allocator rounds up to a power of two
    if needed > (free := int(share * free)):
        raise MemoryError(
            f"This rank's shard needs {needed / 2**30:.1f} GiB on {place}, which has {free / 2**30:.1f} GiB for "
            "it. Use more GPUs, a smaller dtype, or a loader."
        )


class ResidentDataset:
    """Loads this rank's shard of a dataset once, then yields shuffled batches of it. Use it in place of a DataLoader.

    Rank r of n holds samples r, r + n, r + 2n and so on. Every rank yields the same number of whole batches in an
    epoch. Each sample is read once, so random augmentation in the dataset is frozen.

    Args:
        dataset: map-style, with samples of one shape.
        batch_size: per rank.
        device: where the shard lives. It is reshuffled there each epoch.
        pin_memory: keep the shard in pinned host memory instead. It is shuffled once, and each epoch visits its
            batches in a new order, since gathering rows would leave pinned memory.
        collate: turns a list of samples into a batch whose tensors have a row per sample.
        workers: processes that read the dataset while it loads.
        rank, world_size: by default those of the process group, if there is one.
        seed: of the shuffles.

    Raises:
        MemoryError: the shard will not fit. It is raised after the first few samples.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        device: torch.device | str = "cuda",
        *,
        pin_memory: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise NotResidentError("An iterable dataset cannot be held in memory. Use a map-style one, or a loader.")
        grouped = dist.is_available() and dist.is_initialized()
        rank = (dist.get_rank() if grouped else 0) if rank is None else rank
        world_size = (dist.get_world_size() if grouped else 1) if world_size is None else world_size
        if not 0 <= rank < world_size or not 0 < batch_size <= len(dataset) // world_size:
            raise ValueError(
                f"{len(dataset)} samples do not fill a batch of {batch_size} on rank {rank} of {world_size}."
            )
        self.batch_size, self._batches = batch_size, len(dataset) // world_size // batch_size
        self._device = torch.device("cpu" if pin_memory else device)
        self._in_place = pin_memory
        self._generator = torch.Generator(self._device).manual_seed(seed + rank)
        self._rows = len(range(rank, len(dataset), world_size))
        self._columns: list[Any] = []

        def chunks(rows: Any, size: int, workers: int) -> Iterator[Any]:
            indices = [rank + row * world_size for row in rows]
            collating = collate or batches.collate
            return iter(Internal(dataset, size, sampler=indices, collate_fn=collating, num_workers=workers))

        sample_bytes = sum(tensor.nbytes for tensor in batches.tensors(next(chunks([0], 1, 0))))
        require_room(self._rows * sample_bytes, self._device, pin_memory)
        size = max(_CHUNK, min(_CHUNK_BYTES // max(1, sample_bytes), self._rows // _CHUNKS))
        order = torch.randperm(self._rows, generator=self._generator).tolist() if pin_memory else range(self._rows)
        for number, chunk in enumerate(chunks(order, size, workers)):
            self._store(chunk, number * size, min(size, self._rows - number * size))

    def _store(self, chunk: Any, at: int, count: int) -> None:
        parts = batches.leaves(chunk, is_column)
        if not self._columns:
            self._template = batches.map_leaves(lambda _: None, chunk, is_column)
            self._columns = [self._allocate(part) for part in parts]
        for column, part in zip(self._columns, parts, strict=False):
            if isinstance(column, torch.Tensor):
                fits = isinstance(part, torch.Tensor) and part.shape == (count, *column.shape[1:])
            else:
                fits = part is None if column is None else is_column(part) and len(part) == count
            if not fits or len(parts) != len(self._columns):
                raise NotResidentError("Samples vary in shape or structure, so no tensor can hold them. Use a loader.")
            if column is not None:
                column[at : at + count] = part.detach() if isinstance(part, torch.Tensor) else part

    def _allocate(self, part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return None if part is None else [None] * self._rows
        pinned = self._in_place and torch.cuda.is_available()
        return torch.empty((self._rows, *part.shape[1:]), dtype=part.dtype, device=self._device, pin_memory=pinned)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        size = self.batch_size
        if self._in_place:
            for number in torch.randperm(self._rows // size, generator=self._generator)[: len(self)].tolist():
                rows = slice(number * size, (number + 1) * size)
                yield self._batch(rows, range(self._rows)[rows])
            return
        order = torch.randperm(self._rows, generator=self._generator, device=self._device)
        # Reading the order back waits for the card, so do it only if some column lives in a list.
        listed = order.tolist() if any(isinstance(column, list) for column in self._columns) else []
        for at in range(0, len(self) * size, size):
            yield self._batch(order[at : at + size], listed[at : at + size])

    def _batch(self, rows: Any, listed: Any) -> Any:
        def pick(column: Any) -> Any:
            if isinstance(column, list):
                return [column[row] for row in listed]
            return None if column is None else column[rows]

        columns = iter(self._columns)
        return batches.map_leaves(lambda _: pick(next(columns)), self._template)
