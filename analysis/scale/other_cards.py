"""A measured step on cards that were not run. The kernels change with the card, and the host's part is in doubt."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scalesweep.analysis.diagnosis.flags import sound
from scalesweep.analysis.scale import cards, prediction
from scalesweep.analysis.scale.cards import Card, Operators
from scalesweep.analysis.scale.prediction import number
from scalesweep.analysis.stats import runs
from scalesweep.trainables.vocabulary.errors import InputError

_DOUBT, _DOUBT_OF_THE_CHANGE = 0.1, 0.25  # in logarithms
_HOSTS = 1.5  # the factor by which rented machines' hosts differ, even with one kind of card
_LAUNCH_S = 8e-6  # what Python and torch take for an operator, which long kernels hide


class Range(NamedTuple):
    likely: float
    least: float
    most: float


def kernel_ratio(operators: Operators, kernels_s: float, measured: Card, other: Card) -> Range:
    """How many times as long the kernels take on the other card.

    What they took beyond the card's limits is work of its plain cores, such as indexing, and changes with those.
    It may also be traffic that is not counted, as in cuDNN's changes of layout, and the interval allows for that.
    """
    limits_s, others_s = (sum(card.seconds(operators).values()) for card in (measured, other))
    explained = min(1, limits_s / kernels_s)
    ratio, as_traffic = (
        explained * others_s / limits_s + (1 - explained) * rest
        for rest in (measured.fp32 / other.fp32, measured.gb_per_s / other.gb_per_s)
    )
    doubt = math.exp(_DOUBT + _DOUBT_OF_THE_CHANGE * abs(math.log(ratio))) if other != measured else 1
    return Range(ratio, min(ratio / doubt, as_traffic), max(ratio * doubt, as_traffic))


def _rare_s(point: Any) -> float:
    """The host's work beside which no kernels run."""
    return min(number(point, "rare_ms"), number(point, "host_ms")) / 1000


def _beside(point: Any, ready_s: float) -> float:
    """A host that leaves the card idle for long is running beside it, for this share of the kernels."""
    return min(1, 2 * (number(point, "host_ms") / 1000 - _rare_s(point)) / (ready_s - _rare_s(point)))


def _other_host(step_s: float, kernels_s: float, beside: float) -> tuple[float, float]:
    """By how much a slower one lengthens the step, and a faster one shortens it, in logarithms."""
    idle = max(0, 1 - kernels_s / step_s)
    busy = idle + beside * (1 - idle)
    return math.log1p((_HOSTS - 1) * busy), -math.log1p(-min(idle, (1 - 1 / _HOSTS) * busy))


def _ready_s(point: Any, ready_s: float, ratio: Range, launches: int) -> Range:
    """A host that runs beside the card hides some growth of the kernels."""
    kernels, rare, beside = point["compute_ms"] / 1000, _rare_s(point), _beside(point, ready_s)
    rest, usual_s = max(0, ready_s - kernels), ready_s - rare

    def step(factor: float, overlap: float) -> float:
        in_turn = rest + factor * kernels
        return float(in_turn + overlap * (max(usual_s, factor * kernels) + rare - in_turn))

    ends = [step(factor, overlap) for factor in ratio for overlap in (0, min(1, 2 * beside))]
    launching = min(ready_s, launches * _LAUNCH_S * (not number(point, "cuda_graphs")))
    return Range(step(ratio.likely, beside), min(ends), max(*ends, launching))


def _base(summary: pd.DataFrame) -> tuple[Any, Operators]:
    """A point whose operators were not counted takes those of the same arithmetic at another."""
    points = sound(summary).query("gpus == 1 and device == 'cuda'").dropna(subset=["compute_ms", "gradient_mib"])
    alike = ["precision", "batch_per_gpu", "accumulate", *(name for name in points if name.startswith("param_"))]
    seen = summary[summary["gpus"] == 1].dropna(subset="operators")
    for _, point in points.iterrows():
        kin = seen[(seen[alike].astype(str) == point[alike].astype(str)).all(axis=1)]
        for operators in (point["operators"], *kin["operators"]):
            if isinstance(operators, str):
                return point, json.loads(operators)
    raise InputError(
        "--card starts from the operators of a step on one GPU, and these results have none. Run the sweep on a GPU, "
        "into a new --out, with `diagnose: true`."
    )


