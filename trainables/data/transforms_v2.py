"""In a loader's worker: lets torchvision's v2 transforms pass on a sample whose pixels are left for later."""

import contextlib
import functools
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY, _get_kernel
from torchvision.tv_tensors._torch_function_helpers import _must_return_subclass

from scalesweep.trainables.data import deferred, stacks
from scalesweep.trainables.data.deferred import Deferred
from scalesweep.trainables.data.stacks import Way
from scalesweep.trainables.data.undecoded import Pending
from scalesweep.trainables.hooks.patcher import Function, Patches

_LIKE_PILLOW = (
    *("crop", "center_crop", "resize", "resized_crop", "horizontal_flip", "vertical_flip"),
    *("adjust_brightness", "adjust_contrast", "adjust_saturation"),
)


class _Image(Deferred, tv_tensors.Image):
    shape, ndim, dtype = torch.Tensor.shape, torch.Tensor.ndim, torch.Tensor.dtype  # which may change in place

    def on_card(self) -> torch.Tensor:
        """Of a tensor that the script has wrapped like one of these."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return torch.Tensor.as_subclass(self, tv_tensors.Image)

    def fetched(self) -> None:
        pass


def _derived(source: Deferred, kind: type[Deferred], way: Way, function: Function) -> Deferred:
    """It may be a view, so it is worked out together with its source, before either can be written to."""
    made, before = stacks.sample(way, kind), source.fetched

    def fetched() -> None:
        before()
        deferred.real(made)

    made.on_card, source.fetched = functools.cache(lambda: function(deferred.real(source))), fetched
    return made


def _like_pillow(function: Function, way: Way, *args: Any, **kwargs: Any) -> Way | None:
    """The card's plan is that of the same call on an image of Pillow's. This one has no file, so all else fails."""
    if not way.form.is_scaled and kwargs.get("antialias", True):
        with contextlib.suppress(OSError):
            twin = function(Pending.of(Image.Image(), "RGB", way.form.size, b"-", (), way.on_card), *args, **kwargs)
            steps = (*way.steps, (function, args, kwargs))
            return Way(way.content, steps, twin.way[2], way.form._replace(size=twin.size))
    return None


def _to_dtype(way: Way, dtype: torch.dtype, scale: bool) -> Way | None:
    if dtype is way.form.dtype():
        return way
    is_known = scale and dtype is torch.float32
    return way._replace(form=way.form._replace(is_scaled=True, multiplies=True)) if is_known else None


def _kernel(function: Function, known: Function | None, image: Deferred, *args: Any, **kwargs: Any) -> Any:
    def call(real: torch.Tensor) -> Any:
        return _get_kernel(function, type(real), allow_passthrough=True)(real, *args, **kwargs)

    way = known and (own := stacks.way_of(image)) and known(own, *args, **kwargs)
    return _derived(image, type(image), way, call) if way else call(deferred.real(image))


def _to_image(original: Function, inpt: Any) -> Any:
    pixels = v2.functional.pil_to_tensor(inpt) if type(inpt) is Pending else inpt
    way = not _must_return_subclass() and stacks.way_of(pixels)  # or the batch would have the type too
    return _derived(pixels, _Image, way, original) if way else original(pixels)


def _pure(leaf: Any) -> Any:
    way = type(leaf) is _Image and stacks.way_of(leaf)
    return _derived(leaf, Deferred, way, lambda real: real.as_subclass(torch.Tensor)) if way else leaf


def _may_ask_the_type(transform: Any) -> bool:
    """As one does that has a fill or a dtype for each."""
    tables = (each for each in vars(transform).values() if type(each) is dict)
    is_own = type(transform).__module__.startswith("torchvision.")
    return not is_own or any(isinstance(key, type) for table in tables for key in table)


def _call(original: Function, transform: Any, *inputs: Any, **more: Any) -> Any:
    if type(transform) is v2.ToPureTensor:
        inputs = deferred.mapped(_pure, inputs)
    elif _may_ask_the_type(transform):
        inputs = deferred.mapped(deferred.real, inputs)
    return original(transform, *inputs, **more)


def install(patches: Patches, pil_to_tensor: Function) -> None:
    known: dict[str, Function] = {"to_dtype": _to_dtype, "normalize": stacks.normalized}
    for function, kernels in _KERNEL_REGISTRY.items():
        name = function.__name__
        if name not in ("get_size", "get_dimensions", "get_num_channels"):
            way = functools.partial(_like_pillow, function) if name in _LIKE_PILLOW else known.get(name)
            kernels[Deferred] = functools.partial(_kernel, function, way)
    patches.around(v2.functional, "pil_to_tensor")(pil_to_tensor)
    patches.around(v2.functional, "to_image")(_to_image)
    patches.around(v2.Transform, "__call__")(_call)
