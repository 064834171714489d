"""Splits a step into its costs, from the probes' timings."""

import numpy as np
import pandas as pd

from scalesweep.analysis.diagnosis.flags import DISTURBED

PARTS = ("input", "transfer", "host", "compute", "communication")


def diagnose(trials: pd.DataFrame) -> pd.DataFrame:
    """For each trial: the share of the step in each part, and what follows from that. NaN where unmeasured."""
    step, parts = trials["step_ms"], _parts(trials)
    largest = parts.max(axis=1)
    known = (largest > 0) & (largest >= step - parts.sum(axis=1))  # or the largest may be among the unmeasured
    parts = parts.where(known)
    bottleneck = parts.fillna(0).idxmax(axis=1).where(known)
    by_input = bottleneck == "input"

    # With workers, loading hides behind the other costs, and sets the pace once they are gone.
    workers = trials["workers"].astype(float).where(lambda count: count > 0)
    ranks = (trials["gpus"] / trials["nodes"]).astype(float).mask(trials["strategy"] == "dp", 1)
    loading = np.maximum(trials["load_ms"] / workers, trials["load_cpu_ms"] * ranks / trials["cores"].astype(float))
    is_spared = trials["gpu_images"].isin([True])  # loading was timed with the decoding that workers no longer do
    loading, needed = loading.mask(is_spared), np.ceil(trials["load_ms"] / (step - parts["input"])).mask(is_spared)
    cured = np.fmax(step - parts.max(axis=1), (loading + trials["restart_ms"]).mask(by_input)).clip(upper=step)

    cause = pd.Series(np.where(trials["load_cpu_ms"] < 0.5 * trials["load_ms"], "storage", "decoding"), trials.index)
    is_doubtful = (cause == "storage") & trials["flags"].fillna("").str.contains(DISTURBED)
    cause = cause.where(trials["load_ms"].notna() & ~is_doubtful).mask(
        trials["restart_ms"] > 0.5 * parts["input"], "restarts"
    )
    return parts.div(step, axis=0).assign(
        bottleneck=bottleneck,
        headroom=(step / cured).where(known & (cured > 0.01 * step)),
        input_cause=cause.where(parts["input"] > 0.1 * step),
        workers_needed=needed.where(trials["data"] == "loader"),
    )


def _parts(trials: pd.DataFrame) -> pd.DataFrame:
    step, kernels, replayed = trials["step_ms"], trials["kernel_ms"], trials["replay_host_ms"]
    on_cpu, lone = trials["device"] == "cpu", (trials["gpus"] == 1).astype(bool)
    # Each probe removes a cost, so none can truly be slower than the one before; noise may say otherwise.
    # And without workers to compete for the cores, input costs no more than the wait: the rest is the host's drift.
    unaided = (trials["workers"].fillna(0) == 0).astype(bool)
    least = (step - trials["wait_ms"] - trials["restart_ms"]).where(unaided, 0)
    # On a CPU no queued kernel can hide the wait, so input costs no less than that either.
    fed = np.minimum(np.maximum(replayed, least), step - trials["wait_ms"].where(on_cpu, 0))
    # The replay met none of the rare long steps, which are the script's own work.
    rare = np.minimum(trials["rare_ms"].fillna(0), step - trials["wait_ms"] - trials["restart_ms"] - fed).clip(lower=0)
    fed, placed = fed + rare, fed * np.minimum(trials["replay_device_ms"] / replayed, 1) + rare

    # Batches that come from no DataLoader cannot be replayed, so making and moving them is part of the host's time.
    own_batches = replayed.isna() & kernels.notna()
    # Nor were those of rows flagged `watched`. Their wait costs as much as the card did not spend on queued kernels.
    watched = trials["flags"].fillna("").str.contains("watched")
    working = np.maximum(step - trials["wait_ms"], kernels.mask(on_cpu, 0)).clip(upper=step)
    fed = fed.mask(watched, working)
    together = placed.mask(own_batches, step).mask(watched, working)

    alone = (together * np.minimum(trials["replay_alone_ms"] / trials["replay_device_ms"], 1)).mask(lone, together)
    # A replay's few batches may by chance be one rank's longest. Waiting for a larger batch is no compute.
    alone = alone.mask(trials["uneven_share"] > 0.1, np.minimum(alone, together * (1 - trials["uneven_share"])))
    own = alone.mask(watched, working)
    compute = np.minimum(kernels, own.fillna(together)).mask(on_cpu & (watched | ~own_batches), own)
    times = step - fed, fed - placed, own - compute, compute, together - alone
    return pd.DataFrame(dict(zip(PARTS, times, strict=True)))
