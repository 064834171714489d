"""The causes of a slow step: any line that costs much and is no expected work, with a few rules for known kinds."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from scalesweep.analysis.diagnosis.flags import DISTURBED, has
from scalesweep.analysis.diagnosis.lines import most_ms
from scalesweep.analysis.stats import runs
from scalesweep.trainables.vocabulary.parts import EXPECTED, Part

PAUSES = {"validation": "validation", "metric": "validation", "checkpoint": "checkpoint"}  # by kind, the pause it is in
OF_MEMORY = ("cycle", "leak")  # they take none of the step, but may end the training
_OF_PART = {Part.COMPILING: "recompile", Part.OTHER: "line"}
_OF_CODE = {"reads": r"\.(item|cpu|tolist|numpy)\(", "transfer": r"\.(to|cuda)\("}
_MOSTLY, _MUCH, _LEAST_SHARE = 0.5, 0.2, 0.1  # some 160 samples give a share to within 7 points
_LEAST_WEIGHT = 0.25  # a share times its milliseconds, since in a very short step every line has some share
_LEAST_INPUT = 0.3  # every script loads its samples, so a little of that is no fault
_LEAST_READS = 0.06  # the same for reads of tensors, a known fault that grows on a GPU


@dataclass(frozen=True)
class Cause:
    kind: str
    share: float
    rank: int
    file: str | None = None
    line: int | None = None
    call: str | None = None
    gain: float | None = None
    gain_measured: bool = False
    detail: str | None = None
    is_alone: bool = False  # only its rank does this work


def find(
    lines: Mapping[int, pd.DataFrame], profiles: Mapping[int, Any], trial: Mapping[str, Any], steps: pd.DataFrame
) -> list[Cause]:
    """Largest first. The first two are by rank, and `steps` are the first rank's."""
    straggler, found = trial.get("straggler_rank"), list[Cause]()
    for rank, profile in profiles.items():
        found += [*_by_rule(rank, lines[rank], profile, trial), *_by_line(rank, lines[rank], profile, trial)]
    found = [_if_alone(cause, lines, profiles) for cause in found if _matters(cause, trial)]
    first = min(profiles)
    of_ranks = [cause for cause in _of_ranks(first, profiles[first], trial) if _matters(cause, trial)]
    awaited = {straggler, *(cause.rank for cause in found if cause.is_alone)} - {None}
    is_uneven = any(cause.kind == "uneven" for cause in of_ranks)
    # The other ranks only wait in their exchanges.
    found = [cause for cause in found if cause.kind != "exchange" or not (is_uneven or awaited - {cause.rank})]
    found = _merged([*found, *of_ranks])
    if straggler is not None:
        share, host = min(1, trial["straggler_ms"] / trial["step_ms"]), profiles.get(straggler, {}).get("host")
        detail = f"This rank{f', on {host},' if (trial.get('nodes') or 1) > 1 else ''} holds up the others."
        found = _explained(Cause("straggler", share, int(straggler), detail=detail), found)
    elif not is_uneven and (share := trial.get("waiting_share") or 0) > 1.5 * _MUCH:
        turns = Cause("turns", share, first, detail="The ranks wait for a different one of them at each step.")
        found = found if awaited else _explained(turns, found)
    for pattern in _patterns(steps, trial):
        found = _explained(pattern, found)
    found = [replace(cause, gain=cause.gain or _bound(cause.share)) for cause in found]
    found = [
        replace(cause, gain=None) if cause.gain == math.inf or cause.kind in OF_MEMORY else cause for cause in found
    ]
    stepping = trial["step_ms"] / _whole_ms(trial)
    weights = dict.fromkeys(PAUSES, 1.0)
    urgent = OF_MEMORY if trial.get("memory_growth_mib_per_s") else ("cycle",)  # which also changes what is learned
    return sorted(found, key=lambda each: (each.kind not in urgent, -each.share * weights.get(each.kind, stepping)))


