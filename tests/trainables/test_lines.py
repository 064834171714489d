"""A planted cost is found at its line, and expected work is not."""

import pytest

from scalesweep.trainables.probes.sampler import Sampler

LOOP = """
    optimizer = sgd(model)
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    """
PLAIN = "\n    model, batches = nn.Linear(4, 1), loader(4, 400_000)"
DEEP = "\n    model, batches = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30))), loader(4, 400_000)"
# Its backward pass waits, which is expected work of known length.
SLOW = """
    class Wait(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            time.sleep(0.02)
            return gradient

    class Slow(nn.Linear):
        def forward(self, x):
            return Wait.apply(super().forward(x.to(device)))

    model, batches = Slow(4, 1, device=device), loader(4, 400_000)
    """


@pytest.fixture
def profiled(script):
    def run(code, real=False, **options):
        """Where the cost is `real` work, and no sleep, the clock cannot be played."""
        code = "\n    played.stop()" * real + code
        outcome = script(
            code, probe=True, job={"profile": True}, measure={"min_seconds": 0.5 if real else 1}, **options
        )
        assert not {"probes_failed", "not_sampled"} & set(outcome.flags)
        return outcome.figures

    return run


def first(figures, kind):
    found = figures["findings"][0]
    assert found["kind"] == kind and found["code"].endswith("# cause"), figures["findings"]
    return found


def test_a_cause_of_no_known_kind_gets_its_line_its_call_and_its_bound(profiled):
    figures = profiled(SLOW + "import threading" + LOOP + "    threading.Event().wait(0.03)  # cause", real=True)
    found = first(figures, "line")
    assert (found["file"], found["gain_measured"]) == ("train.py", False) and found["call"].startswith("threading.")
    assert found["gain"] == pytest.approx(1 / (1 - found["share"]))
    assert len(figures["findings"]) == 1
    assert (
        max((row for row in figures["lines"] if row["part"] != "other"), key=lambda row: row["ms"])["part"]
        == "backward"
    )


@pytest.mark.parametrize("gpus", [1, 2])
def test_sampling_goes_on_if_its_first_steps_happen_to_be_quick(profiled, gpus):
    uneven = """\
    sampled += optimizer.param_groups[0]["lr"] == 0  # as it is once the timed window has ended
        time.sleep(0 if 0 < sampled <= 4 else 0.3)  # cause
    """
    figures = profiled(PLAIN + "\n    sampled = 0" + LOOP + uneven, gpus=gpus)
    assert first(figures, "line")["share"] > 0.6


def test_validation_that_the_samples_miss_still_has_a_line(profiled):
    validate = """\
    if step in (10, 25):
            model.eval()  # cause
            time.sleep(1)
            model.train()
    """
    first(profiled(SLOW + LOOP + validate), "validation")


VALIDATED = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            time.sleep(0.015)  # cause
            return torch.ones(4)

    def score():
        time.sleep(0.04)

    def validate():
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(Rows(), 2):
                model(batch)
        score()
        model.train()

    def validated_batches():
        while True:
            yield from loader(4, 24)
            validate()

    def step(batch):
        model(batch).mean().backward()
        optimizer.step()

    optimizer = sgd(model)
