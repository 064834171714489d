"""Under the data levers a script gets the very batches that it would have, whenever and wherever it changes them."""

import textwrap

import pytest
import torch

from scalesweep.trainables.data.deferred import Deferred, glimpse
from scalesweep.trainables.training import batches
from support.applying import INFINITE, PRELUDE, run

LOOP = """
class Data(Dataset):
    def __init__(self):
        self.x, self.labels = np.arange(16_000, dtype=np.float32).reshape(400, 40), list(range(400))
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, at):
        x, label = torch.tensor(self.x[at]), self.labels[at]
{item}
        return x, label
data = Data()
{setup}
loader, model, result, step = DataLoader({loader}), nn.Linear(40, 1).to(device), [], 0
optimizer = torch.optim.SGD(model.parameters(), 0)
for epoch in range(4):
    for x, labels in loader:
        model(x.to(device)).sum().backward()
        optimizer.step()
        result.append((x.sum(1).tolist(), labels.tolist()))
        if (step := step + 1) == 13:
{change}
result.append(torch.rand(1).item())
"""
LEVERS = [{"cache": "host"}, {"workers": 2}, {"workers": 2, "persistent_workers": True}]
each_lever = pytest.mark.parametrize("settings", LEVERS, ids=["cache", "workers", "persistent"])


def loop(item="", setup="", change="pass", loader="data, 40, shuffle=True"):
    return LOOP.format(
        item=textwrap.indent(item, " " * 8), setup=setup, change=textwrap.indent(change, " " * 12), loader=loader
    )


CHANGES = {
    "a row of an array": loop(change="data.x[::3, 7] = 0"),
    "a label in a list": loop(change="data.labels[::2] = [0] * 200"),
    "a tensor through numpy": loop("x = x + shift[at]", "shift = torch.zeros(400, 40)", "shift.numpy()[::2] = 1"),
    "another sample's row": loop("x = x + self.x[399 - at, 0]", change="data.x[:200:9] = 0"),
    "a global": loop("x = x * BY", "BY = 1", "BY = 2"),
    "a nested object": loop("x = x * cfg.a['b'][0]", "class cfg: a = {'b': [1]}", "cfg.a['b'][0] = 2"),
    "Hydra's settings": loop(
        "x = x * cfg.data.by",
        "from omegaconf import OmegaConf\ncfg = OmegaConf.create({'data': {'by': '${all.by}'}, 'all': {'by': 1}})",
        "cfg.all.by = 2",
    ),
    "a global, beside a logger": loop(
        "x = x * BY if at >= 0 else logger.info(at)", "from loguru import logger\nBY = 1", "BY = 2"
    ),
    "a closure": loop("x = self.f(x)", "by = [1]\ndata.f = (lambda by: lambda x: x * by[0])(by)", "by[0] = 2"),
    "a record in a list": loop(
        "label = rows[at]['y']", "rows = [{'y': 0} for _ in range(400)]", "for row in rows[::5]: row['y'] = 1"
    ),
    "a file": loop(
        "label = int(Path('label').read_text())", "Path('label').write_text('1')", "Path('label').write_text('22')"
    ),
    "a file that appears": loop("label = int(Path('fix').exists())", change="Path('fix').touch()"),
    "a data frame": loop(
        "label = int(df.y[at])", "import pandas\ndf = pandas.DataFrame({'y': range(400)})", "df.loc[:99, 'y'] = 0"
    ),
    "a subset": loop(change="data.x[::3, 7] = 0", loader="Subset(data, list(range(399, 79, -1))), 32, shuffle=True"),
    "a weak reference": loop(
        "x = x * ref().by", "import weakref\nclass C: by = 1\nc = C()\nref = weakref.ref(c)", "c.by = 2"
    ),
    "its class": loop(
        setup="class Twice(Data):\n    def __getitem__(self, at): return 2 * super().__getitem__(at)[0], 0",
        change="data.__class__ = Twice",
    ),
    "a file that keeps its size and time": loop(
        "label = int(Path('label').read_text() or 0)",
        "import os\nPath('label').write_text('1')\nos.utime('label', (0, 0))",
        "Path('label').write_text('2')\nos.utime('label', (0, 0))",
    ),
    "the batch size": loop(change="loader.batch_sampler.batch_size = 20"),
    "its own collate function": loop(
        setup="BY = 1\ncollate = lambda rows: (BY * torch.stack([x for x, _ in rows]).cumsum(0), torch.zeros(1))",
        change="BY = 2",
        loader="data, 40, collate_fn=collate",
    ),
}
COSTLY = {
    "another collate function": loop(change="loader.collate_fn = lambda rows: (rows[0][0][None], torch.zeros(1))"),
    "a write to a batch that is the dataset's memory": loop(
        "x, label = table[at], torch.zeros(1)",
        "table = torch.ones(10, 2, 40)\ndel data.labels[10:]",
        "x *= 2",
        "data, None",
    ),
    "a collate function that writes to its samples": loop(
        "x = table[at]",
        "table = torch.ones(400, 40)\n"
        "collate = lambda rows: (torch.stack([x.mul_(2) for x, _ in rows]), torch.zeros(1))",
        loader="data, 40, collate_fn=collate",
    ),
}