def _of_ranks(rank: int, profile: Any, trial: Mapping[str, Any]) -> Iterator[Cause]:
    def cause(kind: str, share: float, site: str, detail: str) -> Cause:
        return Cause(kind, share, rank, **profile["sites"].get(site, {}), detail=detail)

    if copies := trial.get("same_batch_ranks"):
        detail = f"{copies:.0f} ranks train on the same batches, so all but one add nothing."
        yield replace(cause("unsharded", 1 - 1 / copies, "loader", detail), gain=copies)
    if share := trial.get("uneven_share"):
        yield cause("uneven", share, "uneven", "At each step the others wait for the rank with the largest batch.")
    if trial.get("strategy") == "dp" and trial.get("replay_alone_ms") and trial.get("replay_device_ms"):
        share = (trial["replay_device_ms"] - trial["replay_alone_ms"]) / trial["step_ms"]
        yield cause("data_parallel", share, "data_parallel", "It copies the model to every GPU at each step.")


def _if_alone(cause: Cause, lines: Mapping[int, pd.DataFrame], profiles: Mapping[int, Any]) -> Cause:
    """Says so if only its rank does this work, as with logging or validation on the first."""
    others = [rank for rank in profiles if rank != cause.rank]
    if not others or cause.gain_measured or cause.kind in ("exchange", *OF_MEMORY):
        return cause
    if cause.kind in PAUSES:
        own, *theirs = (profiles[rank]["pauses_s"][PAUSES[cause.kind]] or 0 for rank in (cause.rank, *others))
    else:
        own, *theirs = (
            lines[rank].loc[(lines[rank]["file"] == cause.file) & (lines[rank]["line"] == cause.line), "ms"].sum()
            for rank in (cause.rank, *others)
        )
    if max(theirs) >= own / 10:
        return cause
    advice = " Give each rank a share of it." if cause.kind == "validation" else ""
    alone = f"Only rank {cause.rank} does this, while the others wait.{advice}"
    return replace(cause, detail=" ".join(filter(None, [cause.detail, alone])), is_alone=True)


def _whole_ms(trial: Mapping[str, Any]) -> float:
    return float(trial["step_ms"] + runs.pauses_ms(trial))


def _bound(share: float) -> float:
    """Samples cannot tell a share of 95% from one of 99%, whose bounds are five times apart."""
    return 1 / (1 - share) if share < 0.9 else math.inf


def _matters(cause: Cause, trial: Mapping[str, Any]) -> bool:
    if cause.kind in OF_MEMORY:
        return True
    if cause.share < (_MUCH if cause.gain_measured else _LEAST_SHARE):  # a few steps' time errs more than samples do
        return False
    if cause.kind in ("loading", "rows") and not cause.gain_measured and cause.share < _LEAST_INPUT:
        return False
    least = _LEAST_READS if cause.kind == "reads" else _LEAST_WEIGHT
    return bool(cause.share >= _MOSTLY or cause.share**2 * _whole_ms(trial) >= least)


def _merged(causes: list[Cause]) -> list[Cause]:
    """One for each line: a measured one before a bound, and then the largest. Memory is a matter apart."""
    kept: dict[Any, Cause] = {}
    for cause in sorted(causes, key=lambda cause: (not cause.gain_measured, -cause.share)):
        kept.setdefault((cause.file, cause.line) if cause.file and cause.kind not in OF_MEMORY else cause.kind, cause)
    return sorted(kept.values(), key=lambda cause: -cause.share)


def _explained(pattern: Cause, causes: list[Cause]) -> list[Cause]:
    """A pattern in the steps is a detail of the cause that can account for it, and else a cause itself."""
    for at, cause in enumerate(causes):
        if cause.share > pattern.share / 2 and (pattern.kind != "straggler" or cause.rank == pattern.rank):
            detail = " ".join(filter(None, [cause.detail, pattern.detail]))
            return [*causes[:at], replace(cause, detail=detail), *causes[at + 1 :]]
    return [*causes, pattern]