"""
LAYOUTS = {
    "after the loop": """
    while True:
        model.train()
        for batch in loader(4, 24):
            step(batch)
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(Rows(), 2):
                model(batch)
        score()
    """,
    "in the loop": """
    for number, batch in enumerate(batches, 1):
        step(batch)
        if number % 6 == 0:
            validate()
    """,
    "in a generator": """
    batches = validated_batches()
    while True:
        batch = next(batches)
        step(batch)
    """,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_validation_loads_and_scores_is_no_part_of_the_step(profiled, layout):
    figures = profiled(SLOW + VALIDATED + LAYOUTS[layout])
    first(figures, "validation")
    assert len(figures["findings"]) == 1
    assert sum(row["share"] for row in figures["lines"] if row["part"] == "backward") > 0.8


def test_loading_in_a_librarys_dataset_counts_in_the_validations_shares(profiled):
    library = """
    import torchvision
    Rows = lambda: torchvision.datasets.FakeData(12, (3, 600, 600), transform=torchvision.transforms.ToTensor())
    score = lambda: None
    """
    layout = LAYOUTS["after the loop"].replace("model(batch)", "model(torch.ones(2, 4))")
    findings = profiled(SLOW + VALIDATED + library + layout, real=True)["findings"]
    (found,) = (each for each in findings if each["kind"] == "validation")
    assert "Give its loader workers" in found["detail"] and "Rows()" in found["code"]


def test_loading_by_a_loader_that_is_not_watched_goes_to_the_line_that_fetches(profiled):
    code = """
    import torchvision
    class Own(torch.utils.data.DataLoader):
        def __iter__(self): return self._get_iterator()
    optimizer = sgd(model := nn.Linear(4, 1))
    for x, _ in Own(torchvision.datasets.FakeData(9999, (3, 600, 600), transform=torchvision.transforms.ToTensor()), 2):
        model(x[:, 0, 0, :4]).sum().backward()
        optimizer.step()
    """
    first = profiled(code, real=True)["findings"][0]
    assert first["kind"] == "loading" and "in Own(" in first["code"] and first["share"] > 0.5


def test_a_line_beside_the_validation_is_still_part_of_the_step(profiled):
    figures = profiled(SLOW + VALIDATED + LAYOUTS["in the loop"] + "    time.sleep(0.021)")
    assert {each["kind"] for each in figures["findings"]} == {"validation", "line"}


def test_expected_work_and_a_cheap_read_are_no_finding(profiled):
    figures = profiled(SLOW + LOOP + "    model.weight.sum().item()")
    assert figures["findings"] == [] and figures["synced_norms"] == 0 and figures["buckets"].count("[") == 2


def test_a_line_in_a_loaders_worker(profiled):
    code = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(0.01)  # cause
            return torch.ones(4)

    model, batches = nn.Linear(4, 1), DataLoader(Rows(), 4, num_workers=1)"""
    found = first(profiled(code + LOOP + "    time.sleep(0)"), "loading")
    assert found["share"] > 0.7 and "workers" in found["detail"]


@pytest.mark.parametrize("use", ["", "made.get()"], ids=["holds the lock", "is waited for"])
def test_a_line_in_another_thread(profiled, use):
    code = f"""
    import queue, threading{PLAIN}
    made, _ = queue.Queue(), sgd(model)  # its imports would take minutes beside the thread

    def make():
        while True:
            made.put(sum(range(10**6)))  # cause

    threading.Thread(target=make, daemon=True).start(){LOOP}    {use}"""
    first(profiled(code, real=True), "line")


def test_a_librarys_thread_is_charged_to_the_line_that_gives_it_work(profiled, tmp_path):
    (library := tmp_path / "site-packages/writer").mkdir(parents=True)
    (library / "__init__.py").write_text(
        "import queue, threading\nwork = queue.Queue()\n"
        "def serve():\n    while True:\n        sum(range(work.get()))\n"
        "def log():\n    sum(range(10**5))\n    work.put(10**6)\n"
        "threading.Thread(target=serve, daemon=True).start()"
    )
    code = "\n    sys.path.append('site-packages')\n    import writer" + PLAIN + LOOP + "    writer.log()  # cause"
    first(profiled(code, real=True), "line")


def test_a_thread_that_sleeps_is_no_cause(profiled):
    code = SLOW + "import threading\n    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()"
    assert profiled(code + LOOP)["findings"] == []


def test_a_line_on_the_one_rank_that_holds_up_the_others(profiled):
    code = SLOW + LOOP + "    time.sleep(0.04 * dist.get_rank())  # cause"
    found = first(profiled(code, gpus=2), "line")
    assert found["rank"] == 1 and "holds up the others" in found["detail"]


def test_a_forward_pass_that_loops_over_its_samples(profiled):
    code = """
    class OneByOne(nn.Linear):
        def forward(self, x):
            return torch.stack([(row * self.weight).sum() for row in x])  # cause

    model, batches = OneByOne(4, 1), DataLoader([torch.rand(400, 4)] * 10**5, None)"""
    first(profiled(code + LOOP, real=True), "loop")


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("anomaly", DEEP + "\n    torch.autograd.set_detect_anomaly(True)  # cause" + LOOP),
        ("collection", PLAIN + LOOP + "    gc.collect()  # cause"),
        (
            "rows",
            """
    model = nn.Linear(4, 1)
    model.register_forward_pre_hook(lambda _, given: given[0][0])
    batches = DataLoader(TensorDataset(torch.rand(4_000_000, 4)), 2000)  # cause"""
            + LOOP,
        ),
    ],
    ids=lambda value: value[:10].strip(),
)
def test_a_fix_that_a_lever_can_try_is_measured(profiled, kind, code):
    assert first(profiled(code, real=True), kind)["gain_measured"]


