"""Which levers `tune` should try next, given what the best point so far spends its step on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from scalesweep.analysis.diagnosis import lines, split
from scalesweep.analysis.record.schema import trials_table
from scalesweep.sweeps.planners.schedule import Row

_FEED, _HOST, _COMPUTE = 0.05, 0.1, 0.3  # the least shares of a step that are worth a trial
_BINDS = 0.2  # a wait of this share hides any gain in the work that comes after it
_FILL_SHARE = 0.03  # of the budget, that each trial may spend filling a cache
_SHORT_EPOCH_SECONDS = 60
_MOST_WORKERS, _BATCH_GROWTH = 32, 8
_BUCKETS = 6
_GRAPH_ROOM = 0.45  # of the card
_NO_ROOM = "A graph keeps its memory, so a batch of another shape, such as an epoch's last, might not fit beside it."
_UNKNOWN = {"input": 0.0, "transfer": 0.0, "host": 0.5, "compute": 0.5, "communication": 0.0}


@dataclass(frozen=True)
class Remedy:
    settings: dict[str, Any]  # the first is the lever; the others only go with it
    share: float  # of the step, that it acts on
    after: tuple[str, Any, str] | None = None  # it stands in for this setting, if that ended with this status
    refusal: str | None = None  # why it is not worth a trial


def remedies(row: Row, first: Row, budget_seconds: float) -> list[Remedy]:
    """`first` is the script as it is."""
    found = split.diagnose(trials_table([dict(row)]).to_pandas()).iloc[0]
    waiting, restarting = row["wait_ms"] / row["step_ms"], row["restart_ms"] / row["step_ms"]
    shares = _UNKNOWN | {"input": waiting} if math.isnan(found["compute"]) else found[list(_UNKNOWN)].fillna(0)
    feed = _feed(row, shares["input"], shares["transfer"], found, budget_seconds) if row["data"] == "loader" else ()
    held_up = waiting - restarting > _BINDS or lines.fills_the_cores(row)
    is_starved = row["device"] == "cuda" and row["workers"] and shares["input"] > _BINDS and held_up
    step = () if is_starved else _step(row, shares["host"], shares["compute"])
    # The card waits for the host, and the host for the loader, so large costs are taken in that order.
    ranked = sorted(
        [*_faults(row, first), *feed, *_exchange(row, shares["communication"]), *step],
        key=lambda each: -min(each.share, _BINDS),
    )
    inert = set((first.get("inert_axes") or "").split(","))
    return [
        each for each in (*ranked, *_altering(row, first, shares["communication"])) if inert.isdisjoint(each.settings)
    ]


def _faults(row: Row, first: Row) -> Iterator[Remedy]:
    """These hide what the rest of the step needs, so they go first."""
    if row["detect_anomaly"]:
        yield Remedy({"detect_anomaly": False}, 1)
    if row["threads"] > (cores := max(1, row["cores"] * row["nodes"] // row["gpus"])):
        yield Remedy({"threads": cores}, 1)
    if (first.get("collection_share") or 0) > _FEED:
        yield Remedy({"gc_freeze": True}, 1)
    if row["deterministic"] and row["device"] == "cuda":
        yield Remedy({"deterministic": False}, _HOST)


def _feed(row: Row, loading: float, moving: float, found: Any, budget_seconds: float) -> Iterator[Remedy]:
    cuda, cores = row["device"] == "cuda", max(1, row["cores"] * row["nodes"] // row["gpus"])
    if row["cache"] in ("host", "device"):
        return
    if loading + moving > _FEED:
        sample_s = (row["load_ms"] or 0) / 1000 * row["gpus"] / row["global_batch"]
        fill_s = sample_s * (row.get("dataset_samples") or 0) / cores  # each rank reads all of it
        minutes = math.ceil(fill_s / _FILL_SHARE / 60)
        slow = f"Reading the dataset would add about {fill_s:,.0f} s to each trial. --budget {minutes}m allows it."
        refusal = slow if fill_s > max(5, _FILL_SHARE * budget_seconds) else None
        yield Remedy({"cache": "device" if cuda else "host"}, loading + moving, refusal=refusal)
        if cuda:
            yield Remedy({"cache": "host"}, loading + moving, ("cache", "device", "failed"))
    if loading > _FEED:
        most = _MOST_WORKERS if found["input_cause"] == "storage" else min(_MOST_WORKERS, cores - (cores > 4))
        needed = found["workers_needed"] if math.isfinite(found["workers_needed"]) else 1
        count = min(most, max(4, 2 * row["workers"], 3 * int(needed)))
        short = (row["epoch_samples"] or math.inf) / row["samples_per_s"] < _SHORT_EPOCH_SECONDS
        if count != row["workers"]:
            extras = {name: True for name, helps in (("pin_memory", cuda), ("persistent_workers", short)) if helps}
            yield Remedy({"workers": count} | extras, loading)
        if row["batched_fetch"] is False:
            yield Remedy({"batched_fetch": True}, loading)
    if row["workers"] and row["restart_ms"] > _FEED * row["step_ms"]:
        yield Remedy({"persistent_workers": True}, row["restart_ms"] / row["step_ms"])
    if cuda and moving > _FEED:
        yield Remedy({"pin_memory": True}, moving)


def _exchange(row: Row, share: float) -> Iterator[Remedy]:
    searches = {"static_graph": True} if row.get("static_graph") is False else {}
    if row.get("no_sync") is False:
        yield Remedy({"no_sync": True} | searches, max(share, _BINDS))
    if searches:
        yield Remedy(searches, max(share, _HOST))
    if share > _HOST and row.get("bucket_mib"):
        yield Remedy({"bucket_views": True}, share / 2)
        # With few buckets, little is exchanged until the backward pass ends. With many, each pays the latency.
        buckets = row["gradient_mib"] / row["bucket_mib"]
        if row["gradient_mib"] > _BUCKETS and not _BUCKETS / 2 <= buckets <= 2 * _BUCKETS:
            yield Remedy({"bucket_mib": round(row["gradient_mib"] / _BUCKETS)}, share / 2)


def _step(row: Row, host: float, compute: float) -> Iterator[Remedy]:
    cuda = row["device"] == "cuda"
    if cuda and host > _HOST:
        is_full = (row["peak_memory_gib"] or 0) > _GRAPH_ROOM * (row.get("card_memory_gib") or math.inf)
        yield Remedy({"cuda_graphs": True}, host, refusal=_NO_ROOM if is_full else None)
        yield Remedy({"fused_optimizer": True}, host)
    if compute > _COMPUTE:
        if row["precision"] not in ("bf16", "fp16"):
            yield Remedy({"precision": "bf16"}, compute)
            if cuda:
                yield Remedy({"precision": "fp16"}, compute, ("precision", "bf16", "skipped"))
        yield Remedy({"channels_last": True}, compute)
        if cuda and row["precision"] in ("default", "fp32"):
            yield Remedy({"precision": "tf32"}, compute)
        if cuda:
            yield Remedy({"cudnn_benchmark": True}, compute / 2)
        yield Remedy({"fused_optimizer": True}, compute / 4)
        if not cuda:
            yield Remedy({"threads": 1 if row["threads"] > 1 else max(1, row["cores"] // row["gpus"])}, compute / 4)
    if compute + (0 if row["cuda_graphs"] else host) > _COMPUTE:
        yield Remedy({"compile": True}, 0)  # its trial is the longest


def _altering(row: Row, first: Row, exchanging: float) -> Iterator[Remedy]:
    if exchanging > _HOST and row.get("bucket_mib"):
        yield Remedy({"compress_gradients": True}, 0)
    if row["data"] == "loader" and row["tokens_per_s"]:
        yield Remedy({"group_by_length": True}, 0)
    if row["batch_per_gpu"] < _BATCH_GROWTH * first["batch_per_gpu"]:
        yield Remedy({"batch_per_gpu": 2 * row["batch_per_gpu"]}, 0)
