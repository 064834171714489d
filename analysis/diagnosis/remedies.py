"""The one table from cause to remedy. A finding's fix, the answer's next step and `tune`'s tries all come from it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from scalesweep.analysis.diagnosis import flags, lines, split
from scalesweep.analysis.record.schema import trials_table

_FEED, _HOST, _COMPUTE = 0.05, 0.1, 0.3  # the least shares of a step that are worth a trial
_BINDS = 0.2  # a wait of this share hides any gain in the work that comes after it
_FILL_SHARE = 0.08  # of the budget, that filling a cache may take; a tuning does it three to five times
_SHORT_EPOCH_SECONDS = 60  # in longer epochs, starting the workers again costs next to nothing
_MOST_WORKERS, _BATCH_GROWTH = 32, 8
_BUCKETS, _PIXEL_LEVELS = 6, 4
_GRAPH_ROOM = 0.45  # of the card
_NO_ROOM = "A graph keeps its memory, so a batch of another shape, such as an epoch's last, might not fit beside it."
_RENEWED = "The script changes its dataset in each epoch, so it would have to be read anew each time."
_UNKNOWN = {"input": 0.0, "transfer": 0.0, "host": 0.5, "compute": 0.5, "communication": 0.0}
_ALTERS = -1  # in place of a share: it changes what is learned, and so comes last


@dataclass(frozen=True)
class Step:
    """A measured point."""

    row: Mapping[str, Any]
    shares: Mapping[str, float]  # by part
    input_cause: str | None
    workers_needed: float | None
    first: Mapping[str, Any]  # the row of the script as it is
    budget_s: float = math.inf

    @classmethod
    def of(cls, row: Mapping[str, Any], first: Mapping[str, Any], budget_s: float) -> "Step":
        found = split.diagnose(trials_table([dict(row)]).to_pandas()).iloc[0]
        unknown = _UNKNOWN | {"input": row["wait_ms"] / row["step_ms"]}
        shares = unknown if math.isnan(found["compute"]) else found[list(_UNKNOWN)].fillna(0).to_dict()
        needed = found["workers_needed"] if math.isfinite(found["workers_needed"]) else None
        return cls(row, shares, found["input_cause"], needed, first, budget_s)

    @property
    def cuda(self) -> bool:
        return bool(self.row["device"] == "cuda")

    @property
    def cores(self) -> int:
        """Of each rank."""
        return int(max(1, self.row["cores"] * self.row["nodes"] // self.row["gpus"]))

    @property
    def inert(self) -> set[str]:
        return set((self.first.get("inert_axes") or "").split(","))

    @property
    def has_loader(self) -> bool:
        return self.row["data"] == "loader" and self.row["cache"] not in ("host", "device")

    @property
    def shapes_vary(self) -> bool:
        return self.cuda and (self.first.get("input_shapes") or 0) > 1

    @property
    def lengths_vary(self) -> bool:
        return self.shapes_vary and bool(self.first["tokens_per_s"])

    @property
    def is_starved(self) -> bool:
        """The loader's workers hold the card up, so nothing that is done to the card's work would show."""
        row = self.row
        held_up = (row["wait_ms"] - row["restart_ms"]) / row["step_ms"] > _BINDS or lines.fills_the_cores(row)
        return bool(self.cuda and row["workers"] and self.shares["input"] > _BINDS and held_up)


@dataclass(frozen=True)
class Change:
    settings: dict[str, Any]  # the first is the lever; the others only go with it
    share: float  # of the step, that it acts on
    after: tuple[str, Any, str] | None = None  # it stands in for this setting, if that ended with this status
    refusal: str | None = None  # why it is not worth a trial


def _anomaly(step: Step) -> Iterator[Change]:
    if step.row["detect_anomaly"]:
        yield Change({"detect_anomaly": False}, 1)


def _threads(step: Step) -> Iterator[Change]:
    if step.row["threads"] > step.cores:
        yield Change({"threads": step.cores}, 1)


def _collection(step: Step) -> Iterator[Change]:
    if (step.first.get("collection_share") or 0) > _FEED:
        yield Change({"gc_freeze": True}, 1)


def _deterministic(step: Step) -> Iterator[Change]:
    if step.row["deterministic"] and step.cuda:
        yield Change({"deterministic": False}, _HOST)


def _slow_to_fill(step: Step) -> str | None:
    row = step.row
    sample_s = (row["load_ms"] or 0) / 1000 * row["gpus"] / row["global_batch"]
    fill_s = sample_s * (row.get("dataset_samples") or 0) / step.cores  # each rank reads all of it
    minutes = math.ceil(fill_s / _FILL_SHARE / 60)
    slow = f"Reading the dataset would add about {fill_s:,.0f} s to each start. --budget {minutes}m allows it."
    return slow if fill_s > max(5, _FILL_SHARE * step.budget_s) else None


def _cache(step: Step) -> Iterator[Change]:
    if not step.has_loader or (share := step.shares["input"] + step.shares["transfer"]) <= _FEED:
        return
    refusal = _RENEWED if flags.has(step.first, "dataset_changes") else _slow_to_fill(step)
    yield Change({"cache": "device" if step.cuda else "host"}, share, refusal=refusal)
    if step.cuda:
        yield Change({"cache": "host"}, share, ("cache", "device", "failed"))


def _input(step: Step) -> Iterator[Change]:
    row, share = step.row, step.shares["input"]
    if step.input_cause == "restarts":
        yield from _restarts(step)
    yield from _cache(step)
    if not step.has_loader or share <= _FEED:
        return
    most = step.cores - (step.cores > 4)
    if step.input_cause == "storage":  # a worker that waits needs no core
        most = int(min(_MOST_WORKERS, step.cores * row["load_ms"] / (row["load_cpu_ms"] or 1e-9)))
    count = min(_MOST_WORKERS, most, max(4, 2 * row["workers"], 3 * int(step.workers_needed or 1)))
    is_short = (row["epoch_samples"] or math.inf) / row["samples_per_s"] < _SHORT_EPOCH_SECONDS
    if count != row["workers"]:
        helps = {"pin_memory": step.cuda, "persistent_workers": is_short and "persistent_workers" not in step.inert}
        extras = {name: True for name in helps if helps[name]}
        yield Change({"workers": count} | extras, share)
    if step.cuda and row["workers"]:
        on_card = {"gpu_images": True, "pin_memory": True}  # the thread that pins is the one that works ahead
        yield Change(on_card, share)
        yield Change({"pixel_levels": _PIXEL_LEVELS} | on_card, _ALTERS, ("gpu_images", True, "skipped"))
    yield Change({"cache_images": True}, share, refusal=_slow_to_fill(step))


def _checkpoint(step: Step) -> Iterator[Change]:
    if (step.first.get("checkpoint_ms") or 0) > _FEED * step.row["step_ms"] and step.row["gpus"] == 1:
        yield Change({"background_saves": True}, 0)  # each later trial has to time an epoch's end


def _rows(step: Step) -> Iterator[Change]:
    if step.has_loader and step.shares["input"] > _FEED and step.row["batched_fetch"] is False:
        yield Change({"batched_fetch": True}, step.shares["input"])


def _restarts(step: Step) -> Iterator[Change]:
    if step.has_loader and step.row["workers"] and (share := step.row["restart_ms"] / step.row["step_ms"]) > _FEED:
        yield Change({"persistent_workers": True}, share)


def _transfer(step: Step) -> Iterator[Change]:
    yield from _cache(step)
    if step.has_loader and step.cuda and step.shares["transfer"] > _FEED:
        yield Change({"pin_memory": True}, step.shares["transfer"])


def _searches(step: Step) -> dict[str, bool]:
    return {"static_graph": True} if step.row.get("static_graph") is False else {}


def _nosync(step: Step) -> Iterator[Change]:
    if step.row.get("no_sync") is False:
        yield Change({"no_sync": True} | _searches(step), max(step.shares["communication"], _BINDS))


def _unused(step: Step) -> Iterator[Change]:
    if _searches(step):
        yield Change(_searches(step), max(step.shares["communication"], _HOST))


def _communication(step: Step) -> Iterator[Change]:
    row, share = step.row, step.shares["communication"]
    if share <= _HOST:
        return
    if row["strategy"] != "ddp":
        yield Change({"strategy": "ddp"}, share)
    if row["sync_batchnorm"]:
        yield Change({"sync_batchnorm": False}, _ALTERS)
    if row.get("bucket_mib"):
        yield Change({"bucket_views": True}, share / 2)
        # With few buckets, little is exchanged until the backward pass ends. With many, each pays the latency.
        buckets = row["gradient_mib"] / row["bucket_mib"]
        if row["gradient_mib"] > _BUCKETS and not _BUCKETS / 2 <= buckets <= 2 * _BUCKETS:
            yield Change({"bucket_mib": round(row["gradient_mib"] / _BUCKETS)}, share / 2)
        yield Change({"compress_gradients": True}, _ALTERS)
    yield from _larger_batch(step)
    if row["accumulate"] == 1:
        yield Change({"accumulate": 4}, _ALTERS)


def _host(step: Step) -> Iterator[Change]:
    row, share = step.row, step.shares["host"]
    if row["read_loss"]:
        yield Change({"read_loss": False}, share)
    if row["strategy"] == "dp":
        yield Change({"strategy": "ddp"}, share)
    if step.cuda and share > _HOST and not step.is_starved:
        if step.lengths_vary and row["precision"] in ("bf16", "fp16"):
            yield Change({"cudnn_attention": False}, share)
        is_full = (row["peak_memory_gib"] or 0) > _GRAPH_ROOM * (row.get("card_memory_gib") or math.inf)
        pads = step.shapes_vary and "pad_lengths" not in step.inert and not (is_full or row["cuda_graphs"])
        if pads:
            yield Change({"pad_lengths": True, "cuda_graphs": True}, share)
        after = ("pad_lengths", True, "skipped") if pads else None
        yield Change({"cuda_graphs": True}, share, after, _NO_ROOM if is_full else None)
        if step.first.get("length_source") == "the Trainer":
            yield Change({"run_ahead": True}, share)
        yield Change({"fused_optimizer": True}, share)
    elif not step.cuda and share > _HOST:  # many small operators, which further threads only slow
        yield Change({"fused_optimizer": True}, share / 4)
        if row["threads"] > 1:
            yield Change({"threads": 1}, share / 4)
    yield from _compile(step)
    yield from _larger_batch(step)


def _compute(step: Step) -> Iterator[Change]:
    row, share = step.row, step.shares["compute"]
    if share > _COMPUTE and not step.is_starved:
        if row["precision"] not in ("bf16", "fp16"):
            attention = {"cudnn_attention": False} if step.lengths_vary else {}
            yield Change({"precision": "bf16"} | attention, share)
            if step.cuda:
                yield Change({"precision": "fp16"} | attention, share, ("precision", "bf16", "skipped"))
        yield Change({"channels_last": True}, share)
        if step.cuda and row["precision"] in ("default", "fp32"):
            yield Change({"precision": "tf32"}, share)
        if step.cuda:
            yield Change({"cudnn_benchmark": True}, share / 2)
        yield Change({"fused_optimizer": True}, share / 4)
        if not step.cuda:
            yield Change({"threads": 1 if row["threads"] > 1 else step.cores}, share / 4)
    yield from _compile(step)


def _compile(step: Step) -> Iterator[Change]:
    share = step.shares["compute"] + (0 if step.row["cuda_graphs"] else step.shares["host"])
    if share > _COMPUTE and not step.is_starved:
        yield Change({"compile": True}, 0)  # its trial is the longest


def _padding(step: Step) -> Iterator[Change]:
    if step.row["data"] == "loader" and step.row["tokens_per_s"]:
        yield Change({"group_by_length": True}, _ALTERS)


def _larger_batch(step: Step) -> Iterator[Change]:
    row = step.row
    fits = 2 * (row["peak_memory_gib"] or 0) <= (row.get("card_memory_gib") or math.inf)
    if fits and row["batch_per_gpu"] < _BATCH_GROWTH * step.first["batch_per_gpu"]:
        yield Change({"batch_per_gpu": 2 * row["batch_per_gpu"]}, _ALTERS)


@dataclass(frozen=True)
class Remedy:
    fix: str  # what to do to the script
    changes: Callable[[Step], Iterator[Change]] = lambda step: iter(())  # the settings that may do it from outside


# By kind of finding, or part of the step. Of changes that promise alike, the earlier is tried first: faults hide what
# the rest of the step needs, the card waits for the host, and the host for the loader.
REMEDIES = {
    "anomaly": Remedy("Turn anomaly detection off.", _anomaly),
    "threads": Remedy("Use as many threads as each process has cores.", _threads),
    "collection": Remedy(
        "Call gc.freeze() before the loop, collect rarely, and keep long-lived data in arrays, not lists.", _collection
    ),
    "deterministic": Remedy(
        "Turn deterministic algorithms off, unless you need the same bits in each run.", _deterministic
    ),
    "input": Remedy("Decode or resize the data ahead of time, read it from a faster disk, or get more cores.", _input),
    "loading": Remedy("Do this work once, ahead of the training, or add loader workers."),
    "rows": Remedy(
        "Index the tensors with a whole batch of indices: batch_size=None, with a BatchSampler as the sampler. "
        "For PyG's graphs, join each attribute with one call.",
        _rows,
    ),
    "restarts": Remedy(
        "Pass persistent_workers=True, so that the workers do not start again in each epoch.", _restarts
    ),
    "iterator": Remedy("Make one iterator before the loop and keep it. Make the next only when it runs out."),
    "transfer": Remedy(
        "Pin the batches and pass non_blocking=True, send fewer bytes, or keep the data on the card.", _transfer
    ),
    "nosync": Remedy("Run all but a step's last pass inside `with model.no_sync():`.", _nosync),
    "unused": Remedy(
        "Leave find_unused_parameters out. If some parameters are never used, freeze or remove them first.", _unused
    ),
    "communication": Remedy(
        "Accumulate several batches for each exchange, or use fewer GPUs or a faster link.", _communication
    ),
    "host": Remedy("Give each operation more work: fewer, larger layers and calls.", _host),
    "compute": Remedy("The device is the limit: add GPUs, use faster ones, or shrink the model.", _compute),
    "padding": Remedy("Pad each batch only to its longest sequence, and batch sequences of like length.", _padding),
    "line": Remedy("Do this less often, do it once before the loop, or write it as a few tensor operations."),
    "framework": Remedy(
        "This is the framework's own work in each step. Log less often, drop the callbacks that you can, or give a "
        "step more samples."
    ),
    "reads": Remedy("Keep the values in a tensor on the device, and read them once in many steps."),
    "loop": Remedy("Replace the Python loop with one operation on the whole batch."),
    "backward": Remedy(
        "Each slice or index of a tensor gets a gradient as large as the whole. Split it once, with unbind or split. "
        "For another operation, look for an equivalent one."
    ),
    "dense": Remedy(
        "Look the rows up with sparse=True. Update them with SGD without momentum or weight decay, Adagrad or "
        "SparseAdam."
    ),
    "unfrozen": Remedy("Call requires_grad_(False) on it, or give it to the optimizer if it is meant to learn."),
    "recompile": Remedy(
        "Give the compiled code the same Python values and shapes at each step. TORCH_LOGS=recompiles names what "
        "changes."
    ),
    "compiled": Remedy("Leave torch.compile out: this runs faster without it here."),
    "autocast": Remedy("Leave autocast out: this runs faster in float32 here."),
    "backend": Remedy("Leave the library switched on."),
    "shapes": Remedy("Turn cudnn.benchmark off, or give the model inputs of only a few shapes."),
    "checkpoint": Remedy("Save less often.", _checkpoint),
    "validation": Remedy("Validate less often, or on fewer samples."),
    "metric": Remedy("Rewrite this metric, or work it out less often. The model is not the cost."),
    "cycle": Remedy("Start the loader again when it ends: `while True: yield from loader`."),
    "leak": Remedy("Keep numbers and not tensors: call .item() or .detach(), and drop what is no longer needed."),
    "pauses": Remedy("Look for what the script does only now and then. steps.parquet shows in which steps."),
    "slowing": Remedy("Look for a list, a graph or a file that grows with each step."),
    "exchange": Remedy("Exchange less often, or join the tensors and exchange them in one call."),
    "straggler": Remedy("Check this rank's card, cores and share of the data."),
    "unsharded": Remedy(
        "Give the loader a DistributedSampler, and call its set_epoch. Without one, seed each rank apart."
    ),
    "uneven": Remedy(
        "Give all ranks like amounts of work: sort each step's samples by size, and deal them out in turn."
    ),
    "turns": Remedy("Look for what stalls each rank now and then: a slow sample, the disk, or too few cores."),
    "data_parallel": Remedy("Use DistributedDataParallel, with a process for each GPU."),
}


def changes(step: Step, cause: str | None = None) -> list[Change]:
    """For one cause or for all, the most promising first."""
    remedies = [REMEDIES[cause]] if cause else REMEDIES.values()
    found = [each for remedy in remedies for each in remedy.changes(step) if step.inert.isdisjoint(each.settings)]
    found.sort(key=lambda each: -min(each.share, _BINDS))
    return [each for at, each in enumerate(found) if all(each.settings != earlier.settings for earlier in found[:at])]
