"""In a loader's worker: notes what the script's own code asks of each JPEG file, and leaves the pixels for later.

The script draws its random numbers and picks its crops as ever. A sample on which it does anything that is not known
here is worked out on the spot, by Pillow, and so is its batch.
"""

import functools
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageEnhance
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torchvision.transforms import functional

from scalesweep.trainables.data import deferred, drawing, stacks, undecoded
from scalesweep.trainables.data.deferred import Deferred
from scalesweep.trainables.data.drawing import Plan, Plans
from scalesweep.trainables.data.stacks import Form, Way
from scalesweep.trainables.data.undecoded import Pending
from scalesweep.trainables.hooks.patcher import Function, Patches

_FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: "across", Image.Transpose.FLIP_TOP_BOTTOM: "down"}
_AT_FIRST = 8  # files of each kind, that each worker has checked
_MOST_PIXELS = 2**24  # of a file, since a whole batch of them lies decoded on the card


class Kind(NamedTuple):
    """Of a JPEG file. A decoder takes another path for each."""

    is_grey: bool
    is_halved: bool  # it holds colour for every second pixel of every second row
    is_progressive: bool


class Order(NamedTuple):
    """For one batch. It holds few objects: those of all that wait would bring on full garbage collections."""

    form: Form
    files: torch.Tensor  # end to end, which takes them through shared memory
    lengths: list[int]
    steps: bytes  # each file's, pickled
    trusted: list[int]  # the places of the files that the card decodes
    halved: list[bool]
    plans: Plans  # for those
    places: list[int]  # of the others, and of a few to check the card by
    own: torch.Tensor  # Pillow's pixels for them

    def by_pillow(self) -> torch.Tensor:
        files = (each.numpy().tobytes() for each in self.files.split(self.lengths))
        with ThreadPoolExecutor() as pool:
            return torch.stack(list(pool.map(stacks.pixels_of, files, pickle.loads(self.steps))))


def _convert(plan: Plan, image: Any, mode: Any = None) -> Any:
    return mode == "RGB" and ((mode,), plan)


def _crop(plan: Plan, image: Any, box: Any = None) -> Any:
    left, top, right, bottom = box
    is_inside = 0 <= left < right <= image.width and 0 <= top < bottom <= image.height
    if not is_inside or {*map(type, box)} != {int} or plan.colours:
        return False
    across, down = drawing.cropped(plan.across, left, right), drawing.cropped(plan.down, top, bottom)
    return (tuple(box),), Plan(plan.size, across, down)


def _resize(plan: Plan, image: Any, size: Any, resample: Any = Image.Resampling.BICUBIC) -> Any:
    if resample not in drawing.FILTERS or [*map(type, size)] != [int, int] or min(size) <= 0 or plan.colours:
        return False
    across, down = drawing.resized(plan.across, size[0], resample), drawing.resized(plan.down, size[1], resample)
    return (tuple(size), int(resample)), Plan(plan.size, across, down)


def _transpose(plan: Plan, image: Any, method: Any) -> Any:
    side = _FLIPS.get(method)
    return side and ((int(method),), plan._replace(**{side: drawing.flipped(getattr(plan, side))}))  # type: ignore[arg-type]


# Each returns its arguments in their one form, and the plan afterwards; or false, if the card cannot do it.
_KNOWN: dict[str, Function] = {"convert": _convert, "crop": _crop, "resize": _resize, "transpose": _transpose}


def _usual_jpeg(image: Any) -> bytes | None:
    """Whole, and in the colours that every decoder takes for granted. Pillow must judge a damaged one."""
    if image.format != "JPEG" or image.width * image.height > _MOST_PIXELS:
        return None
    if [layer[0] for layer in image.layer] not in ([1], [1, 2, 3]) or image.info.get("adobe_transform") == 0:
        return None
    content = undecoded.content_of(image)
    return content if content and content.endswith(b"\xff\xd9") else None


def _kind(image: Any) -> Kind | None:
    """None for the rarer ways of sampling, whose pixels from the card can be far off."""
    luma, *chroma = (layer[1:3] for layer in image.layer)
    is_halved = bool(chroma) and luma == (2, 2)
    is_usual = (is_halved or luma == (1, 1)) and all(each == (1, 1) for each in chroma)
    return Kind(not chroma, is_halved, "progressive" in image.info) if is_usual else None


def _enhanced(image: Any, name: str, factor: float) -> Any:
    content, steps, (kind, plan) = image.way
    plan = plan._replace(colours=(*plan.colours, (drawing.ENHANCERS.index(name), factor)))
    made = Pending.of(image, "RGB", image.size, content, (*steps, (name, (factor,), {})), (kind, plan))
    if name != "Color":  # the others blend into a new image
        made.info = {}
    return made


def _make_enhancer(name: str, original: Function, enhancer: Any, image: Any) -> None:
    if type(image) is not Pending or type(enhancer) is not getattr(ImageEnhance, name):
        return original(enhancer, image)
    enhancer.image, enhancer.degenerate = image, _enhanced(image, name, 0.0)
    return None


def _enhance(original: Function, enhancer: Any, factor: Any) -> Any:
    image, other, name = enhancer.image, enhancer.degenerate, type(enhancer).__name__
    is_known = type(image) is Pending is type(other) and isinstance(factor, float | int) and abs(factor) < 256
    if is_known and other.way[:2] == (image.way[0], (*image.way[1], (name, (0.0,), {}))):
        return _enhanced(image, name, float(factor))
    return original(enhancer, factor)


