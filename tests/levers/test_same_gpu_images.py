"""Images that the card works out are the script's own crops of its own files, to under one level of 255."""

import io
import random
import textwrap

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageEnhance
from torchvision.transforms.functional import pil_to_tensor

from scalesweep.trainables import levers
from scalesweep.trainables.data import drawing, orders
from support.applying import DEVICES, PRELUDE, run

FILES = """
import io, os
from PIL import Image, ImageDraw, ImageEnhance
from torchvision import transforms as T, tv_tensors
from torchvision.transforms import v2
from torchvision.datasets.folder import pil_loader
for at in range(24):
    coarse = np.random.default_rng(at).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    image = np.array(Image.fromarray(coarse).resize((200 + at, 160), Image.BICUBIC), float)
    image = Image.fromarray((image + np.random.default_rng(at).normal(0, 18, image.shape)).clip(0, 255).astype("u1"))
    image.convert("L" if at % 5 == 0 else "RGB").save(f"{at}.jpg", quality=90, progressive=at == 8, subsampling=at % 3)
"""
CODE = """
{before}
class Data(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, at):
        image = pil_loader(f"{{at}}.jpg")
{item}
        return x, at
model, result = nn.Conv2d(3, 1, 1).to(device), []
loader = DataLoader(Data(), 8, shuffle=True, num_workers=2, pin_memory=device == "cuda", {options})
optimizer = torch.optim.SGD(model.parameters(), 0)
for epoch in range(2):
    for x, at in loader:
        assert x.is_cpu
        model({moved}.float()).sum().backward()
        optimizer.step()
        result.append((x.cpu().clone(), at.tolist()))
"""
CROP = "T.RandomResizedCrop(64), T.RandomHorizontalFlip()"
NORMAL = "T.Normalize([0.4, 0.5, 0.6], [0.25])"
V2_CROP = "v2.RandomResizedCrop(64), v2.RandomHorizontalFlip()"
V2_FLOAT = "v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.25] * 3)"


def composed(transforms):
    return f"x = T.Compose([{transforms}])(image)"


# Each with the levels in a unit of its tensor.
KNOWN = {
    "ImageNet's training": (composed(f"{CROP}, T.ToTensor(), {NORMAL}"), 255 / 4),
    "its validation": (composed("T.Resize(72, 3), T.CenterCrop(64), T.RandomVerticalFlip(), T.PILToTensor()"), 1),
    "Pillow by hand": ("x = T.ToTensor()(image.crop((random.randrange(50), 0, 150, 99)).resize((40, 30)))", 255),
    "colours": (composed(f"{CROP}, T.ColorJitter(0.4, 0.4, 0.4), T.RandomVerticalFlip(), T.PILToTensor()"), 1),
    "scaled afterwards": (composed(f"{CROP}, T.PILToTensor(), T.ConvertImageDtype(torch.float), {NORMAL}"), 255 / 4),
    "Hugging Face's decoding": (
        "from datasets import features\n"
        "image = features.Image().decode_example({'path': f'{at}.jpg', 'bytes': None}).convert('RGB')\n"
        + composed(f"{CROP}, T.PILToTensor()"),
        1,
    ),
    "two resizes": (composed(f"T.Resize(100), {CROP}, T.ToTensor(), T.Normalize(*torch.ones(2, 3) / 2)"), 255 / 2),
    "v2 on Pillow's": (composed(f"{V2_CROP}, v2.ToImage(), {V2_FLOAT}"), 255 / 4),
    "v2 on a tensor": (composed(f"v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), {V2_CROP}, {V2_FLOAT}"), 255 / 4),
    "v2 on a pure tensor": (composed("v2.PILToTensor(), v2.Resize(72, 3), v2.CenterCrop(70), v2.RandomCrop(64)"), 1),
    "v2 on a pair": (
        f"x, at = v2.Compose([v2.ToImage(), {V2_CROP}, v2.ColorJitter(0.4, 0.4, 0.4), v2.ToPureTensor()])(image, at)",
        1,
    ),
}
UNKNOWN = {
    "hues": composed(f"{CROP}, T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.ToTensor()"),
    "a crop after the colours": composed(f"T.ColorJitter(0.4, 0.4, 0.4), {CROP}, T.ToTensor()"),
    "drawing between an enhancer's making and its use": """
enhancer = ImageEnhance.Contrast(image := image.resize((40, 30)))
image.paste("white", (0, 0, 20, 20))
x = T.ToTensor()(enhancer.enhance(0.5))""",
    "a padded crop": "x = T.ToTensor()(image.crop((-5, 0, 50, 50)))",
    "another filter": "x = T.ToTensor()(image.resize((40, 30), Image.NEAREST))",
    "drawing": "ImageDraw.Draw(image := image.resize((40, 30))).line((0, 0, at, 20), 'red')\nx = T.ToTensor()(image)",
    "erasing": composed(f"{CROP}, T.ToTensor(), T.RandomErasing(1)"),
    "writing to some": composed(f"{CROP}, T.ToTensor()") + "\nif at % 8 != 3: x[0] = 0",
    "an array": "x = torch.tensor(np.array(image.resize((40, 30)))).permute(2, 0, 1)",
    "v2 without antialiasing": composed("v2.ToImage(), v2.Resize((40, 30), antialias=False)"),
    "v2 on floats": composed(f"v2.ToImage(), {V2_FLOAT}, {V2_CROP}"),
    "v2's erasing": composed(f"v2.ToImage(), {V2_CROP}, {V2_FLOAT}, v2.RandomErasing(1, inplace=True)"),
    "v2's padded crop": composed("v2.ToImage(), v2.CenterCrop(200), v2.RandAugment()"),
    "a fill by type": composed("v2.ToImage(), v2.RandomCrop(64, 60, fill={tv_tensors.Image: 9, 'others': 0})"),
    "a dtype by type": composed(
        f"{V2_CROP}, v2.ToImage(), v2.ToDtype({{tv_tensors.Image: torch.half, 'others': None}})"
    ),
    "a transform that asks the type": """
class Own(v2.Transform):
    def transform(self, x, params): return x.flip(0) if type(x) is tv_tensors.Image else x
"""
    + composed(f"{V2_CROP}, v2.ToImage(), Own()"),
    "writing to a view": "x = v2.ToImage()(image.resize((40, 30)))\nv2.CenterCrop(9)(x).zero_()",
    "writing under a view": "x = v2.ToPureTensor()(whole := v2.ToImage()(image.resize((40, 30))))\nwhole[0] = 0",
    "writing after a copy": "x = v2.Resize((40, 30))(whole := v2.ToImage()(image))\nwhole[0] = 0",
    "wrapping like it": """
like = v2.ToImage()(image)
x = v2.RandomHorizontalFlip(1)(tv_tensors.wrap(torch.rand(3, 9, 9), like=like))
assert isinstance(x, tv_tensors.Image) and like.unsqueeze_(0).ndim == like.ndim == 4""",
    "v2 on some that are decoded": "at % 2 and image.load()\n" + composed(f"v2.ToImage(), {V2_CROP}, {V2_FLOAT}"),
    "a subclass": "x = T.ToTensor()(image.resize((40, 30))).as_subclass(tv_tensors.Mask) + 1",
}