def same(code, settings, device="cpu"):
    plain, levered = run(code, None, device), run(code, settings, device)
    assert levered.result == plain.result
    return levered


@each_lever
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_arrives_at_the_next(name, settings):
    levered, axis = same(CHANGES[name], settings), next(iter(settings))
    assert levered.share(axis) > 0.8, levered.why(axis)


@each_lever
@pytest.mark.parametrize("name", COSTLY)
def test_the_batches_stay_the_same_where_a_lever_may_have_to_step_aside(name, settings):
    same(COSTLY[name], settings)


@pytest.mark.parametrize("settings", [{"cache": "host"}, {"workers": 2}, {"persistent_workers": True}])
@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize("change", ["data.x[::3, 7] = 0", "BY = 2"])
def test_the_scripts_own_workers_see_a_change_at_the_next_epoch_or_never(change, persists, settings):
    code = loop("x = x * BY", "BY = 1", change, f"data, 40, shuffle=True, num_workers=1, persistent_workers={persists}")
    assert same(code, settings).share(*settings) == (0 if persists and "persistent_workers" in settings else 1)


@each_lever
@pytest.mark.parametrize(
    ("setup", "item"),
    [
        ("data.seen = []", "self.seen.append(at)\nlabel = len(self.seen)"),
        ("count = itertools.count()", "label = next(count)"),
        ("visits = np.zeros((400, 20))", "visits[at] += 1\nlabel = visits[at, 0]"),
        ("rng = random.Random(0)", "label = rng.random() if at == 333 else 0.0"),
        ("stream = (n for n in range(9999))", "label = next(stream)"),
    ],
    ids=["a list", "a counter", "an array", "a rare draw", "a generator"],
)
def test_a_dataset_that_keeps_records_is_read_as_it_is(setup, item, settings):
    assert same(loop(item, setup), settings).why(next(iter(settings)))


def test_a_rare_draw_from_a_new_generator_is_not_frozen():
    item = "(own := torch.Generator()).seed()\nlabel = torch.rand((), generator=own).item() if at == 333 else 0.0"
    levered = run(loop(item), {"cache": "host"})
    assert len({label for _, labels in levered.result[:-1] for label in labels}) == 5 and "twice" in levered.why(
        "cache"
    )


@pytest.mark.parametrize("settings", [{"cache": "host"}, {"persistent_workers": True}])
@pytest.mark.parametrize("seed", ["torch.initial_seed()", "torch.utils.data.get_worker_info().seed"])
def test_so_is_one_that_augments_by_its_workers_seed(seed, settings):
    same(loop(f"label = random.Random({seed} + at).random()", loader="data, 40, num_workers=1"), settings)


def test_but_a_function_that_seeds_the_workers_does_not_stand_in_the_way():
    loader = "data, 40, num_workers=1, worker_init_fn=lambda _: random.seed(torch.initial_seed())"
    assert same(loop(loader=loader), {"persistent_workers": True}).share("persistent_workers") == 1


def test_new_workers_do_not_repeat_opencvs_noise():
    levered = run(loop("label = cv2.randu(np.zeros(1), 0, 1).item()", "import cv2"), {"workers": 2})
    assert len({label for _, labels in levered.result[:-1] for label in labels}) == 1600 and levered.share("workers")


@pytest.mark.parametrize("follows", [False, True])
def test_a_sampler_of_the_scripts_own_is_asked_for_each_batch_in_its_turn(follows):
    sampler = """
class Curriculum:
    start, epochs = 0, 0
    def __len__(self):
        return 10
    def __iter__(self):
        self.epochs += 1
        for _ in range(10):
            yield [self.start + self.epochs + random.randrange(50) for _ in range(8)]
sampler = Curriculum()"""
    code = loop(setup=sampler, change=f"sampler.start = {100 * follows}", loader="data, batch_sampler=sampler")
    assert same(code, {"workers": 2}).share("workers") == (13 / 40 if follows else 1)


