"""The next thing to try, given what limits a point."""

from typing import Any

import pandas as pd


def _try(axis: str, value: object) -> str:
    return f"Run again with --set grid.{axis}={value}"


def next_step(point: Any, summary: pd.DataFrame, scripted: bool) -> str:
    """The first remedy for the point's bottleneck that the sweep has not tried."""

    def untried(axis: str, *values: Any) -> bool:
        return not summary[axis].isin(values).any()

    cuda, ran = point["device"] == "cuda", summary[summary["status"].isin(["ok", "pruned"])]
    room = not (summary["status"] == "oom").any() and not 2 * point["peak_memory_gib"] > point["card_memory_gib"]
    how = " Pass it to the script as {batch_per_gpu}, with a new --out." if scripted and pd.isna(point["data"]) else ""
    doubled = _try("batch_per_gpu", 2 * ran["batch_per_gpu"].max())
    larger = (room, f"{doubled}, to spread each step's fixed costs.{how}")
    accumulate = "Have the script accumulate 4 batches a step" if scripted else _try("accumulate", 4)
    compiled = (untried("compile", True), f"{_try('compile', 'true')}.")
    resident = (
        untried("data", "device"),
        f"{_try('data', 'device')}, if the dataset fits and needs no random augmentation.",
    )
    remedies = {
        "input": [*_input_remedies(point, ran["workers"].max(), untried("persistent_workers", True)), resident],
        "transfer": [
            (untried("pin_memory", True) and point["data"] == "loader", f"{_try('pin_memory', 'true')}."),
            resident,
            (True, "Send smaller batches of bytes: load uint8 and convert on the card."),
        ],
        "host": [
            (
                untried("read_loss", False) and point["read_loss"] is True,
                f"{_try('read_loss', 'false')}.",
            ),
            (point["strategy"] == "dp" and untried("strategy", "ddp"), f"{_try('strategy', 'ddp')}."),
            larger,
            (cuda and untried("cuda_graphs", True), f"{_try('cuda_graphs', 'true')}."),
            compiled,
        ],
        "compute": [
            (cuda and untried("precision", "fp16", "bf16"), f"{_try('precision', 'bf16,fp16')}."),
            (
                cuda and untried("channels_last", True) and pd.isna(point["tokens_per_s"]),
                f"{_try('channels_last', 'true')} if the model has convolutions.",
            ),
            compiled,
            (True, "The device is the limit: add GPUs, use faster ones, or shrink the model."),
        ],
        "communication": [
            (point["strategy"] != "ddp" and untried("strategy", "ddp"), f"{_try('strategy', 'ddp')}."),
            (
                untried("sync_batchnorm", False) and point["sync_batchnorm"] is True,
                f"{_try('sync_batchnorm', 'false')}.",
            ),
            larger,
            (summary["accumulate"].fillna(1).max() == 1, f"{accumulate}, to exchange gradients less often."),
            (True, "Use fewer GPUs, or a faster link between them."),
        ],
    }
    # Python's work overlaps the kernels. If the card idles this much even so, faster kernels may gain nothing.
    idles = point["bottleneck"] == "compute" and point["host_ms"] > 0.25 * (point["host_ms"] + point["compute_ms"])
    text = next(
        (text for applies, text in remedies["host" if idles else point["bottleneck"]] if applies),
        "Profile that part of the step in your own code.",
    )
    return f"The card often waits for Python, so a faster card or precision may gain little. {text}" if idles else text


def _input_remedies(point: Any, most_workers: Any, never_persistent: bool) -> list[tuple[bool, str]]:
    cause, needed = point["input_cause"], point["workers_needed"]
    cores = point["cores"] * point["nodes"] // point["gpus"]
    most_workers = 0 if pd.isna(most_workers) else most_workers
    wanted = 2 * max(most_workers, 1) if needed is None else int(needed)
    possible = wanted if cause == "storage" else min(wanted, cores)
    return [
        (cause == "restarts" and never_persistent, f"{_try('persistent_workers', 'true')}."),
        (cause != "restarts" and possible > most_workers, f"{_try('workers', possible)}."),
        (cause == "storage", "Move the data to a faster disk."),
        (
            cause == "decoding" and wanted > cores,
            f"Loading needs about {wanted} cores per GPU and has {cores}. "
            "Decode or resize the data ahead of time, or get more cores.",
        ),
    ]
