"""Every axis of a sweep, declared once. Validation, columns, MLflow parameters and the docs' table come from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]


def _has_loader(settings: Settings) -> bool:
    return settings.get("data") in ("loader", None) and settings.get("cache") in ("none", None)


def _has_workers(settings: Settings) -> bool:
    return _has_loader(settings) and settings.get("workers") != 0


def _has_peers(settings: Settings) -> bool:
    return settings.get("gpus") != 1


@dataclass(frozen=True)
class Axis:
    """`trainables/levers/<name>.py` applies it, unless only the training's own loop can."""

    name: str
    kind: type
    default: Any  # a workload's; a script keeps its own value
    meaning: str
    choices: tuple[str, ...] = ()
    minimum: int = 1
    matters: Callable[[Settings], bool] = lambda settings: True
    outside: bool = True  # whether it can reach a script without a placeholder
    remedy: str = "Leave the axis out, or pass it in `command` with a placeholder"  # when it does not take effect
    conflict: Callable[[Settings, str | None], str | None] = lambda settings, device: None  # asked only when it is on


def _on_cpu(reason: str) -> Callable[[Settings, str | None], str | None]:
    return lambda settings, device: reason if device == "cpu" else None


def _strategy_conflict(settings: Settings, device: str | None) -> str | None:
    if settings["strategy"] == "fsdp":
        if settings["channels_last"]:
            return "FSDP cannot shard channels-last weights. Use strategy: ddp."
        if settings["cuda_graphs"]:
            return "FSDP moves the weights, so CUDA graphs cannot capture it. Use strategy: ddp."
    if settings["strategy"] == "dp":
        clashes = [name for name in ("sync_batchnorm", "compile", "cuda_graphs") if settings[name]]
        if (settings["nodes"] or 1) > 1:
            clashes.insert(0, "nodes")
        if clashes:
            return f"DataParallel does not work with {clashes[0]}. Use strategy: ddp."
        if device == "cpu":
            return "DataParallel does not work on CPU ranks. Use strategy: ddp."
    return None


def _cache_conflict(settings: Settings, device: str | None) -> str | None:
    if settings["cache"] != "none" and settings["data"] not in ("loader", None):
        return "`cache` and `data` both hold the dataset. Use one."
    return None


def _gpu_images_conflict(settings: Settings, device: str | None) -> str | None:
    if settings["cache_images"] or not _has_loader(settings):
        return "`gpu_images` decodes files, and a cache keeps them decoded. Use one."
    return None


def _static_graph_conflict(settings: Settings, device: str | None) -> str | None:
    return (
        "A CUDA graph hides from `static_graph` which weights were used. Use one." if settings["cuda_graphs"] else None
    )


PRECISIONS = ("default", "fp32", "tf32", "fp16", "bf16")
DEFAULT_BATCH_PER_GPU = 32

