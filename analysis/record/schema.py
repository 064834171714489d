"""The columns of the result files, and what they mean. docs/reference/results.md lists them from here."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from scalesweep.trainables.vocabulary.axes import AXES, ENV, PARAM, spell

THREADS_SET = "threads_set"  # a column only where the grid has `threads`, which otherwise just follows from `gpus`

VERIFIED = "verified"  # the status of a trial that recorded its loss, and so has no rate

Row = dict[str, Any]
Columns = Mapping[str, tuple[type, str]]

IDENTITY: Columns = {
    "sweep": (str, "the sweep's name"),
    "point": (str, "identifies the settings; the same in every file"),
    "scaling": (str, "the series the point belongs to: `strong`, `weak` or `both`"),
    "status": (
        str,
        "`ok`, `oom`, `failed`, `timeout`, `skipped` or `pruned`; or `verified`, for a loss that `tune` recorded",
    ),
    "error": (str, "why the status is not `ok`"),
    "device": (str, "`cuda` or `cpu`"),
    "flags": (str, "comma-separated warnings about the figure"),
}
FIGURES: Columns = {
    "samples_per_s": (float, "over all ranks, as a long run would see it"),
    "steps_per_s": (float, "optimizer steps"),
    "tokens_per_s": (float, "where the model is given rows of token ids, or the workload gives `tokens_per_sample`"),
    "step_ms": (float, "mean step, with its share of epoch restarts"),
    "wait_ms": (float, "mean time a step spent fetching batches"),
    "restart_ms": (float, "the part of `step_ms` that is epoch restarts"),
    "rare_ms": (float, "the part of `step_ms` that is a few long steps, as where the script logs or ends an epoch"),
    "epoch_samples": (float, "samples in an epoch, where known"),
    "warmup_s": (float, "time in warm-up steps"),
    "run_steps": (float, "that the script would take to its end, where its framework, scheduler or loops show it"),
    "import_s": (float, "from a script's start until it has imported torch"),
    "bytecode_s": (float, "that a start outside the trials takes more, where the installed packages have no bytecode"),
    "startup_s": (
        float,
        "from the import of torch to the fourth step's end, less four usual steps; with later captures",
    ),
    "switch_s": (
        float,
        "the same from the switch of levers, where `tune` ran the trial in the process of the one before",
    ),
    "validation_s": (float, "validation pauses, left out of the rate"),
    "checkpoint_s": (float, "checkpoint pauses, left out of the rate"),
    "validation_ms": (float, "a step's share of validation, where its period is known"),
    "checkpoint_ms": (float, "the same for checkpoints"),
    "between_epochs_ms": (float, "the same for other work that comes now and then, where `step_ms` does not hold it"),
    "peak_memory_gib": (float, "steady peak of the fullest rank: tensors on the card, or resident memory on CPU"),
    "warmup_peak_memory_gib": (float, "the same during warm-up"),
    "card_memory_gib": (float, "the card's capacity"),
    "memory_growth_mib_per_s": (float, "set when memory rose throughout the window, or a long warm-up"),
    "busy_cores": (float, "that each rank and its loader workers kept busy in the window"),
    "other_cores": (float, "that all other processes did, Ray's and scalesweep's among them, on the busiest node"),
    "other_card_gib": (float, "memory that was in use on the card before the trial began"),
    "gpu_utilization_percent": (float, "NVML's, averaged over the cards"),
    "power_w": (float, "drawn by all cards in the window"),
    "energy_j": (float, "used by all cards in the window"),
    "joules_per_sample": (float, "`power_w` over `samples_per_s`"),
}
PROBES: Columns = {
    "replay_host_ms": (float, "step on batches already in host memory"),
    "replay_device_ms": (float, "step on batches already on the device"),
    "replay_alone_ms": (float, "the same without gradient exchange, on the slowest rank"),
    "kernel_ms": (
        float,
        "a step's time in compute kernels; on CPU without a loader, in the model and optimizer",
    ),
    "load_ms": (float, "time one process needs to load a step's samples"),
    "load_cpu_ms": (float, "the part of `load_ms` spent computing"),
    "dataset_samples": (float, "the dataset's length, which a sampler may make more or less than an epoch"),
    "step_tflop": (float, "work of a step per GPU, in products, convolutions and attention"),
    "matmul_tflop_per_s": (float, "the device's measured matmul rate at this precision"),
    "gradient_mib": (float, "size of the gradients"),
    "synced_norms": (float, "layers that would exchange their statistics on several GPUs"),
    "straggler_rank": (float, "a rank that the others wait for"),
    "straggler_ms": (float, "for how long, in each step"),
    "waiting_share": (float, "of a usual step, that the mean rank waits for that step's slowest"),
    "uneven_share": (float, "of the step, by which the rank with the largest input takes longer than the mean"),
    "same_batch_ranks": (float, "set when several ranks train on the same batches, whose samples then count once"),
    "padding_share": (float, "of the model's input, where that is a batch of sequences"),
    "input_shapes": (float, "how many different ones the sampled steps had"),
    "collection_share": (float, "of the time, in Python's garbage collector"),
    "sampled_step_ms": (float, "a step while its lines were sampled"),
    "profile_s": (float, "what finding the lines added to the trial"),
}
ENVIRONMENT: Columns = {
    "card": (str, "the GPU's name, or `cpu`"),
    "driver": (str, "NVIDIA driver"),
    "cuda": (str, "CUDA that torch was built for"),
    "cudnn": (str, "cuDNN"),
    "torch": (str, "PyTorch"),
    "python": (str, "Python"),
    "scalesweep": (str, "this tool's version"),
    "commit": (str, "git commit of the workload's folder"),
    "host": (str, "the machines' names"),
    "cpu": (str, "processor model"),
    "cores": (int, "logical cores the trial could use on its first node"),
    "affinity": (str, "which cores"),
    "threads": (int, "torch's threads per rank"),
    "nice": (int, "the ranks' niceness"),
}
TRIAL: Columns = {
    "trial": (str, "point and repeat; names the trial's log"),
    "repeat": (int, "from 0"),
    "started_at_s": (float, "Unix time"),
    "trial_s": (float, "the whole trial, start-up and probes included"),
    "window_s": (float, "time measured"),
    "window_steps": (int, "steps measured"),
    "window_margin": (float, "relative half-width of the 95% interval within the trial"),
    "warmup_steps": (int, "steps before the window"),
    "operators": (str, "a step's, in JSON: for each group its arithmetic, count, floating-point operations and bytes"),
    "buckets": (str, "DDP's, in JSON: the MiB of each, and the ms by which it is ready before the backward pass ends"),
    "cause": (str, "the kind and place of the trial's largest finding"),
    "inert_axes": (str, "those that have nothing to act on in this training, and that `tune` therefore leaves out"),
    "length_source": (str, "what `run_steps` was read from"),
    "cards": (str, "which cards it used, on its first node"),
    "modes": (str, "how its ranks had to be started"),
    "purpose": (str, "what `tune` ran the trial for"),
    "dataset": (str, "where losses were recorded, the class of the training's dataset"),
    "batches_checksum": (str, "where losses were recorded, of the first rank's batches"),
    "repeated_samples": (int, "where losses were recorded, samples that came twice in one epoch"),
    "audits": (int, "where losses were recorded, the steps that were run again with and without its levers"),
    "step_error": (float, "the largest relative error of the gradient in those"),
    "edits": (str, "lines to paste, in JSON; only results of version 0.1 have them"),
    "mlflow_run_id": (str, "the trial's MLflow run"),
}
STEP: Columns = {
    "trial": (str, "joins `trials.parquet`"),
    "point": (str, "joins `summary.parquet`"),
    "repeat": (int, "from 0"),
    "rank": (int, "from 0"),
    "step": (int, "from 0"),
    "step_ms": (float, "from the end of the step before to the end of this one, on the device"),
    "wait_ms": (float, "spent fetching batches"),
    "samples": (int, "on this rank"),
    "epoch_start": (bool, "the first step of an epoch"),
    "warmup": (bool, "before the window"),
    "measured": (bool, "inside the window; steps past the last whole epoch or round are neither"),
}

LOSS: Columns = {
    "trial": (str, "joins `trials.parquet`"),
    "point": (str, "joins `summary.parquet`"),
    "settings": (str, "what was changed from the script as it is"),
    "seed": (int, "added to the script's own"),
    "step": (int, "from 0"),
    "loss": (float, "the sum over the step's backward passes, averaged over the ranks"),
}

_PLACE: Columns = {
    "point": (str, "joins `summary.parquet`"),
    "trial": (str, "joins `trials.parquet`, and names the trace"),
    "rank": (int, "from 0"),
    "file": (str, "relative to the sweep's folder; null where no line of yours is to blame"),
    "line": (int, "from 1"),
    "code": (str, "that line's text"),
    "call": (str, "the library function that the line was in, or on the card the operator"),
}
FINDING: Columns = {
    **_PLACE,
    "kind": (str, "see the remedies"),
    "share": (float, "of the step; for validation and checkpoints, of the step with its pauses"),
    "fix": (str, "what to change"),
    "gain": (float, "how many times faster the training becomes"),
    "gain_measured": (bool, "the fix was tried. Otherwise `gain` assumes that the line costs nothing at all"),
    "detail": (str, "what else was seen"),
}
LINE: Columns = {
    **_PLACE,
    "function": (str, "that holds the line"),
    "place": (str, "`main` or `worker` for the host's time, which on a GPU is time that the card sat idle; or `card`"),
    "part": (str, "`forward`, `backward`, `optimizer` and `batching` are expected work; the rest can be findings"),
    "module": (str, "that the kernels, the backward pass or the update belong to"),
    "ms": (float, "of each step"),
    "share": (float, "of the step"),
}

_ARROW = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def _fields(columns: Columns) -> list[pa.Field]:
    return [pa.field(name, _ARROW[kind]) for name, (kind, _) in columns.items()]


STEPS_SCHEMA, LOSSES_SCHEMA = pa.schema(_fields(STEP)), pa.schema(_fields(LOSS))
FINDINGS_SCHEMA, LINES_SCHEMA = pa.schema(_fields(FINDING)), pa.schema(_fields(LINE))


def _param_column(values: Sequence[Any]) -> pa.Array:
    """Typed where the values agree, text where they do not."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {float}, {int, float}) or (kinds == {int} and all(abs(v or 0) < 2**63 for v in values)):
        return pa.array(values)
    return pa.array([None if value is None else text(value) for value in values], pa.string())


def text(value: object) -> str:
    return json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else spell(value)


def setting_names(columns: Iterable[str]) -> list[str]:
    names = list(columns)
    axes = AXES.keys() if THREADS_SET in names else AXES.keys() - {"threads"}
    return [name for name in names if name in axes or name.startswith((PARAM, ENV))]


def trials_table(rows: Sequence[Row]) -> pa.Table:
    def typed(columns: Columns) -> dict[str, pa.Array]:
        return {field.name: pa.array([row.get(field.name) for row in rows], field.type) for field in _fields(columns)}

    params = dict.fromkeys(name for row in rows for name in row if name.startswith((PARAM, ENV, THREADS_SET)))
    return pa.table(
        typed(IDENTITY)
        | typed({axis.name: (axis.kind, axis.meaning) for axis in AXES.values()})
        | {name: _param_column([row.get(name) for row in rows]) for name in params}
        | typed({**FIGURES, **TRIAL, **PROBES, **ENVIRONMENT})
    )