def _convert_dtype(original: Function, image: Any, dtype: torch.dtype = torch.float32) -> Any:
    way = stacks.way_of(image)
    if not way or way.form.is_scaled or dtype is not torch.float32:
        return original(image, dtype)
    return stacks.sample(way._replace(form=way.form._replace(is_scaled=True)))


def _normalize(original: Function, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    way = (own := stacks.way_of(tensor)) and stacks.normalized(own, mean, std, inplace)
    return stacks.sample(way) if way else original(tensor, mean, std, inplace)


def _stack(original: Function, *args: Any, **kwargs: Any) -> Any:
    is_known = args and isinstance(args[0], list | tuple) and args[1:] in ((), (0,)) and kwargs in ({}, {"dim": 0})
    made = stacks.stacked(args[0]) if is_known else None
    return original(*args, **kwargs) if made is None else made


def _collate(samples: Sequence[Any], **options: Any) -> Any:
    made = stacks.stacked(samples)
    return collate_tensor_fn(list(map(deferred.real, samples)), **options) if made is None else made


class Taker:
    def __init__(self, is_on: Callable[[], bool], wrap: Callable[[Order], Any], checks_all: bool) -> None:
        """For the rest of the worker's life. `wrap` makes what stands in the batch for an order."""
        self._is_on, self._wrap, self._checks_all = is_on, wrap, checks_all
        self._met, self._patches = Counter[Kind](), Patches()
        self._form: Form | None = None  # of the last sample
        undecoded.allow(self._patches, lambda image: is_on() and _usual_jpeg(image))
        around = self._patches.around
        for name in _KNOWN:
            around(Image.Image, name)(functools.partial(self._step, name))
        for name in drawing.ENHANCERS:
            around(getattr(ImageEnhance, name), "__init__")(functools.partial(_make_enhancer, name))
        around(ImageEnhance._Enhance, "enhance")(_enhance)
        around(functional, "to_tensor")(functools.partial(self._to_tensor, True))
        around(functional, "pil_to_tensor")(functools.partial(self._to_tensor, False))
        around(functional, "convert_image_dtype")(_convert_dtype)
        around(functional, "normalize")(_normalize)
        around(torch, "stack")(_stack)
        for name in ("zeros", "empty"):
            around(torch, name)(self._blank)
        if "torchvision.transforms.v2" in sys.modules:
            from scalesweep.trainables.data import transforms_v2

            transforms_v2.install(self._patches, functools.partial(self._to_tensor, False))
        default_collate_fn_map.update(dict.fromkeys((Deferred, *Deferred.__subclasses__()), _collate))

    def _step(self, name: str, original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
        content, steps, (kind, plan) = (
            image.way if type(image) is Pending else (None, (), (None, Plan.whole(image.size)))
        )
        try:
            known = (image.mode == "RGB" or name == "convert") and _KNOWN[name](plan, image, *args, **kwargs)
        except (TypeError, ValueError):
            known = False
        if known and not content and self._is_on() and (content := _usual_jpeg(image)):
            undecoded.leave(image, content)
            kind = _kind(image)
        if not (known and content):
            return original(image, *args, **kwargs)
        arguments, plan = known
        size = plan.across[-1].length, plan.down[-1].length
        return Pending.of(image, "RGB", size, content, (*steps, (name, arguments, {})), (kind, plan))

    def _to_tensor(self, is_scaled: bool, original: Function, pic: Any) -> Any:
        if type(pic) is not Pending or torch.get_default_dtype() is not torch.float32:
            return original(pic)
        self._form = Form(pic.size, is_scaled)
        return stacks.sample(Way._make((*pic.way, self._form)))

    def _blank(self, original: Function, *size: Any, **options: Any) -> Any:
        """A collate function may make its batch first, and then fill it."""
        form, shape = self._form, tuple(size[0]) if len(size) == 1 and isinstance(size[0], tuple | list) else size
        is_batch = form and len(shape) == 4 and {*map(type, shape)} == {int} and shape[1:] == form.shape()
        if form and is_batch and shape[0] > 0 and (options or {"dtype": torch.float32}) == {"dtype": form.dtype()}:
            return stacks.batch([None] * shape[0], form)
        return original(*size, **options)

    def posted(self, batch: Any) -> Any:
        """What the worker sends in place of it."""
        return deferred.mapped(self._post, batch)

    def _post(self, leaf: Any) -> Any:
        ways = stacks.rows_of(leaf) or []
        if not (kinds := {at: way.on_card[0] for at, way in enumerate(ways) if way.on_card[0]}):
            return deferred.real(leaf)
        contents, steps, _, forms = map(list, zip(*ways, strict=True))
        plans, places = Plans.of([ways[at].on_card[1] for at in kinds]), self._for_pillow(len(ways), kinds)
        own = torch.stack([stacks.pixels_of(contents[at], steps[at]) for at in places])
        files = torch.frombuffer(bytearray().join(contents), dtype=torch.uint8)
        lengths, halved = list(map(len, contents)), [each.is_halved for each in kinds.values()]
        return self._wrap(Order(forms[0], files, lengths, pickle.dumps(steps), list(kinds), halved, plans, places, own))

    def _for_pillow(self, count: int, kinds: dict[int, Kind]) -> list[int]:
        """With the first few of each kind, and one of each batch."""
        unchecked = set()
        for at, kind in kinds.items():
            self._met[kind] += 1
            if self._met[kind] > _AT_FIRST and not self._checks_all:
                unchecked.add(at)
        return sorted(set(range(count)) - unchecked | {min(kinds)})