def test_a_stream_that_no_trial_verified_keeps_its_loader():
    stream = "class Stream(torch.utils.data.IterableDataset):\n    __iter__ = lambda self: iter(data)"
    assert "stream" in same(loop(setup=stream, loader="Stream(), 40"), {"workers": 2}).why("workers")


def test_a_dataset_that_fails_in_a_worker_is_read_as_it_is():
    code = loop("assert not torch.utils.data.get_worker_info() or at != 7")
    assert "AssertionError" in same(code, {"workers": 2}).why("workers")


@each_lever
def test_the_datasets_own_error_is_raised_as_it_is(settings):
    with pytest.raises(ZeroDivisionError):
        run(loop("1 / (at - 300)"), settings)


@pytest.mark.parametrize(
    "item", ["x = x[: 40 - at % 2]", "label = {'name': str(at), 'y': label}"], ids=["shapes", "text"]
)
def test_any_sample_can_be_held(item):
    code = loop(item, loader="data, 1").replace("model(x.to(device))", "model.weight")
    assert same(code.replace("labels.tolist()", "repr(labels)"), {"cache": "host"}).share("cache") == 1


def test_the_script_may_write_to_a_cached_batch():
    same(loop(change="x.zero_()"), {"cache": "host"})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [{"cache": "device"}, {"data": "device"}, {"data": "pinned"}])
def test_a_dataset_on_the_card_still_gives_batches_on_the_host(settings, device):
    code = loop(
        change="x.numpy()[:] += 1\nresult.append((x.to(device).sum().item(), x.device, torch.tensor(labels).tolist()))"
    )
    assert same(code, settings, device).share(*settings) == 1


def test_deferred_rows_are_fetched_once_and_only_for_their_values():
    rows, fetches = torch.arange(6.0).view(2, 3), []
    deferred = Deferred.of(rows.shape, rows.dtype, rows.clone, lambda: fetches.append(1))
    assert (len(deferred), deferred.size(1), deferred.device.type, fetches) == (2, 3, "cpu", [])
    deferred.numpy()[0] = 7
    deferred[1] += 1
    assert torch.cat([deferred, rows]).sum() == 21 + 15 + 15 and torch.autograd.Variable(deferred)[0, 0] == 7
    assert fetches == [1]


@pytest.mark.parametrize("noise", [False, True])
def test_a_validation_that_comes_again_is_cached_unless_it_is_random(noise):
    code = loop("x = x + (torch.rand(()) if self is not data and NOISE else 0)", f"held_out, NOISE = Data(), {noise}")
    code = code.replace(
        "    for x, labels in",
        "    result.append(type(rest := iter(DataLoader(held_out, 99))).__name__)\n"
        "    result.append([x.sum().item() for x, _ in rest])\n    for x, labels in",
    )
    plain, cached = run(code).result, run(code, {"cache": "host"}).result
    assert [each for each in cached if not isinstance(each, str)] == [
        each for each in plain if not isinstance(each, str)
    ]
    assert cached.count("Feed") == (0 if noise else 4)


@pytest.mark.parametrize("settings", LEVERS[:2], ids=["cache", "workers"])
@pytest.mark.parametrize("view", ["np.asarray", "torch.from_numpy"])
def test_a_view_of_a_writable_memory_map_is_never_written_to(view, settings):
    setup = f"data.x.tofile('x.bin')\ndata.x = {view}(np.memmap('x.bin', np.float32, 'r+', shape=(400, 40)))"
    code = loop(setup=setup).replace("torch.tensor(self.x[at])", "torch.as_tensor(self.x[at]).clone()")
    assert same(code + "result.append(Path('x.bin').read_bytes())", settings).share(*settings) == 1


def test_samples_that_are_read_through_a_descriptor_are_not_cached():
    setup = "import os\ndata.x.tofile('x.bin')\nfile = os.open('x.bin', os.O_RDWR)"
    code = loop("x = x + os.pread(file, 160, 160 * at)[2]", setup, "os.pwrite(file, bytes(64_000), 0)")
    assert "a library reads" in same(code, {"cache": "host"}).why("cache")


