"""Decoded images, kept below the script's own code, so that all its augmentation still runs.

An image is known by its file's name and bytes, and by the conversion and resizing that were done to it. Those are pure
functions, so a kept result is the very one that the script would get.
"""

import hashlib
import inspect
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches

Step = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method or an enhancer, and its arguments


class Pixels(NamedTuple):
    steps: tuple[Step, ...]
    forms: tuple[Any, ...]  # the mode and size after each step; of an array or a tensor, its type and layout
    content: Any  # bytes, or their arena's number and their slice of it


class Store:
    def __init__(self) -> None:
        self.kept: dict[Any, Pixels] = {}
        self.arenas: list[mmap.mmap] = []  # shared with the workers that fill them
        self.noted: dict[Any, Pixels] | None = None  # in such a worker
        self.resizes = True  # or their sizes are a matter of chance

    def content(self, pixels: Pixels) -> memoryview:
        arena, place = pixels.content
        return memoryview(self.arenas[arena])[place]


def is_plain(arguments: Any) -> bool:
    if isinstance(arguments, tuple | list):
        return all(map(is_plain, arguments))
    return arguments is None or isinstance(arguments, int | float | str)


@dataclass
class _Decoder:
    """A pure function of a source and plain arguments."""

    store: Store
    identify: Function  # the source
    pack: Function  # its result, as `Pixels` has the forms and the content
    unpack: Function

    def __call__(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            source, *flags = args
            key = original.__name__, self.identify(source), repr((flags, kwargs))
        except (OSError, TypeError, ValueError, AttributeError, RuntimeError):
            return original(*args, **kwargs)
        if not is_plain((*flags, *kwargs.values())):
            return original(*args, **kwargs)
        if kept := self.store.kept.get(key):
            return self.unpack(kept.forms, bytearray(self.store.content(kept)))
        made = original(*args, **kwargs)
        if self.store.noted is not None and made is not None:
            self.store.noted[key] = Pixels((), *self.pack(made))
        return made


def _of_array(array: Any) -> Any:
    return array.dtype.str, array.shape, hashlib.sha1(array).digest()


def serve_opencv(store: Store, cv2: Any, patches: Patches) -> None:
    """A script's own function in the place of either may do anything, and mostly calls the other."""
    import numpy as np

    def pack(made: Any) -> Any:
        return (made.shape, made.dtype.str), made.tobytes()

    def unpack(forms: Any, content: bytearray) -> Any:
        return np.frombuffer(content, forms[1]).reshape(forms[0])

    def of_file(path: Any) -> Any:
        return str(path), hashlib.sha1(Path(path).read_bytes()).digest()

    for name, identify in (("imread", of_file), ("imdecode", _of_array)):
        if inspect.isbuiltin(inspect.unwrap(getattr(cv2, name))):
            patches.around(cv2, name)(_Decoder(store, identify, pack, unpack))


def serve_torchvision(store: Store, patches: Patches) -> None:
    """Its images keep their layout, in which a pixel's colours lie side by side."""

    def pack(made: torch.Tensor) -> Any:
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(made.untyped_storage())
        return (made.dtype, tuple(made.shape), made.stride(), made.storage_offset()), memory.numpy().tobytes()

    def unpack(forms: Any, content: bytearray) -> torch.Tensor:
        return torch.frombuffer(content, dtype=forms[0]).as_strided(*forms[1:])

    for name in ("decode_image", "decode_jpeg", "decode_png"):
        if operator := getattr(torch.ops.image, name, None):
            patches.around_operator(operator, _Decoder(store, lambda data: _of_array(data.numpy()), pack, unpack))