AXES = {
    axis.name: axis
    for axis in (
        Axis("gpus", int, 1, "GPUs that train together (CPU ranks on `--device cpu`)"),
        Axis("global_batch", int, None, "samples per optimizer step over all GPUs; held fixed, strong scaling"),
        Axis("batch_per_gpu", int, None, "samples per GPU and forward pass; held fixed, weak scaling"),
        Axis("cudnn_benchmark", bool, False, "`torch.backends.cudnn.benchmark`"),
        Axis("workers", int, 0, "loader workers per process", minimum=0, matters=_has_loader),
        Axis("precision", str, "default", "arithmetic; `default` is PyTorch's: TF32 in convolutions only", PRECISIONS),
        Axis(
            "strategy",
            str,
            "ddp",
            "how GPUs share the work",
            ("ddp", "dp", "fsdp"),
            matters=_has_peers,
            conflict=_strategy_conflict,
        ),
        Axis("data", str, "loader", "where batches come from", ("loader", "pinned", "device")),
        Axis(
            "cache",
            str,
            None,
            "where a dataset that reads the same twice is kept; the loader's order and batches stay",
            ("none", "host", "device"),
            conflict=_cache_conflict,
        ),
        Axis(
            "cache_images",
            bool,
            None,
            "images are kept decoded, and resized where that is not random; the script's augmentation still runs",
            matters=_has_loader,
        ),
        Axis(
            "gpu_images",
            bool,
            None,
            "JPEG files are decoded, cropped, resized, flipped and recoloured on the card, as the script's workers ask",
            conflict=_gpu_images_conflict,
        ),
        Axis(
            "pixel_levels",
            int,
            None,
            "levels of 255 by which the pixels of `gpu_images` may differ in the mean; by default under one",
        ),
        Axis(
            "group_by_length",
            bool,
            None,
            "samples of like length share a batch, so that less of it is padding",
            remedy="It needs a DataLoader with a map-style dataset",
        ),
        Axis("pin_memory", bool, False, "the loader pins its batches", matters=_has_loader),
        Axis("persistent_workers", bool, False, "workers outlive an epoch", matters=_has_workers),
        Axis("prefetch_factor", int, 2, "batches each worker prepares ahead", matters=_has_workers),
        Axis("channels_last", bool, False, "channels-last activations around convolutions, 2D and 3D"),
        Axis("compile", bool, False, "`torch.compile`"),
        Axis(
            "sync_batchnorm",
            bool,
            False,
            "batch statistics over all GPUs",
            matters=_has_peers,
            conflict=_on_cpu("SyncBatchNorm does not work on CPU ranks. Run it on GPUs."),
        ),
        Axis(
            "fused_optimizer",
            bool,
            None,
            "the optimizer's update in its fused kernel",
            remedy="Only Adam, AdamW, Adagrad and SGD have a fused form",
        ),
        Axis(
            "cuda_graphs",
            bool,
            None,
            "the model's forward and backward passes replayed as CUDA graphs",
            conflict=_on_cpu("CUDA graphs need a GPU."),
        ),
        Axis(
            "pad_lengths",
            bool,
            None,
            "a Hugging Face transformer's sequences, or a PyG layer's nodes and edges, are padded to a few sizes",
        ),
        Axis("cudnn_attention", bool, None, "attention may run in cuDNN, which plans anew for each length"),
        Axis(
            "no_sync",
            bool,
            None,
            "DDP exchanges accumulated gradients only in a step's last pass",
            matters=_has_peers,
            remedy="A script's own `no_sync()` cannot be taken out",
        ),
        Axis(
            "static_graph",
            bool,
            None,
            "DDP does not search for unused parameters; any that a step leaves out are made up for",
            matters=_has_peers,
            conflict=_static_graph_conflict,
        ),
        Axis("bucket_mib", int, None, "DDP's `bucket_cap_mb`", matters=_has_peers),
        Axis("bucket_views", bool, None, "DDP's `gradient_as_bucket_view`", matters=_has_peers),
        Axis("compress_gradients", bool, None, "DDP exchanges gradients in bf16", matters=_has_peers),
        Axis("threads", int, None, "torch's threads per rank; by default the node's cores divided among its ranks"),
        Axis(
            "batched_fetch",
            bool,
            None,
            "a batch of a TensorDataset, or of PyG's graphs, is made at once, not row by row",
        ),
        Axis("gc_freeze", bool, None, "`gc.freeze()` after the first step, and rare full collections"),
        Axis("background_saves", bool, None, "`torch.save` returns while its file is still being written"),
        Axis("run_ahead", bool, None, "Hugging Face's Trainer checks its loss and moves its batch without waiting"),
        Axis("detect_anomaly", bool, None, "autograd's anomaly mode"),
        Axis("deterministic", bool, None, "torch's and cuDNN's deterministic algorithms"),
        Axis("read_loss", bool, False, "a `loss.item()` every step", outside=False),
        Axis("accumulate", int, 1, "forward passes per optimizer step", outside=False),
        Axis("nodes", int, None, "machines one trial spans; by default as few as hold it"),
        Axis("accelerator", str, None, "Ray's accelerator type, such as `H100`"),
    )
}
BATCH_AXES = ("global_batch", "batch_per_gpu")
# Their levers have their full effect in a training that has begun, and leave none behind.
LIVE_AXES = frozenset(AXES) - {
    *("gpus", *BATCH_AXES, "strategy", "data", "group_by_length", "sync_batchnorm", "read_loss", "accumulate"),
    *("nodes", "accelerator", "cudnn_benchmark"),  # cuDNN keeps its choices for the life of a process
}
LOADER_AXES = ("workers", "persistent_workers", "prefetch_factor")
LOADER_ATTRIBUTES = {  # a DataLoader's own names, by axis
    "workers": "num_workers",
    "pin_memory": "pin_memory",
    "persistent_workers": "persistent_workers",
    "prefetch_factor": "prefetch_factor",
}
FEED_AXES = (*LOADER_AXES, "pin_memory", "data", "cache", "cache_images")
PARAM, ENV = "param_", "env_"  # what the name of a parameter, and of an environment variable, begins with as a setting