# How a file is written, and how it is read.
FORMATS = {
    "safetensors": (
        "safetensors.torch.save_file({'x': torch.ones(1) * by}, 'new')",
        "safetensors.torch.load_file('f')",
    ),
    "h5py": ("with h5py.File('new', 'w') as file: file['x'] = [by]", "h5py.File('f')"),
    "a map": ("safetensors.numpy.save_file({'x': np.ones(1) * by}, 'new')", "safetensors.numpy.load_file('f')"),
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, each) for name in ("safetensors", "h5py") for each in LEVERS[:2]), ("a map", LEVERS[0])],
)
def test_a_change_to_a_file_that_a_library_opens_arrives(name, settings):
    write, read = FORMATS[name]
    setup = "import h5py, safetensors.numpy, safetensors.torch, time\n"
    setup += f"def write(by):\n    {write}\n    Path('new').replace('f')"
    levered = same(loop(f"label = int({read}['x'][0])", f"{setup}\nwrite(1)", "time.sleep(0.3), write(2)"), settings)
    is_seen = name == "safetensors" or "workers" in settings
    assert levered.share(*settings) > 0.8 if is_seen else "a library reads" in levered.why("cache")


def test_a_context_manager_that_decorates_the_reading_is_no_generator_of_the_datasets():
    setup = "import contextlib\n@contextlib.contextmanager\ndef quiet():\n    yield\ntwice = quiet()(lambda x: 2 * x)"
    assert same(loop("x = twice(x)", setup), {"cache": "host"}).share("cache") == 1


def test_a_read_that_does_not_come_again_is_not_the_datasets():
    setup = "import os, select\nstray, end = os.pipe()\nos.write(end, bytes(2000))"
    code = loop("if select.select([stray], [], [], 0)[0]: os.read(stray, 2000)", setup)
    assert same(code, {"cache": "host"}).share("cache") == 1


def test_labels_that_python_hashes_alike_are_told_apart():
    same(loop(setup="data.labels[:] = [-1] * 400", change="data.labels[:] = [-2] * 400"), {"cache": "host"})


def test_samples_whose_parts_point_back_at_them_are_cached():
    setup = "class Graph:\n    def __init__(self, x): self.x, self.store = x, {'parent': self}"
    collate = "lambda graphs: (torch.stack([each.x for each in graphs]), torch.ones(1))"
    code = loop("return Graph(x)", setup, loader=f"data, 40, collate_fn={collate}")
    code = code.replace("class Graph:", "import __main__\nclass Graph:\n    __module__ = '__main__'")
    code = code.replace("\nloader, model", "\n__main__.Graph = Graph\nloader, model")
    cached = run(code, {"cache": "host"})
    assert cached.result == run(code).result and cached.share("cache") == 1


HUGGING_FACE = """
import datasets, transformers
tokenizer = transformers.BertTokenizer(vocab={{each: at for at, each in enumerate(["[PAD]", "[UNK]", *"abcd"])}})
rows, BY, registry = [{{"text": "a b e " * (at % 5), "y": at}} for at in range(64)], [1], transformers.MODEL_MAPPING
data = datasets.Dataset.from_list(rows).with_transform(lambda rows: rows | {{"y": [BY[0] * y for y in rows["y"]]}})
def collate(rows):
    ids = tokenizer([each["text"] for each in rows], padding=True, return_tensors="pt").input_ids
    return ids * (registry is not None), [each["y"] for each in rows]
loader, model, result = DataLoader(data, 8, shuffle=True, collate_fn=collate), nn.Linear(1, 1), []
optimizer = torch.optim.SGD(model.parameters(), 0)
for epoch in range(3):
    for ids, labels in loader:
        model(ids[..., None].float()).sum().backward()
        optimizer.step()
        result.append((ids.tolist(), labels))
        if len(result) == 11:
            {}
"""


@pytest.mark.parametrize("settings", LEVERS[:2], ids=["cache", "workers"])
@pytest.mark.parametrize(
    "change", ["BY[0] = 2", "data.reset_format()", "tokenizer.padding_side = 'left'", "tokenizer.add_tokens('e')"]
)
def test_hugging_faces_tables_and_tokenizers_are_served_and_watched(change, settings):
    plain, levered = (run(HUGGING_FACE.format(change), each) for each in (None, settings))
    assert levered.result == plain.result and levered.share(axis := next(iter(settings))) > 0.7, levered.why(axis)


