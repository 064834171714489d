"""With its images cached, a script gets the very pixels that it would have, whatever it does with them."""

import functools
import textwrap

import pytest
import torch

from scalesweep.trainables.levers import cache_images
from support.applying import run

CODE = """
import io, os, pickle
from PIL import Image, ImageDraw, ImageFile, ImageOps
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader
def write(at, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (40 + at % 3, 50, 3), dtype=np.uint8)
    Image.fromarray(pixels).convert("L" if at % 5 == 0 else "RGB").save(paths[at])
paths, decoded = [f"{{at}}.{{'png' if at % 4 == 0 else 'jpg'}}" for at in range(32)], []
for at in range(32):
    write(at, at)
class Data(Dataset):
    def __len__(self):
        return 32
    def __getitem__(self, at):
        path = paths[at]
{item}
        return T.functional.pil_to_tensor(T.RandomCrop(8)(image)).float().mean(0).flatten()
model, result, plain = nn.Linear(64, 1), [], Image._getdecoder
optimizer, loader = torch.optim.SGD(model.parameters(), 0), DataLoader(Data(), 8, shuffle=True, num_workers={workers})
Image._getdecoder = lambda mode, name, *args: (name != "raw" and decoded.append(name)) or plain(mode, name, *args)
try:
    for epoch in range(3):
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
            result.append(x.tolist())
        if epoch == 1:
            {change}
finally:
    Image._getdecoder = plain
"""
OPEN = "image = pil_loader(path)\n"
HUGGING_FACE = "import datasets\nimage = datasets.Image().decode_example({'path': path, 'bytes': None})\n"
TURN = "(exif := Image.Exif())[274] = 6; [Image.linear_gradient('L').save(each, exif=exif) for each in paths[:2]]"
# Each with the most of the 96 reads that may still decode.
CASES = {
    "a random resized crop": (OPEN + "image = T.RandomResizedCrop(16)(image)", "pass", 0),
    "a resize before the crop": (OPEN + "image = T.Resize(20)(image)", "pass", 0),
    "a resize to a random size": (OPEN + "image = image.resize([random.randrange(10, 40)] * 2)", "pass", 0),
    "a resize without a conversion": ("image = Image.open(path).resize((20, 20))", "pass", 0),
    "bytes from elsewhere": ("image = Image.open(io.BytesIO(Path(path).read_bytes())).convert('RGB')", "pass", 0),
    "a file that changes": (OPEN, "stat = os.stat('1.jpg'); write(1, 99); os.utime('1.jpg', (stat[7], stat[8]))", 1),
    "a size that grows": (OPEN + "image = image.resize([20 + len(paths)] * 2)", "paths.append('')", 32),
    "drawing before the resize": (
        OPEN + "ImageDraw.Draw(image).line((0, 0, at, 40), 'red')\nimage = image.resize((20, 20))",
        "pass",
        0,
    ),
    "drawing that begins later": (
        OPEN + "if len(paths) > 32: image.paste(0, (0, 0, 30, 30))\nimage = image.resize((20, 20))",
        "paths.append('')",
        32,
    ),
    "the original after its file is closed": (
        "with Image.open(path) as own: image = own.convert('RGB')\nimage.paste(own.rotate(9), (5, 5))",
        "pass",
        96,
    ),
    "a step on the way that is pickled": (
        OPEN + "small = image.resize((20, 20))\nimage = Image.blend(small, pickle.loads(pickle.dumps(image)).crop("
        "(0, 0, 20, 20)), 0.5)",
        "pass",
        96,
    ),
    "a draft": (
        "image = Image.open(path)\nimage.draft('RGB', (20, 20))\nimage = image.convert('L').resize((9, 9))",
        "pass",
        96,
    ),
    "a thumbnail": (OPEN + "image.thumbnail((20, 20))", "pass", 0),
    "a thumbnail of the original": (
        "(image := Image.open(path)).convert('RGB')\nimage.thumbnail((12, 12))",
        "pass",
        96,
    ),
    "Hugging Face's decoding": (HUGGING_FACE + "image = T.Resize(20)(image.convert('RGB'))", "write(1, 99)", 1),
    "that, and a thumbnail": (HUGGING_FACE + "image.convert('RGB')\nimage.thumbnail((12, 12))", "pass", 96),
    "that, of files that become turned": (HUGGING_FACE + "image = image.convert('RGB')", TURN, 2),
    "that, of a file that is cut short": (
        f"try:\n{textwrap.indent(HUGGING_FACE, ' ')}except OSError: image = Image.new('L', (9, 9))\n"
        "image = image.convert('RGB')",
        "os.truncate('1.jpg', 900)",
        1,
    ),
    "its orientation": (OPEN + "image = ImageOps.exif_transpose(image)", "pass", 0),
}


def both(item, change="pass", workers=0):
    code = CODE.format(item=textwrap.indent(item, " " * 8), change=change, workers=workers)
    plain, cached = run(code), run(code, {"cache_images": True})
    assert cached.result == plain.result
    return cached


@pytest.mark.parametrize("name", CASES)
def test_the_pixels_are_the_same_with(name):
    item, change, most = CASES[name]
    cached = both(item, change)
    assert cached.share("cache_images") == 1 and len(cached.variables["decoded"]) <= most