def share_a_process(one: Settings, other: Settings) -> bool:
    """Whether a running training can be switched from the one to the other."""
    return all(one.get(name) == other.get(name) for name in {*one, *other} - LIVE_AXES)


def spell(value: object) -> str:
    """A value as a sweep file spells it."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def label(settings: Settings) -> str:
    """An axis that was not set is not named."""
    named = {name: value for name, value in settings.items() if value is not None or name not in AXES}
    return " ".join(f"{name.removeprefix(PARAM)}={spell(value)}" for name, value in named.items())


# What a setting does, for a reader who does not know its name. A key without a value stands for any value.
_EFFECTS = {
    "cache=device": "keeps the dataset on the GPU",
    "cache=host": "keeps the dataset in memory",
    "cache_images=true": "keeps the decoded images in memory",
    "gpu_images=true": "decodes and crops the images on the GPU",
    "pixel_levels": "lets pixels differ by up to {} levels of 255",
    "background_saves=true": "writes checkpoints while the training goes on",
    "run_ahead=true": "lets the Trainer go on while the card is still in the backward pass",
    "workers": "loads batches in {} worker processes",
    "workers=0": "loads batches in the training's own process",
    "persistent_workers=true": "keeps the workers from epoch to epoch",
    "prefetch_factor": "has each worker prepare {} batches ahead",
    "pin_memory=true": "pins the batches, for a faster copy",
    "batched_fetch=true": "takes each batch's rows at once",
    "group_by_length=true": "batches samples of like length",
    "batch_per_gpu": "trains on {} samples at a time",
    "accumulate": "exchanges gradients once in {} passes",
    "precision": "computes in {}",
    "channels_last=true": "lays images out as the fastest convolutions want them",
    "cudnn_benchmark=true": "lets cuDNN pick its fastest convolutions",
    "compile=true": "compiles the model",
    "cuda_graphs=true": "replays the model's kernels without Python",
    "pad_lengths=true": "pads the model's input to a few sizes",
    "cudnn_attention=false": "runs attention in kernels that suit any length",
    "fused_optimizer=true": "updates the weights in one kernel",
    "threads": "computes on {} threads",
    "threads=1": "computes on one thread",
    "gc_freeze=true": "keeps Python's collector off long-lived objects",
    "detect_anomaly=false": "turns anomaly detection off",
    "deterministic=false": "allows algorithms whose last bits vary",
    "read_loss=false": "does not wait for the loss at each step",
    "strategy=ddp": "gives each GPU a process and a whole model",
    "sync_batchnorm=false": "keeps batch statistics on each GPU",
    "no_sync=true": "exchanges gradients once in each step",
    "static_graph=true": "skips the search for unused parameters",
    "bucket_mib": "exchanges gradients {} MiB at a time",
    "bucket_views=true": "exchanges gradients without copying them",
    "compress_gradients=true": "exchanges gradients in bf16",
}


def effect(axis: str, value: object) -> str:
    setting = label({axis: value})
    return _EFFECTS.get(setting, _EFFECTS.get(axis, f"sets {setting}")).format(spell(value))
