"""Pillow images that are decoded only if the script does something with them that was not foreseen."""

import io
from typing import Any, cast

from PIL import Image, ImageEnhance, ImageFile

from scalesweep.trainables.data.images import Step
from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.training import origins

MODES = ("RGB", "RGBA", "L")
_SOURCE = "_scalesweep_source"  # on an image that was left undecoded
# Hugging Face's datasets load each image only to close its file, and then look for its orientation.
_NEED_NO_PIXELS = ("datasets.features.image", "decode_example"), ("PIL.PngImagePlugin", "getexif")
_NOTES = b"tEXt", b"zTXt", b"iTXt", b"eXIf"  # behind a PNG's pixels, only decoding finds them


def content_of(image: Any) -> bytes | None:
    """The file of an image that has been opened and not yet decoded."""
    if _SOURCE in vars(image):
        return cast(bytes, vars(image)[_SOURCE])
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.format not in ("JPEG", "PNG"):
        return None
    file: Any = getattr(image, "fp", None)
    if image.mode not in MODES or "transparency" in image.info or getattr(image, "is_animated", False):
        return None
    if type(file) not in (io.BufferedReader, io.BytesIO) or file.closed or not file.seekable():
        return None
    if image.decoderconfig and image.format == "JPEG":  # a draft
        return None
    at = file.tell()
    file.seek(0)
    content: bytes = file.read()
    file.seek(at)
    return content


def decoded(content: bytes, steps: tuple[Step, ...]) -> Any:
    (image := Image.open(io.BytesIO(content))).load()
    for name, args, kwargs in steps:
        method = getattr(image, name, None) or getattr(ImageEnhance, name)(image).enhance
        image = method(*args, **kwargs)
    return image


class Pending(Image.Image):
    """What some steps make of a file."""

    way: tuple[bytes, tuple[Step, ...], Any]  # the last is its maker's own

    @staticmethod
    def of(before: Any, mode: str, size: tuple[int, int], *way: Any) -> Any:
        made: Any = Image.new(mode, (0, 0))
        made._size, made.way, made.info, made.__class__ = size, way, before.info.copy(), Pending
        return made

    def _settle(self) -> None:
        way, cast(Any, self).__class__ = self.__dict__.pop("way", None), Image.Image
        if way:
            self.im = decoded(*way[:2]).im

    def load(self) -> Any:
        self._settle()
        return self.load()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._settle()
        return self.__reduce_ex__(protocol)

    @property
    def im(self) -> Any:
        self._settle()
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        self.__dict__.pop("way", None)
        self._settle()
        self.im = core


def leave(image: Any, content: bytes) -> None:
    """As if it had been decoded. `allow` must be in force."""
    vars(image)[_SOURCE], image.tile = content, []  # without which `draft` does nothing, as after decoding
    if image._exclusive_fp:
        image.fp.close()


def _needs_no_pixels() -> bool:
    """Whether the caller of `load` is known not to."""
    caller = origins.caller()
    return (caller.f_globals.get("__name__"), caller.f_code.co_name) in _NEED_NO_PIXELS


def _has_late_notes(image: Any, content: bytes) -> bool:
    return image.format == "PNG" and any(content.find(each, content.find(b"IDAT")) > 0 for each in _NOTES)


def allow(patches: Patches, is_sound: Function) -> None:
    """`is_sound` says of an image whether its decoding may wait, with any error that it would raise."""

    @patches.around(ImageFile.ImageFile, "load")
    def load(original: Function, image: Any) -> Any:
        content = _needs_no_pixels() and content_of(image)
        if content and not _has_late_notes(image, content) and (_SOURCE in vars(image) or is_sound(image)):
            return leave(image, content)
        if content := vars(image).pop(_SOURCE, None):
            image.im = decoded(content, ()).im
        return original(image)