def forecast(
    summary: pd.DataFrame,
    prices: Mapping[str, float | None],
    known: dict[str, Card],
    gpus: Iterable[int],
    own_price: float | None = None,
    length: runs.Length | None = None,
    **nodes: Any,
) -> tuple[Any, pd.DataFrame]:
    """The point that it starts from, and a row for each card and count. Each GPU keeps that point's batch."""
    prices = {cards.find(name, known): price for name, price in prices.items()}
    (point, operators), length, rows = _base(summary), length or runs.Length(), list[dict[str, Any]]()
    own = cards.find(point["card"], known)
    if lacking := known[own].lacking(operators):
        raise InputError(f"The step computes in {lacking}, and {own} has no rate for that. Add one with --cards FILE.")
    peak_gib = max(number(point, "peak_memory_gib"), number(point, "warmup_peak_memory_gib"))
    noise = np.nan_to_num(number(point, "samples_per_s_high", math.nan) / point["samples_per_s"] - 1)
    for name, price in ({own: None} | prices).items():
        card, price = known[name], price or (own_price if name == own else None)
        fits = "yes" if name == own else card.fits(peak_gib)
        if (lacking := card.lacking(operators)) or fits == "no":
            why = f"it has no {lacking}" if lacking else f"its {card.memory_gib:g} GiB cannot hold {peak_gib:.1f}"
            rows.append({"card": name, "fits": "no", "limit": why})
            continue
        model = prediction.model_of(point, summary[:0], card=(card.reported or [name])[0], **nodes)
        step, limits = model.batches[1], card.seconds(operators)
        ratio = kernel_ratio(operators, point["compute_ms"] / 1000, known[own], card)
        ready = _ready_s(point, step.ready, ratio, sum(each[1] for each in operators))
        kernels_s = ratio.likely * point["compute_ms"] / 1000
        busiest = {"host": ready.likely, max(limits, key=limits.__getitem__): 2 * kernels_s}
        if number(point, "transfer_ms") > number(point, "host_ms"):
            busiest["transfer"] = busiest.pop("host")
        alone_s = model.with_ready(ready.likely).at(1, 1, False).seconds
        hosts = _other_host(alone_s, kernels_s, _beside(point, step.ready)) if name != own else (0, 0)
        for count in prediction.counts_of(gpus):
            place = count, math.ceil(count / model.gpus_per_node), False
            likely, *ends = (model.with_ready(seconds).at(*place) for seconds in ready)
            samples = count * point["samples_per_s"] * point["step_ms"] / 1000
            slow, fast = (
                math.hypot(math.log(end.seconds / likely.seconds), math.log(bound / likely.seconds), host, noise)
                for end, bound, host in zip(ends[::-1], (likely.high, likely.low), hosts, strict=True)
            )
            rate = samples / likely.seconds
            # Validation runs on the card too.
            paused = {**point, "validation_ms": number(point, "validation_ms") * ready.likely / step.ready}
            run_s = runs.seconds(paused | {"step_ms": 1000 * likely.seconds / count}, length)
            rows.append(
                {"card": name, "fits": fits, "gpus": count, "nodes": place[1], "predicted": name != own or count > 1}
                | {"samples_per_s": rate, "samples_per_s_low": rate / math.exp(slow)}
                | {"samples_per_s_high": rate * math.exp(fast), "price": price, "run_s": float(run_s)}
                | {"limit": max(busiest, key=busiest.__getitem__) if likely.limit == "compute" else likely.limit}
            )
    found = pd.DataFrame(rows).astype({"price": float})
    hourly, epoch_s = found["gpus"] * found["price"] / 3600, point["epoch_samples"] / found["samples_per_s"]
    return point, found.assign(
        epoch_s=epoch_s,
        cost_per_epoch=hourly * epoch_s,
        run_cost=hourly * found["run_s"],
        cost_per_million=1e6 * hourly / found["samples_per_s"],
    )