def test_a_verification_reads_deferred_rows_without_moving_the_cache():
    rows, fetches = torch.arange(6.0).view(2, 3), []
    deferred = Deferred.of(rows.shape, rows.dtype, rows.clone, lambda: fetches.append(1))
    assert batches.checksums(glimpse(deferred), 2) == batches.checksums(rows, 2)
    assert not fetches and deferred.on_host is None


@pytest.mark.gpu
def test_a_verified_trial_keeps_its_dataset_on_the_card(script):
    code = loop(change="assert type(x) is not torch.Tensor").replace("range(4)", "range(9999)")
    code = PRELUDE + "device = 'cuda'\n" + code.replace("result.append((x.sum(1).tolist(), labels.tolist()))", "")
    outcome = script(code, job={"steps": 20, "guarded": True}, cache="device")
    assert outcome.figures["cache"] == "device" and outcome.figures["samples_per_s"]


def test_a_verification_sees_the_values_inside_a_batch_of_graphs():
    geometric = pytest.importorskip("torch_geometric.data")
    one, other = (geometric.Batch.from_data_list([geometric.Data(x=torch.full((3, 2), at))] * 2) for at in (1.0, 2.0))
    assert batches.checksums(one, 2) == batches.checksums(one.clone(), 2) != batches.checksums(other, 2)


ENDLESS = INFINITE.format(at_once="super().__iter__()") + "DataLoader = Infinite"


@each_lever
@pytest.mark.parametrize("workers", [0, 1])
def test_epochs_that_are_cut_from_one_endless_pass_get_the_same_batches(settings, workers):
    same(loop(setup=ENDLESS, change="data.x[::3, 7] = 0", loader=f"data, 40, True, num_workers={workers}"), settings)


ALBUMENTATIONS = """
import albumentations as A
class Shift(A.ImageOnlyTransform):
    def get_params(self): return {{"by": self.py_random.random() + self.random_generator.random()}}
    def apply(self, image, by, **_): return image * 0 + by
one, other = (A.Compose([A.OneOf([Shift(p=1)], p=1)], seed={seed}) for _ in range(2))
def shift(transform): return float(transform(image=np.ones((1, 1)))["image"][0, 0])
shift(one), shift(other)
"""


def augmented(settings, item="x = x * 0 + shift(one)", seed=None, more="", **parts):
    ran = run(loop(item, ALBUMENTATIONS.format(seed=seed) + more, **parts), settings)
    return ran, [each for sums, _ in ran.result[:-1] for each in sums]


@each_lever
@pytest.mark.parametrize("before", ["", "random.seed(0), np.random.seed(0)\n"], ids=["alone", "after a global seed"])
def test_albumentations_gets_workers_that_repeat_no_draw_and_no_cache(before, settings):
    ran, drawn = augmented(settings, before + "x = x * 0 + shift(one)")
    assert ran.share(next(iter(settings))) == ("workers" in settings), ran.why("workers")
    assert len(set(drawn)) > 0.99 * len(drawn) == 0.99 * 1600 and sum(drawn) / 1600 == pytest.approx(40, abs=3)


def test_its_transforms_that_were_put_in_step_stay_so():
    more = "for each in one, other: each.set_random_state(np.random.default_rng(0), random.Random(0))"
    ran, drawn = augmented({"workers": 2}, "x = x * 0 + shift(one) - shift(other) + 1", more=more)
    assert ran.share("workers") == 1 and set(drawn) == {40}


@pytest.mark.parametrize(
    "parts",
    [
        {"seed": 1},
        {"item": "one.set_random_seed(at)\nx = x * shift(one)"},
        {"item": "(t := Shift(p=1)).set_random_state(np.random.default_rng(at), random.Random(at))\nx *= shift(t)"},
        {
            "more": "one.set_random_state(np.random.default_rng(0), random.Random(0))",
            "loader": "data, 40, num_workers=1",
        },
    ],
    ids=["a seed", "a seed for each sample", "generators for each sample", "workers of its own"],
)
def test_and_it_keeps_the_very_draws_that_the_script_has_fixed(parts):
    assert augmented({"workers": 2}, **parts)[1] == augmented(None, **parts)[1]


def test_a_change_to_its_transforms_is_seen_at_the_next_batch():
    ran, drawn = augmented({"workers": 2}, change="one.transforms[0].p = 0")
    assert ran.share("workers") == 1 and 40 not in drawn[: 13 * 40] and set(drawn[13 * 40 :]) == {40}