def test_an_orientation_behind_a_pngs_pixels_is_still_found():
    late = """
        from PIL import PngImagePlugin
        (exif := Image.Exif())[274] = 6
        PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", exif.tobytes()[6:])
        content = Path("4.png").read_bytes()
        path = path if at else "late.png"
        Path("late.png").write_bytes(content[:-12] + chunk.getvalue() + content[-12:]) if not at else None
    """
    item = textwrap.dedent(late) + HUGGING_FACE + "assert at or image.height == 50\nimage = image.convert('RGB')"
    assert both(item).share("cache_images") == 1


def test_workers_get_the_same_pixels():
    assert both(OPEN, workers=2).share("cache_images") == 1


def test_what_does_not_fit_is_decoded_as_before(monkeypatch):
    monkeypatch.setattr(cache_images.limits, "memory", lambda: (250_000, 2**40))
    assert 24 < len(both(OPEN).variables["decoded"]) < 72


READERS = {"imread": "cv2.imread(path)", "imdecode": "cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)"}


@pytest.mark.parametrize("name", READERS)
def test_opencv_is_served_too(monkeypatch, name):
    import cv2

    calls, plain = [], getattr(cv2, name)
    monkeypatch.setattr(cv2, name, functools.wraps(plain)(lambda *args: calls.append(1) or plain(*args)))
    both(f"import cv2\nimage = {READERS[name]}\nimage[:at] = 0\nimage = Image.fromarray(image)", "write(1, 99)")
    assert len(calls) == 96 + 1


TORCHVISION = {
    "a path": "tv.decode_image(path, tv.ImageReadMode.RGB)",
    "its older name": "tv.read_image(path)",
    "bytes": "(tv.decode_png if 'png' in path else tv.decode_jpeg)(read_file(path))",
}


def reading_with_torchvision(name):
    item = f"image = {TORCHVISION[name]}\nimage[:, :at] = image.stride(1)\nimage = T.ToPILImage()(image)"
    code = CODE.format(item=textwrap.indent(item, " " * 8), change="write(1, 99)", workers=0)
    return "import torchvision.io as tv\nfrom torchvision.io import read_file\n" + code


@pytest.mark.parametrize("name", TORCHVISION)
def test_and_torchvision_given(monkeypatch, name):
    import torchvision  # noqa: F401

    calls = []
    for each in ("decode_image", "decode_jpeg", "decode_png"):
        plain = getattr(torch.ops.image, each)._op
        counted = functools.wraps(plain)(lambda *args, plain=plain: calls.append(1) or plain(*args))
        monkeypatch.setattr(getattr(torch.ops.image, each), "_op", counted)
    code = reading_with_torchvision(name)
    assert run(code, {"cache_images": True}).result == run(code).result and len(calls) == 96 + 1


@pytest.mark.parametrize("other", [{"workers": 2}, {"cache": "host"}])
@pytest.mark.parametrize(
    "item",
    [
        OPEN,
        *(f"image = Image.fromarray({each})" for each in READERS.values()),
        f"image = T.ToPILImage()({TORCHVISION['a path']})",
    ],
    ids=["Pillow", *READERS, "torchvision"],
)
def test_it_acts_beside_another_lever_on_the_loader(item, other):
    code = CODE.format(item=textwrap.indent(item, " " * 8), change="pass", workers=0).replace(
        "RandomCrop", "CenterCrop"
    )
    code = "import cv2, torchvision.io as tv\n" + code.replace('(name != "raw" and decoded.append(name)) or ', "")
    ran = run(code, other | {"cache_images": True})
    assert ran.result == run(code).result and ran.share(*other) == 1, ran.why(*other)


@pytest.mark.parametrize("settings", [{"cache_images": True}, {"workers": 2}])
def test_the_compilers_still_know_its_operators(settings):
    code = reading_with_torchvision(next(iter(TORCHVISION))).replace("RandomCrop", "CenterCrop")
    code = code.replace(
        "        image = T.ToPIL", "        at or {**torch.export.default_decompositions()}\n        image = T.ToPIL"
    )
    ran = run(code + "\ntorch.jit.script(tv.decode_png)", settings)
    assert ran.share(*settings) > 0.6 and len(ran.result) == len(run(code).result), ran.why(*settings)


@pytest.mark.parametrize("settings", [{"workers": 2}, {"cache": "host"}])
@pytest.mark.parametrize("name", TORCHVISION)
def test_the_other_data_levers_see_the_files_that_torchvision_reads(name, settings):
    code = reading_with_torchvision(name).replace("RandomCrop", "CenterCrop")
    levered = run(code, settings)
    assert levered.result == run(code).result and levered.share(*settings) > 0.6, levered.why(*settings)


def test_a_scripts_own_reader_in_the_place_of_opencvs_still_runs(monkeypatch):
    import cv2
    import numpy as np

    monkeypatch.setattr(
        cv2, "imread", lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1) // np.random.randint(1, 9)
    )
    assert both("import cv2\nimage = Image.fromarray(cv2.imread(path))").share("cache_images") == 1


def test_it_steps_aside_where_nothing_is_decoded():
    assert "decodes no" in both("image = Image.new('L', (9, 9), at)").why("cache_images")