def test_padding_is_counted_and_traced_to_the_collate_function(profiled):
    code = (
        SLOW
        + """
    def collate(rows):
        return torch.stack([nn.functional.pad(row, (0, 40 - len(row))) for row in rows])  # cause

    model = nn.Sequential(nn.Embedding(9, 4), model)
    batches = DataLoader([torch.ones(10, dtype=torch.int64)] * 10**5, 4, collate_fn=collate)"""
    )
    figures = profiled(code + LOOP)
    assert figures["padding_share"] == 0.75 and first(figures, "padding")["share"] > 0.6


def test_checkpoints_are_charged_to_each_step(profiled):
    code = SLOW + "Late = type('Late', (), {'__getstate__': lambda _: time.sleep(0.1)})" + LOOP
    figures = profiled(code + "    step % 5 or torch.save(Late(), 'checkpoint.pt')  # cause")
    assert figures["checkpoint_ms"] == pytest.approx(20) == figures["step_ms"]
    assert first(figures, "checkpoint")["share"] == pytest.approx(0.5)


def test_steps_that_grow_slower_are_said_to(profiled):
    assert "Steps grew" in first(profiled(PLAIN + LOOP + "    time.sleep(0.0005 * step)  # cause"), "line")["detail"]


def test_a_process_that_cannot_be_read_gives_no_stacks(tmp_path):
    assert not Sampler("py-spy", 2**22 + 1, str(tmp_path)).stacks()


@pytest.mark.gpu
def test_a_line_that_only_waits_for_the_card_is_no_cause(profiled):
    code = """
    model = nn.Sequential(nn.Linear(8192, 8192), nn.Linear(8192, 1)).cuda()
    batches = itertools.repeat(torch.rand(4096, 8192, device="cuda"))"""
    figures = profiled(code + LOOP + "    model[0].bias.sum().item()")
    card = [row for row in figures["lines"] if row["place"] == "card"]
    assert figures["findings"] == [] and sum(row["share"] for row in card) == pytest.approx(1, abs=0.1)
    largest = {(row["module"], row["part"], row["call"]) for row in card[:2]}
    assert largest == {("Sequential.0", "forward", "aten::linear"), ("Sequential.0", "backward", "AddmmBackward0")}


@pytest.mark.parametrize(
    ("kind", "code"),
    {
        "dense": """
    table = nn.Embedding(10**6, 16)  # cause
    model, batches = nn.Sequential(table, nn.Linear(16, 1)), itertools.repeat(torch.arange(8))
    sgd = lambda model: torch.optim.Adam(model.parameters())""",
        "unfrozen": """
    body = nn.Linear(2000, 2000)  # cause
    model, batches = nn.Sequential(body, nn.Linear(2000, 1)), itertools.repeat(torch.rand(2, 2000))
    sgd = lambda model: torch.optim.SGD(model[1].parameters())""",
        "iterator": """
    rows = DataLoader(torch.rand(4000, 4), 4, num_workers=1)
    model = nn.Linear(4, 1)
    batches = (next(iter(rows)) for _ in itertools.count())  # cause""",
        "backend": """
    torch.backends.mkldnn.enabled = False  # cause
    model, batches = nn.Conv2d(256, 256, 3, groups=256), itertools.repeat(torch.rand(4, 256, 4, 4))""",
        "autocast": """
    class Halved(Net):
        def forward(self, x):
            with torch.autocast(device):  # cause
                time.sleep(0.1 * torch.is_autocast_enabled(device))
                return super().forward(x)

    model, batches = Halved(), loader(4, 400_000)""",
    }.items(),
    ids=lambda value: value[:10].strip(),
)
def test_a_choice_that_costs_time_is_undone_and_blamed_where_it_was_made(profiled, kind, code):
    found = {each["kind"]: each for each in profiled(code + LOOP, real=True)["findings"]}
    assert found[kind]["gain_measured"] and found[kind]["code"].endswith("# cause") and "restarts" not in found


