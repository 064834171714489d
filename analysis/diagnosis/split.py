"""Splits a step into its costs, from the probes' timings."""

import numpy as np
import pandas as pd

PARTS = ("input", "transfer", "host", "compute", "communication")


def diagnose(trials: pd.DataFrame) -> pd.DataFrame:
    """For each trial: the share of the step in each part, and what follows from that. NaN without a diagnosis."""
    step = trials["step_ms"]
    # Each probe removes a cost, so none can truly be slower than the one before; noise may say otherwise.
    # And without workers to compete for the cores, input costs no more than the wait: the rest is the host's drift.
    unaided = (trials["workers"].fillna(0) == 0).astype(bool)
    least = (step - trials["wait_ms"] - trials["restart_ms"]).where(unaided, 0)
    fed = np.minimum(np.maximum(trials["replay_host_ms"], least), step)
    placed = fed * np.minimum(trials["replay_device_ms"] / trials["replay_host_ms"], 1)
    alone = placed * np.minimum(trials["replay_alone_ms"] / trials["replay_device_ms"], 1)

    # A script has no replays. Waiting for data costs only as much as the card did not spend on queued kernels.
    watched = trials["flags"].fillna("").str.contains("watched")
    on_cpu = trials["device"] == "cpu"
    working = np.maximum(step - trials["wait_ms"], trials["kernel_ms"].mask(on_cpu, 0)).clip(upper=step)
    fed, placed, alone = (times.mask(watched, working) for times in (fed, placed, alone))

    compute = np.minimum(trials["kernel_ms"], alone).mask(on_cpu, alone)
    parts = pd.DataFrame(
        dict(zip(PARTS, (step - fed, fed - placed, alone - compute, compute, placed - alone), strict=True))
    )
    known = parts.notna().all(axis=1)
    parts = parts.where(known)
    bottleneck = parts.fillna(0).idxmax(axis=1).where(known)
    by_input = bottleneck == "input"

    # With workers, loading hides behind the other costs, and sets the pace once they are gone.
    workers = trials["workers"].astype(float).where(lambda count: count > 0)
    ranks = (trials["gpus"] / trials["nodes"]).astype(float).mask(trials["strategy"] == "dp", 1)
    loading = np.maximum(trials["load_ms"] / workers, trials["load_cpu_ms"] * ranks / trials["cores"].astype(float))
    cured = np.fmax(step - parts.max(axis=1), (loading + trials["restart_ms"]).mask(by_input)).clip(upper=step)

    cause = pd.Series(np.where(trials["load_cpu_ms"] < 0.5 * trials["load_ms"], "storage", "decoding"), trials.index)
    cause = cause.where(trials["load_ms"].notna()).mask(trials["restart_ms"] > 0.5 * parts["input"], "restarts")
    return parts.div(step, axis=0).assign(
        bottleneck=bottleneck,
        headroom=(step / cured).where(known & (cured > 0.01 * step)),
        input_cause=cause.where(parts["input"] > 0.1 * step),
        workers_needed=np.ceil(trials["load_ms"] / fed).where(trials["data"] == "loader"),
    )
