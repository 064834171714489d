"""What a rank says of itself and of its faults, and how it ends."""

import contextlib
import platform
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

from scalesweep.trainables.vocabulary.job import Invalid, Relaunch, Report, TooLarge, TrialError

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "status_alloc_failed",
    "memoryerror",
)


def describe(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "threads": torch.get_num_threads(),
        "card": "cpu",
    }
    if device.type == "cuda":
        found |= {
            "card": torch.cuda.get_device_name(device),
            "cuda": torch.version.cuda,
            "cudnn": str(torch.backends.cudnn.version()),
        }
    return found


def require_cuda() -> None:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise Invalid(
            f"torch {torch.__version__} cannot use the GPU: {error}. Install a CUDA build of torch that suits the "
            "driver, or pass --device cpu to measure the CPU."
        ) from error


def missing_kernels(capability: tuple[int, int] | None, architectures: str | None) -> Invalid | None:
    """`architectures` are those that torch was built for, such as "sm_75 sm_80 compute_120"."""
    built = [divmod(int(number), 10) for number in re.findall(r"_(\d+)", architectures or "")]
    if not capability or not built or tuple(capability) >= min(built):
        return None
    return Invalid(
        f"torch {torch.__version__} has no kernels for this card, whose compute capability is {capability[0]}."
        f"{capability[1]}. Install a build that has: pip install --force-reinstall "
        '"torch<2.15" torchvision --index-url https://download.pytorch.org/whl/cu126'
    )


def is_out_of_memory(output: str) -> bool:
    return any(sign in output.lower() for sign in _OUT_OF_MEMORY)


def is_too_large(output: str) -> bool:
    """Whether a kernel has met a tensor that it cannot index."""
    return bool(re.search("32.?bit|INT_MAX", output, re.I))


def failure(rank: int, error: BaseException) -> Report:
    if isinstance(error, TrialError):
        mode = error.mode if isinstance(error, Relaunch) else None
        return Report(rank, error.status, str(error), mode=mode, too_large=isinstance(error, TooLarge))
    message = f"{type(error).__name__}: {error}".strip()
    if is_out_of_memory(message):
        return Report(rank, "oom", message.split(" If reserved but unallocated")[0])
    ours = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    if isinstance(error, FileNotFoundError):
        where += f". Is that path on {platform.node()}? Data does not travel to the nodes"
    return Report(rank, "failed", message + where, too_large=is_too_large(message))


def send(report: Report, mailbox: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    report.save(mailbox)


def await_kill() -> NoReturn:
    """Waits to be killed. Leaving first would break a peer's last collective, and a clean exit takes a second."""
    while True:
        signal.pause()