def both(item, device="cpu", before="", options="", moved="x.to(device)", after="", **settings):
    item = textwrap.indent(item, " " * 8)
    code = FILES + CODE.format(before=before, item=item, options=options, moved=moved) + after
    plain, levered = run(code, None, device), run(code, {"gpu_images": True} | settings, device)
    assert [at for _, at in levered.result] == [at for _, at in plain.result]
    assert [(x.shape, x.dtype) for x, _ in levered.result] == [(x.shape, x.dtype) for x, _ in plain.result]
    own, found = (torch.cat([x.float() for x, _ in each.result]) for each in (plain, levered))
    return levered, (found - own).abs().mean((1, 2, 3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", KNOWN)
def test_known_transforms_run_on_the_card_from_the_scripts_own_draws(name, device):
    ran, errors = both(KNOWN[name][0], device)
    assert ran.share("gpu_images") == 1, ran.why("gpu_images")
    assert 0 < KNOWN[name][1] * errors.mean() < 1 and KNOWN[name][1] * errors.max() < 2


@pytest.mark.parametrize("device", DEVICES)
def test_beside_other_levers_and_with_the_batch_read_on_the_host(device):
    settings = {"persistent_workers": True, "cuda_graphs": True}
    ran, errors = both("x = T.ToTensor()(image.resize((40, 30)))", device, moved="(x * 1).to(device)", **settings)
    assert ran.share("gpu_images") == 1 and ran.share("cuda_graphs") > 0 and errors.mean() < 1 / 255


@pytest.mark.parametrize("keeps", ["", "\nseen.append(at)"])
@pytest.mark.parametrize("last", ["T.ToTensor()", "v2.ToImage()"])
def test_workers_that_a_lever_has_added_serve_it_too_unless_the_dataset_keeps_records(last, keeps):
    item = textwrap.indent(f"x = {last}(image.resize((40, 30))){keeps}", " " * 8)
    code = FILES + CODE.format(before="seen = []", item=item, options="", moved="x").replace("workers=2", "workers=0")
    ran = run(code, {"gpu_images": True, "workers": 2})
    assert ran.share("gpu_images") == ran.share("workers") == (not keeps), ran.why("workers")
    assert len(ran.variables["seen"]) == 48 * bool(keeps)


@pytest.mark.parametrize("name", UNKNOWN)
def test_all_else_runs_as_it_is(name):
    ran, errors = both(UNKNOWN[name])
    assert errors.max() == 0 == ran.share("gpu_images") and "no batch" in ran.why("gpu_images")


# Each leaves the batch in `x`. The first three put the samples there as they are.
COLLATES = [
    "x = torch.stack(images, 0)",
    "x = torch.zeros((len(images), *images[0].shape), dtype=torch.uint8)\nfor at in range(8): x[at].copy_(images[at])",
    "x = torch.empty(8, 3, 64, 64, dtype=torch.uint8)\nfor at in range(8): x[7 - at] = images[at]",
    "x = torch.stack(images) // 2",
    "x = torch.stack(images, 1).transpose(0, 1)",
    "x = torch.stack(images)\nx[3][:, :9] = 0",
    "x = torch.zeros(8, 3, 64, 64, dtype=torch.uint8)\nfor at in range(7): x[at] = images[at]",
    "x = torch.zeros(8, 3, 64, 64, dtype=torch.uint8)\nfor at in range(8): x[at].copy_(images[at]).add_(at == 7)",
    "x = torch.zeros(8, 3, 64, 64)\nfor at in range(8): x[at] = images[at]",
    "x = torch.zeros(8, 3, 64, 64, dtype=torch.uint8)\nv = x.numpy()\nx[1] = images[1]\nv[0] = v[1]",
]


@pytest.mark.parametrize("way", range(len(COLLATES)))
def test_a_collate_function_of_the_scripts_own_runs_as_it_is_written(way):
    body = f"images, at = zip(*rows)\n{COLLATES[way]}\nreturn x, torch.tensor(at)"
    before = "def collate(rows):\n" + textwrap.indent(body, "    ")
    ran, errors = both(KNOWN["its validation"][0], before=before, options="collate_fn=collate")
    assert errors.max() < 1 and ran.share("gpu_images") == (way < 3) == (errors.max() > 0)


@pytest.mark.parametrize("kept", ["list(images)", "types.SimpleNamespace(x=torch.stack(images))"])
def test_images_that_are_handed_over_otherwise_are_pillows(kept):
    before = f"import types\ndef collate(rows):\n    images, at = zip(*rows)\n    return {kept}, torch.tensor(at)"
    code = FILES + CODE.format(
        before=before, item=" " * 8 + KNOWN["its validation"][0], options="collate_fn=collate", moved="x"
    ).replace(
        "assert x.is_cpu", "x = torch.stack(x) if type(x) is list else x.x\n        assert type(x) is torch.Tensor"
    )
    pairs = zip(run(code).result, run(code, {"gpu_images": True}).result, strict=True)
    assert all(torch.equal(own, found) for (own, _), (found, _) in pairs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(8))
def test_any_chain_of_known_steps_gives_pillows_pixels(monkeypatch, seed, device):
    monkeypatch.setattr(drawing, "_AT_ONCE", 100_000)
    draw, noise, sources, plans, own = random.Random(seed), np.random.default_rng(seed), [], [], []
    for _ in range(9):
        image = Image.fromarray(noise.integers(60, 200, (draw.randint(1, 300), draw.randint(1, 300), 3), "u1"))
        sources.append(pil_to_tensor(image).to(device))
        plan = drawing.Plan.whole(image.size)
        for name in [*draw.choices(["crop", "resize", "transpose"], k=draw.randrange(5)), "last", "transpose"]:
            (left, right), (top, bottom) = (sorted(draw.sample(range(each + 1), 2)) for each in image.size)
            size = (31, 20) if name == "last" else (draw.randint(1, 200), draw.randint(1, 200))
            given = {"crop": [(left, top, right, bottom)], "transpose": [draw.randrange(2)]}.get(name)
            name, given = (name, given) if given else ("resize", [size, draw.choice(drawing.FILTERS)])
            plan, image = orders._KNOWN[name](plan, image, *given)[1], getattr(image, name)(*given)
        plans.append(plan), own.append(image)
    moved = drawing.drawn(sources, drawing.Plans.of(plans), [False] * 9).cpu()
    assert (moved.float() - torch.stack(list(map(pil_to_tensor, own)))).abs().max() <= 2
    colours = [tuple((draw.randrange(3), draw.uniform(0, 2)) for _ in range(draw.randrange(4))) for _ in own]
    plans = drawing.Plans.of([drawing.Plan.whole((31, 20))._replace(colours=each) for each in colours])
    found = drawing.drawn([pil_to_tensor(each).to(device) for each in own], plans, [False] * 9).cpu()
    for image, steps, pixels in zip(own, colours, found, strict=True):
        for number, factor in steps:
            image = getattr(ImageEnhance, drawing.ENHANCERS[number])(image).enhance(factor)
        assert (pixels.float() - pil_to_tensor(image)).abs().mean() < 0.05


EVALUATION = """
held_out = DataLoader(Data(), 8, shuffle={}, num_workers=1)
for _ in range(2):
    {}
    with {}:
        result += [(x.to(device).cpu(), at.tolist()) for x, at in held_out]
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "how",
    [
        (False, "", "torch.enable_grad()"),
        (True, "", "torch.inference_mode()"),
        (True, "model.eval()", "torch.enable_grad()"),
    ],
)
def test_evaluation_keeps_pillows_pixels(how, device):
    ran, errors = both(KNOWN["its validation"][0], device, after=EVALUATION.format(*how))
    assert ran.share("gpu_images") == 1 and errors[:48].max() > 0 == errors[48:].max()


def test_evaluation_keeps_the_very_values_of_v2():
    ran, errors = both(KNOWN["v2 on a tensor"][0], after=EVALUATION.format(True, "", "torch.inference_mode()"))
    assert ran.share("gpu_images") == 1 and errors[:48].max() > 0 == errors[48:].max()


def test_a_damaged_file_fails_where_the_script_expects_it():
    before = """
Path("3.jpg").write_bytes(Path("3.jpg").read_bytes()[:900])
def pil_loader(path, load=pil_loader):
    try:
        return load(path)
    except OSError:
        return load("4.jpg")
"""
    ran, errors = both(KNOWN["its validation"][0], before=before)
    assert errors.max() < 1 == ran.share("gpu_images")


@pytest.mark.parametrize(("levels", "share"), [({}, 0), ({"pixel_levels": 4}, 1)])
def test_a_decoder_that_is_further_off_needs_leave(monkeypatch, levels, share):
    monkeypatch.setattr(drawing, "_moved", lambda *given, moved=drawing._moved: (moved(*given) + 2).clamp(max=255))
    ran, errors = both(KNOWN["its validation"][0], **levels)
    assert ran.share("gpu_images") == share == (errors.max() > 0)
    assert share or "levels from Pillow's" in ran.why("gpu_images")


def test_a_kind_of_file_that_is_decoded_wrongly_never_reaches_the_training(monkeypatch):
    def decode(files, *how, plain=torchvision.io.decode_jpeg):
        is_wrong = ["progressive" in Image.open(io.BytesIO(each.numpy())).info for each in files]
        return [each.flip(0) if wrong else each for each, wrong in zip(plain(files, *how), is_wrong, strict=True)]

    monkeypatch.setattr(torchvision.io, "decode_jpeg", decode)
    monkeypatch.setattr(orders, "_AT_FIRST", 1)
    ran, errors = both(KNOWN["its validation"][0])
    assert errors.max() < 1 and "levels from Pillow's" in ran.why("gpu_images")


def test_a_repeated_colour_is_interpolated_as_pillow_does():
    """At half its size, Pillow gives the colours as the file holds them."""
    Image.fromarray(np.random.default_rng(0).integers(70, 180, (64, 64, 3), "u1")).save(file := io.BytesIO(), "JPEG")
    own, whole, half = (Image.open(io.BytesIO(file.getvalue())) for _ in range(3))
    whole.draft("YCbCr", (64, 64)), half.draft("YCbCr", (32, 32))
    repeated = Image.merge("YCbCr", [whole.split()[0], *half.resize((64, 64), Image.NEAREST).split()[1:]])
    own, repeated = (pil_to_tensor(each.convert("RGB")) for each in (own, repeated))
    plans = drawing.Plans.of([drawing.Plan.whole((64, 64))])
    sharp, mended = ((drawing.drawn([repeated], plans, [by]).float() - own).abs().mean() for by in (False, True))
    assert mended < 1 < sharp


def test_workers_that_outlive_the_lever_give_pillows_pixels(monkeypatch):
    monkeypatch.setattr(torch, "levers", levers, raising=False)
    before = "if training: (board := torch.levers.Switchboard(training)).set({'gpu_images': True})"
    code = FILES + CODE.format(
        before=before,
        item=" " * 8 + KNOWN["its validation"][0],
        options="persistent_workers=True",
        moved="(training and board.set({}) or x)",
    )
    same = [torch.equal(a, b) for (a, _), (b, _) in zip(run(code).result, run(code, {}).result, strict=True)]
    assert not same[0] and all(same[3:])


def test_a_verification_compares_the_scripts_own_pixels(script):
    code = FILES + CODE.format(before="", item=" " * 8 + KNOWN["its validation"][0], options="", moved="x")
    code = PRELUDE + "device = 'cpu'\n" + code.replace("range(2)", "range(999)")
    plain, levered = (script(code, job={"steps": 6, "guarded": True}, **more) for more in ({}, {"gpu_images": True}))
    assert levered.figures["gpu_images"] and levered.figures["batches_checksum"] == plain.figures["batches_checksum"]
