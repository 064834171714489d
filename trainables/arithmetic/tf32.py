"""TF32 on or off, for the length of a `with`."""

import torch

from scalesweep.trainables.training import rerun

_NEW_SWITCHES = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"))


class Tf32:
    def __init__(self, on: bool) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._before = rerun.tf32()
        if self._before != (self._on, self._on):
            read = getattr(torch._C, "_get_fp32_precision_getter", None)
            self._new = [(*switch, read(*switch)) for switch in _NEW_SWITCHES] if read else []
            self._set(self._on, self._on)
            for backend, operator, _ in self._new[:3]:  # or a choice that the script made for all would win
                torch._C._set_fp32_precision_setter(backend, operator, "tf32" if self._on else "ieee")

    def __exit__(self, *_: object) -> None:
        if self._before != (self._on, self._on):
            self._set(*self._before)
            if self._new and self._new[-1][2] == "bf16":
                torch._C._set_float32_matmul_precision("medium")
            for switch in self._new:
                torch._C._set_fp32_precision_setter(*switch)

    def _set(self, convolutions: bool, matmuls: bool) -> None:
        torch._C._set_cudnn_allow_tf32(convolutions)
        torch._C._set_cublas_allow_tf32(matmuls)