def _by_line(rank: int, lines: pd.DataFrame, profile: Any, trial: Mapping[str, Any]) -> Iterator[Cause]:
    """A function whose lines are costly only together is blamed at the largest of them."""
    every = lines[~lines["part"].isin(EXPECTED)].dropna(subset="file")
    for (file, line), own in lines.groupby(["file", "line"]):
        # Where the card's kernels hide the backward pass and the update, only the call's name is left to tell by.
        trains = any(re.fullmatch(r"(?!torch\.).*\.(fit|train)", call) for call in own["call"].dropna())
        if trains or {Part.BACKWARD, Part.OPTIMIZER} <= set(own["part"]):
            yield from _of_framework(rank, own, profile, trial)
            every = every[(every["file"] != file) | (every["line"] != line)]
    rows = every.assign(share=every.groupby(["file", "line"])["share"].transform("sum"))
    rows = rows.drop_duplicates(["file", "line"])

    def most(file: Any, numbers: Any) -> float:
        return float(most_ms(every[(every["file"] == file) & every["line"].isin(numbers)]) / trial["step_ms"])

    for (file, function), group in (
        rows.astype({"function": object}).fillna({"function": ""}).groupby(["file", "function"])
    ):
        small = group[group["share"] < _MUCH]
        for row in group[group["share"] >= _LEAST_SHARE].itertuples():
            yield _of_line(rank, row, row.share, most(file, [row.line]), profile)
        if small["share"].sum() >= 2 * _MUCH:
            largest = next(small.nlargest(1, "share").itertuples())
            cause = _of_line(rank, largest, small["share"].sum(), most(file, small["line"]), profile)
            yield replace(cause, detail=f"With {len(small) - 1} smaller lines of {function or 'the same file'}.")


def _of_framework(rank: int, lines: pd.DataFrame, profile: Any, trial: Mapping[str, Any]) -> Iterator[Cause]:
    """One line runs its whole training, so each part of that is a cause of its own."""
    for _, rows in lines[~lines["part"].isin(EXPECTED)].groupby("part"):
        most = most_ms(rows) / trial["step_ms"]
        cause = _of_line(rank, next(rows.itertuples()), rows["share"].sum(), most, profile)
        yield replace(cause, kind="framework") if cause.kind == "line" else cause


def _of_line(rank: int, row: Any, share: float, most: float, profile: Any) -> Cause:
    kind, code = _OF_PART.get(row.part, Part(row.part).value), code_of(profile, row.file, row.line) or ""
    call = None if pd.isna(row.call) else row.call
    if kind == "line" and (call or "torch.").startswith(("torch.", "aten::")):  # and not another library's work
        kind = next((name for name, pattern in _OF_CODE.items() if re.search(pattern, code)), kind)
    detail = {"worker": "In the loader's workers.", "card": "Mostly in its own kernels."}.get(row.place)
    return Cause(kind, share, rank, row.file, int(row.line), call, _bound(max(share, most)), detail=detail)


def code_of(profile: Any, file: Any, line: Any) -> str | None:
    return None if pd.isna(line) else profile["source"].get(file, {}).get(str(int(line)), "").strip()


