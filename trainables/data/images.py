"""Decoded images, kept below the script's own code, so that all its augmentation still runs.

An image is known by its file's name and bytes, and by the conversion and resizing that were done to it. Those are pure
functions, so a kept result is the very one that the script would get.
"""

import hashlib
import io
import mmap
from pathlib import Path
from typing import Any, NamedTuple, cast

from scalesweep.trainables.hooks.patcher import Function, Patches

_MODES = ("RGB", "RGBA", "L")
_SOURCE, _NOTE = "_scalesweep_source", "_scalesweep_note"  # on an image that was left undecoded; on one that is noted

Step = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method, and its arguments


class Pixels(NamedTuple):
    steps: tuple[Step, ...]
    forms: tuple[Any, ...]  # the mode and size after each step; of an array, its type and shape
    content: Any  # bytes, or their arena's number and their slice of it


_UNTOUCHED = Pixels((), (), None)


class Store:
    def __init__(self) -> None:
        self.kept: dict[Any, Pixels] = {}
        self.arenas: list[mmap.mmap] = []  # shared with the workers that fill them
        self.noted: dict[Any, Pixels] | None = None  # in such a worker
        self.resizes = True  # or their sizes are a matter of chance

    def content(self, pixels: Pixels) -> memoryview:
        arena, place = pixels.content
        return memoryview(self.arenas[arena])[place]


def _is_plain(arguments: Any) -> bool:
    if isinstance(arguments, tuple | list):
        return all(map(_is_plain, arguments))
    return arguments is None or isinstance(arguments, int | float | str)


def serve_pillow(store: Store, files: Any, patches: Patches) -> None:
    pil = files.Image

    def source(image: Any) -> tuple[Any, bytes] | None:
        """Of an image that has been opened and not yet decoded."""
        if not isinstance(image, files.ImageFile) or not image.tile or image.format not in ("JPEG", "PNG"):
            return None
        file: Any = getattr(image, "fp", None)
        if image.mode not in _MODES or "transparency" in image.info or getattr(image, "is_animated", False):
            return None
        if type(file) not in (io.BufferedReader, io.BytesIO) or file.closed or not file.seekable():
            return None
        if image.decoderconfig and image.format == "JPEG":  # a draft
            return None
        at = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(at)
        return (getattr(file, "name", None), hashlib.sha1(content).digest(), files.LOAD_TRUNCATED_IMAGES), content

    def decoded(content: bytes, steps: tuple[Step, ...]) -> Any:
        (image := pil.open(io.BytesIO(content))).load()
        for name, args, kwargs in steps:
            image = getattr(image, name)(*args, **kwargs)
        return image

    class Pending(pil.Image):  # type: ignore[name-defined]
        """A step on the way to a kept image. It is worked out only if the script does something else with it."""

        way: tuple[bytes, Pixels, int]

        def _settle(self) -> None:
            way, self.__class__ = self.__dict__.pop("way", None), pil.Image
            if way:
                cast(Any, self).im = decoded(way[0], way[1].steps[: way[2]]).im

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

    def after(image: Any, content: bytes, pixels: Pixels, done: int) -> Any:
        mode, size = pixels.forms[done - 1]
        if done == len(pixels.steps):
            made = pil.frombytes(mode, size, store.content(pixels))
        else:
            made = pil.new(mode, (0, 0))
            made._size, made.way, made.__class__ = size, (content, pixels, done), Pending
        made.info = image.info.copy()
        return made

    def leave_undecoded(image: Any, content: bytes) -> None:
        vars(image)[_SOURCE] = content
        if image._exclusive_fp:  # as decoding would have
            image.fp.close()

    def stepping(name: str) -> Function:
        def step(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
            asked, known = (name, args, kwargs), None
            if not _is_plain((*args, *kwargs.values())):
                return original(image, *args, **kwargs)
            if type(image) is Pending:
                content, pixels, done = image.way
                if pixels.steps[done] == asked:
                    return after(image, content, pixels, done + 1)
            elif (known := source(image)) and (kept := store.kept.get(known[0])) and kept.steps[:1] == (asked,):
                leave_undecoded(image, known[1])
                return after(image, known[1], kept, 1)
            if store.noted is None:
                return original(image, *args, **kwargs)
            info, noted, store.noted = dict(image.info), store.noted, None  # Pillow calls its own methods too
            try:
                made = original(image, *args, **kwargs)
            finally:
                store.noted = noted
            key, before = (known[0], _UNTOUCHED) if known else getattr(image, _NOTE, None) or (None, _UNTOUCHED)
            is_unchanged = known or (key in noted and noted[key] is before and image.tobytes() == noted[key].content)
            is_steady = store.resizes or name == "convert"
            if is_unchanged and is_steady and made.mode in _MODES and made.info == info:
                noted[key] = Pixels((*before.steps, asked), (*before.forms, (made.mode, made.size)), made.tobytes())
                setattr(made, _NOTE, (key, noted[key]))
            return made

        return step

    for name in ("convert", "resize"):
        patches.around(pil.Image, name)(stepping(name))

    @patches.around(files.ImageFile, "load")
    def load(original: Function, image: Any) -> Any:
        if (content := vars(image).pop(_SOURCE, None)) and image.tile:
            image.im, image.tile = decoded(content, ()).im, []
        return original(image)


def serve_opencv(store: Store, cv2: Any, patches: Patches) -> None:
    import numpy as np

    @patches.around(cv2, "imread")
    def read(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            path, *flags = args
            key = str(path), hashlib.sha1(Path(path).read_bytes()).digest(), repr((flags, kwargs))
        except (OSError, TypeError, ValueError):
            return original(*args, **kwargs)
        if not _is_plain((*flags, *kwargs.values())):
            return original(*args, **kwargs)
        if kept := store.kept.get(key):
            return np.frombuffer(store.content(kept), kept.forms[0]).reshape(kept.forms[1]).copy()
        made = original(*args, **kwargs)
        if store.noted is not None and made is not None:
            store.noted[key] = Pixels((), (made.dtype.str, made.shape), made.tobytes())
        return made
