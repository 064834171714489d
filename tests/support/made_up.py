"""Trials with chosen rates, for the analysis to be checked against."""

import itertools

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.store import Manifest, Store
from scalesweep.analysis.stats.summary import summarize
from scalesweep.trainables.vocabulary.axes import AXES


def trials(rates, scaling="weak", **values):
    """A point's repeats. `values` are settings, or any other column."""
    row = {name: axis.default for name, axis in AXES.items()} | {"batch_per_gpu": 32, "nodes": 1} | values
    row["threads"] = row["threads"] or 1
    if row["global_batch"]:
        row["batch_per_gpu"] = row["global_batch"] // row["gpus"]
    row["global_batch"] = row["batch_per_gpu"] * row["gpus"]
    point = repr([(name, value) for name, value in row.items() if name in AXES or name.startswith("param_")])
    usual = {"sweep": "made-up", "point": point, "scaling": scaling, "status": "ok", "device": "cuda", "flags": ""}
    usual |= {"card": "Card", "cores": 16, "wait_ms": 0.0, "restart_ms": 0.0, "epoch_samples": 1e6, "started_at_s": 0.0}
    usual |= {"load_ms": None, "tokens_per_s": None}
    rows = []
    for repeat, rate in enumerate(rates):
        figures = {"trial": f"{point}-{values.get('card')}-{repeat}", "repeat": repeat, "samples_per_s": rate}
        if rate:
            step_ms = 1000 * row["global_batch"] / rate
            figures |= {"step_ms": step_ms, "steps_per_s": 1000 / step_ms, "peak_memory_gib": row["batch_per_gpu"] / 8}
            figures |= dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms", "kernel_ms"], step_ms)
        rows.append(usual | figures | row)
    return rows


def around(rate):
    return [0.995 * rate, rate, 1.005 * rate]


def store(*points, folder="unwritten", **manifest):
    rows = list(itertools.chain(*points))
    described = Manifest(**{"name": "made-up", "sweep_id": "0" * 32, "first_point": rows[0]["point"]} | manifest)
    return Store(Folder(folder), described, {row["trial"]: row for row in rows})


def summary(*points, price=None):
    return summarize(store(*points).trials(), price)


def large_grid(points, repeats, random):
    """Every chart has something to show: scaling, an out-of-memory edge, and a loader that limits some points."""
    grid = itertools.product(range(points), [1, 2, 4, 8], [16, 32, 64, 128, 256], [0, 8])
    for variant, gpus, batch, workers in itertools.islice(grid, points):
        settings = {"gpus": gpus, "batch_per_gpu": batch, "workers": workers, "param_variant": variant}
        if batch == 256:
            yield trials([None] * repeats, **settings, status="oom", error=f"CUDA out of memory: {variant} GiB")
            continue
        card = gpus**0.9 * batch / (batch + 30) * (1000 + variant)
        rate, fed = card if workers else card / 3, 1000 * gpus * batch / card
        probes = {"replay_host_ms": fed, "replay_device_ms": 0.9 * fed, "replay_alone_ms": 0.9 * fed * gpus**-0.1}
        probes |= {"kernel_ms": 0.6 * fed, "wait_ms": 0.0 if workers else 2 * fed, "card_memory_gib": 24.0}
        yield trials([rate * random.lognormvariate(0, 0.01) for _ in range(repeats)], **settings, **probes)