@pytest.mark.parametrize("lucky", ["not torch.is_autocast_enabled(device)", "self.table.sparse"])
def test_a_few_lucky_steps_are_no_measured_gain(profiled, lucky):
    code = f"""
    class Slow(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.last, self.luck = nn.Embedding(10**4, 16), nn.Linear(16, 1), [0.25, 0.25]

        def forward(self, x):
            with torch.autocast(device):
                time.sleep(0.7 - (self.luck.pop() if self.luck and {lucky} else 0))
                return self.last(self.table(x)).float()

    model, batches = Slow(), itertools.repeat(torch.arange(8))"""
    assert [each["kind"] for each in profiled(code + LOOP)["findings"] if each["gain_measured"]] == []


def test_the_backward_pass_and_the_update_are_charged_to_modules(profiled):
    code = (
        "\n    model, batches = nn.Sequential(nn.Linear(2000, 2000), nn.Tanh()), itertools.repeat(torch.rand(2, 2000))"
    )
    figures = profiled(code + LOOP, real=True)
    assert {row["part"] for row in figures["lines"] if row["module"] == "Sequential.0"} == {"backward", "optimizer"}


def test_a_line_whose_backward_pass_is_the_cost(profiled):
    code = """
    class Sliced(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.Parameter(torch.rand(24, 10**5))

        def forward(self, x):
            rows = [self.steps[at] for at in range(24)]  # cause
            return torch.stack(rows)[:, :4] @ x.T

    model, batches = Sliced(), loader(4, 400_000)"""
    assert "SelectBackward" in first(profiled(code + LOOP, real=True), "backward")["detail"]


def test_a_metric_is_told_from_the_model_that_it_scores(profiled):
    figures = profiled(
        SLOW + VALIDATED.replace("0.015)  # cause", "0)").replace("0.04)", "0.2)  # cause") + LAYOUTS["in the loop"]
    )
    assert "the model takes" in first(figures, "metric")["detail"]


def test_a_library_call_is_named_as_it_was_written(profiled, tmp_path):
    (library := tmp_path / "site-packages/scores").mkdir(parents=True)
    (library / "__init__.py").write_text(
        "import time\ndef checked(function):\n    def wrapper(x):\n        return function(x)\n    return wrapper\n"
        "@checked\ndef confusion(x):\n    time.sleep(0.05)\n"
    )
    code = "\n    sys.path.append('site-packages')\n    from scores import confusion" + PLAIN + LOOP
    assert first(profiled(code + "    confusion(batch.numpy())  # cause"), "line")["call"] == "scores.confusion"


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("leak", "\n    kept = []" + SLOW + LOOP + "    kept.append(torch.ones(10**5))  # cause"),
        ("leak", "\n    total = 0" + DEEP + LOOP + "    total += model(batch).sum()  # cause"),
        (
            "cycle",
            SLOW
            + """
    again = itertools.cycle  # cause
    batches = (x for x, _ in zip(batches, again(DataLoader(range(40), collate_fn=lambda _: torch.ones(2**19)))))"""
            + LOOP,
        ),
    ],
    ids=["list", "sum", "cycle"],
)
def test_what_keeps_tensors_is_named(profiled, kind, code):
    (found,) = (each for each in profiled(code)["findings"] if each["kind"] == kind)
    assert found["code"].endswith("# cause") and found["gain"] is None


def test_a_list_of_numbers_and_a_cycle_of_held_batches_are_no_leak(profiled):
    code = SLOW + "kept, held = [], [torch.ones(2**23, 4)]\n    batches = (x[:4] for x in itertools.cycle(held))" + LOOP
    assert profiled(code + "    kept.append(batch.sum().item())")["findings"] == []


@pytest.mark.parametrize("bound", ["len(kept) > 10**4 and kept.pop(0)", "if step % 500 == 0: kept = []"])
def test_nor_is_a_buffer_with_a_limit_or_a_list_for_one_epoch(profiled, bound):
    code = SLOW + "kept, batches = [], loader(4, 2000)" + LOOP + f"    kept.append(torch.ones(10**4))\n        {bound}"
    assert profiled(code)["findings"] == []
