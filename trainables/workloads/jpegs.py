"""An ImageFolder with the usual training transform: the user's own, or a seeded one that is written once."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image
from torchvision import datasets, transforms

_CLASSES = 10
_PICTURES = 256


def image_folder(folder: str | None, images: int, size: int) -> datasets.ImageFolder:
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    return datasets.ImageFolder(Path(folder).expanduser() if folder else _generated(images), transform)


def _generated(images: int) -> Path:
    """Files past the first few hundred are hard links: they cost a real decode, but no disk space or disk reads."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "scalesweep")
    folder, draft = cache / f"jpegs-{images}", cache / f"jpegs-{images}.draft"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "jpegs.lock"):
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            paths = [draft / f"class{number % _CLASSES}" / f"{number}.jpg" for number in range(images)]
            for number, path in enumerate(paths):
                if number < _CLASSES:
                    path.parent.mkdir(parents=True)
                if number < _PICTURES:
                    path.write_bytes(_picture(number))
                else:
                    path.hardlink_to(paths[number % _PICTURES])
            draft.rename(folder)
    return folder


def _picture(seed: int) -> bytes:
    """Smooth colour with grain: 500 by 375 pixels and about 100 kB, like a photograph in ImageNet."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((500, 375))
    grainy = np.asarray(smooth) + random.integers(-24, 25, size=(375, 500, 1))
    encoded = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=92)
    return encoded.getvalue()
