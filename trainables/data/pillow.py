"""Serves kept images in place of Pillow's decoding, converting and resizing, and notes those that are to be kept."""

import hashlib
from typing import Any

from PIL import Image, ImageFile

from scalesweep.trainables.data import undecoded
from scalesweep.trainables.data.images import Pixels, Store, is_plain
from scalesweep.trainables.data.undecoded import Pending
from scalesweep.trainables.hooks.patcher import Function, Patches

_NOTE = "_scalesweep_note"  # on an image that is noted
_UNTOUCHED = Pixels((), (), None)


def _source(image: Any) -> tuple[Any, bytes] | None:
    if (content := undecoded.content_of(image)) is None:
        return None
    return (getattr(image.fp, "name", None), hashlib.sha1(content).digest(), ImageFile.LOAD_TRUNCATED_IMAGES), content


def serve(store: Store, patches: Patches) -> None:
    def after(image: Any, content: bytes, pixels: Pixels, done: int) -> Any:
        mode, size = pixels.forms[done - 1]
        if done < len(pixels.steps):
            return Pending.of(image, mode, size, content, pixels.steps[:done], pixels)
        made = Image.frombytes(mode, size, store.content(pixels))
        made.info = image.info.copy()
        return made

    def stepping(name: str) -> Function:
        def step(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
            asked, known = (name, args, kwargs), None
            if not is_plain((*args, *kwargs.values())):
                return original(image, *args, **kwargs)
            if type(image) is Pending:
                content, done, pixels = image.way
                if pixels.steps[len(done)] == asked:
                    return after(image, content, pixels, len(done) + 1)
            elif (known := _source(image)) and (kept := store.kept.get(known[0])) and kept.steps[:1] == (asked,):
                undecoded.leave(image, known[1])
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
            if is_unchanged and is_steady and made.mode in undecoded.MODES and made.info == info:
                noted[key] = Pixels((*before.steps, asked), (*before.forms, (made.mode, made.size)), made.tobytes())
                setattr(made, _NOTE, (key, noted[key]))
            return made

        return step

    for name in ("convert", "resize"):
        patches.around(Image.Image, name)(stepping(name))
    undecoded.allow(patches, lambda image: store.noted is not None or (_source(image) or [None])[0] in store.kept)
