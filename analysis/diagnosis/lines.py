"""Shares a step out among the user's lines, from one rank's profile."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from scalesweep.trainables.vocabulary.parts import EXPECTED, Part

_COLUMNS = ["file", "line", "function", "part", "place", "module", "call", "ms"]
_BOUNDS = ["most_ms", "limit_ms"]


def breakdown(profile: Mapping[str, Any], trial: Mapping[str, Any]) -> pd.DataFrame:
    """Rows whose `ms` add up to the trial's step. `most_ms` is what the step could lose without the row, and
    `limit_ms` what it could lose without all rows of that place.

    The samples give proportions. Their sum is set by the timed window, since sampling slows a step a little.
    """
    rows = pd.DataFrame(profile["rows"], columns=_COLUMNS).astype({"ms": float})
    paused = [part for part in (Part.VALIDATION, Part.CHECKPOINT) if trial.get(f"{part.value}_s")]
    rows = rows[~rows["part"].isin([*paused, *profile["paused"]])]  # the first pause may come after the window
    card, workers, main = (rows[rows["place"] == place] for place in ("card", "worker", "main"))
    kernel_ms = min(trial.get("kernel_ms") or card["ms"].sum(), trial["step_ms"])
    card = card.assign(ms=card["ms"] * kernel_ms / card["ms"].sum())  # kernels on different streams overlap
    if main.empty:
        return card.assign(most_ms=card["ms"], limit_ms=math.nan, share=card["ms"] / trial["step_ms"])
    waits = pd.DataFrame(columns=[*_COLUMNS, *_BOUNDS])
    if trial.get("workers"):
        main, waits = main[main["part"] != Part.BATCHING], _waits(workers, profile, trial)
    own_ms = max(0.0, trial["step_ms"] - waits["ms"].sum())
    if trial["device"] == "cuda":
        host = _while_idle(main, waits, own_ms, trial["step_ms"] - kernel_ms)
    else:
        host = _joined(main.assign(ms=main["ms"] * own_ms / main["ms"].sum()), waits)
    rows = _joined(host, card)
    rows = rows.assign(most_ms=rows["most_ms"].fillna(rows["ms"]), share=rows["ms"] / trial["step_ms"])
    return rows[rows["ms"] > 0].sort_values("ms", ascending=False, kind="stable")


def most_ms(rows: pd.DataFrame) -> float:
    """What the step could lose without these rows of a breakdown."""
    limited = rows.dropna(subset="limit_ms")
    return float(rows["most_ms"].sum() - max(0, limited["most_ms"].sum() - limited["limit_ms"].max()))


def _joined(*frames: pd.DataFrame) -> pd.DataFrame:
    rows = [row for frame in frames for row in frame.to_dict("records")]
    return pd.DataFrame(rows, columns=[*_COLUMNS, *_BOUNDS]).astype(dict.fromkeys(["ms", *_BOUNDS], float))


def _waits(workers: pd.DataFrame, profile: Mapping[str, Any], trial: Mapping[str, Any]) -> pd.DataFrame:
    """The wait for batches goes to the workers' lines, as far as those kept the workers busy."""
    slowed_ms = trial["step_ms"] - (trial.get("replay_host_ms") or trial["step_ms"])  # busy workers also take cores
    wait_ms = max(0.0, max(trial["wait_ms"], slowed_ms - (trial.get("rare_ms") or 0)) - trial["restart_ms"])
    busy = workers[workers["part"] == Part.LOADING]
    fraction = busy["ms"] / workers["ms"].sum()
    worked_ms = trial["step_ms"] * (trial["workers"] if fills_the_cores(trial) else 1)
    ms = fraction * min(worked_ms, wait_ms / (fraction.sum() or 1))
    rest = profile["sites"].get("loader", {}) | {"part": Part.BATCHING.value, "place": "main"}
    # Samples of a worker's brief lines read low, so the bound lets the loader's own work shrink with them.
    most = fraction * max(worked_ms, wait_ms / (fraction.sum() or 1))
    return _joined(
        busy.assign(ms=ms, most_ms=most, limit_ms=wait_ms + trial["restart_ms"]),
        pd.DataFrame([rest | {"ms": wait_ms - ms.sum() + trial["restart_ms"]}]),
    )


def fills_the_cores(trial: Mapping[str, Any]) -> bool:
    """Workers then no longer run beside each other for free, so the work of all of them adds to the step."""
    if not trial.get("busy_cores"):
        return False
    return bool(trial["busy_cores"] * trial["gpus"] / (trial["nodes"] or 1) > 0.9 * trial["cores"])


def _while_idle(main: pd.DataFrame, waits: pd.DataFrame, own_ms: float, idle_ms: float) -> pd.DataFrame:
    """Python's work costs only while the card is idle. That time goes first to what a step could do without."""
    rows = _joined(main.assign(ms=main["ms"] * min(1, own_ms / main["ms"].sum())), waits)
    passes = rows["part"].isin(EXPECTED) & (rows["part"] != Part.BATCHING)
    others_ms, passes_ms = rows.loc[~passes, "ms"].sum(), rows.loc[passes, "ms"].sum()
    scale = min(1, idle_ms / others_ms) if others_ms else 0
    rows["ms"] *= passes.map({False: scale, True: (idle_ms - scale * others_ms) / (passes_ms or 1)})
    return rows.assign(limit_ms=rows["limit_ms"].fillna(idle_ms).clip(upper=idle_ms))
