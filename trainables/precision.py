"""Makes a precision mean what it says."""

import torch

from scalesweep.trainables.job import Unsupported

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}


def require(precision: str | None, device: torch.device) -> None:
    if device.type == "cuda" and precision in ("tf32", "bf16") and torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise Unsupported(f"{name} has no {precision}: that needs compute capability 8.0. Use fp16 or fp32.")


def uses_tf32() -> tuple[bool, bool]:
    """In convolutions, and in matmuls."""
    convolution = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return convolution.fp32_precision == "tf32", torch.backends.cuda.matmul.fp32_precision == "tf32"


def set_tf32(precision: str | None) -> None:
    """PyTorch runs float32 convolutions in TF32 unless told not to, and matmuls only when told to."""
    if precision in ("fp32", "tf32"):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