def _by_rule(rank: int, lines: pd.DataFrame, profile: Any, trial: Mapping[str, Any]) -> Iterator[Cause]:
    def cause(kind: str, share: float, site: str | None = None, **more: Any) -> Cause:
        more = {"detail": profile["details"].get(kind)} | more
        return Cause(kind, share, rank, **profile["sites"].get(site or kind, {}), **more)

    gains = profile["gains"]
    for kind, gain in gains.items():
        if kind == "collection" and 1 - 1 / gain > 2 * trial["collection_share"]:  # the host sped up after the window
            yield cause(kind, trial["collection_share"])
        else:
            yield cause(kind, 1 - 1 / gain, gain=gain, gain_measured=True)
    is_explained = any(1 - 1 / gains.get(kind, 1) >= _MOSTLY for kind in ("autocast", "backend"))
    for kind, fractions in profile["fractions"].items():
        if kind not in gains and not (kind == "backward" and is_explained):
            shares = lines.groupby("part")["share"].sum()
            yield cause(kind, sum(fraction * shares.get(part, 0) for part, fraction in fractions.items()))
    yield from (cause(kind, 0) for kind in OF_MEMORY if kind in profile["details"])
    if trial.get("workers") and not trial.get("persistent_workers") and "iterator" not in gains:
        most = max(trial["wait_ms"], trial["restart_ms"]) / trial["step_ms"]  # new workers' later batches are late too
        yield cause("restarts", trial["restart_ms"] / trial["step_ms"], "loader", gain=_bound(most))
    if trial.get("workers") and trial.get("batched_fetch") is False and trial.get("load_ms"):
        wait_ms = min(trial["wait_ms"] - trial["restart_ms"], trial["load_ms"] / trial["workers"])
        yield cause("rows", wait_ms / trial["step_ms"], "loader")
    if (padding := trial.get("padding_share") or 0) >= _MOSTLY:
        passes = lines[lines["part"].isin([Part.FORWARD, Part.BACKWARD])]
        passes = passes[passes["place"] == "card"] if trial["device"] == "cuda" else passes
        yield cause("padding", padding * passes["share"].sum(), detail=f"{padding:.0%} of a batch is padding.")
    for kind in ("validation", "checkpoint"):
        found = cause(kind, (trial.get(f"{kind}_ms") or 0) / _whole_ms(trial))
        sampled = pd.DataFrame([row for row in profile["rows"] if row["part"] == kind and row["file"]])
        if len(sampled) and kind == "validation":
            yield _of_validation(found, sampled, profile["has_evaluated"])
        else:
            yield _at_largest(found, sampled) if len(sampled) and not found.file else found


def _at_largest(cause: Cause, rows: pd.DataFrame) -> Cause:
    file, line = rows.groupby(["file", "line"])["ms"].sum().idxmax()
    return replace(cause, file=file, line=int(line))


def _of_validation(cause: Cause, rows: pd.DataFrame, has_evaluated: bool) -> Cause:
    """Tells the model from the loader, and both from what is worked out of the model's outputs."""
    shares = (rows.groupby("work")["ms"].sum() / rows["ms"].sum()).to_dict()
    model, loading, rest = (shares.get(work, 0) for work in (Part.FORWARD, Part.LOADING, Part.OTHER))
    if not has_evaluated:
        return _at_largest(cause, rows)
    detail = f"Of the validation, the model takes {model:.0%}, loading {loading:.0%} and other lines {rest:.0%}."
    if rest > _MOSTLY:
        metric = replace(cause, kind="metric", share=cause.share * rest, detail=detail)
        return _at_largest(metric, rows[rows["work"] == Part.OTHER])
    advice = " Give its loader workers, or prepare its samples once." if loading > _MOSTLY else ""
    return _at_largest(replace(cause, detail=detail + advice), rows)


def _patterns(steps: pd.DataFrame, trial: Mapping[str, Any]) -> Iterator[Cause]:
    inner = steps[steps["measured"] & ~steps["epoch_start"]]
    busy = (inner["step_ms"] - inner["wait_ms"]).clip(lower=0).to_numpy()
    if len(busy) < 20 or has(trial, DISTURBED):  # another process makes the same patterns
        return
    fifths = np.array([np.median(part) for part in np.array_split(busy, 5)])
    if (np.diff(fifths) > 0.03 * fifths[0]).all() and fifths[-1] > 1.5 * fifths[0]:
        detail = (
            f"Steps grew from {fifths[0]:.3g} to {fifths[-1]:.3g} ms in the window, so the rate will go on falling."
        )
        yield Cause("slowing", 1 - fifths[0] / fifths[-1], 0, detail=detail)
        return
    usual = np.median(busy)
    long = busy[busy > 4 * usual + 10]
    if len(long) > 1 and (share := (long - usual).sum() / inner["step_ms"].sum()) > 1.5 * _MUCH:
        detail = (
            f"The usual step takes {usual:.3g} ms, and one in {len(busy) / len(long):.0f} takes {long.mean():,.0f}."
        )
        yield Cause("pauses", share, 0, detail=detail)
