"""Verifying trials: a harmless lever leaves batches and loss alone, and a tempting but wrong one shows."""

import numpy as np
import pytest

from scalesweep.analysis.stats.curves import drift
from scalesweep.sweeps.planners.verification import feeds_otherwise
from support import said

gpu = pytest.mark.gpu
LOOP = """
model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.02)
batches = DataLoader(Data(), 4, {options})
for epoch in range(4):
    for x, y in batches:
        loss = (model(x.to(device)).flatten() - y.to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("loss", loss.item())
"""
DATA = """
import random, numpy as np
class Data(torch.utils.data.Dataset):
    x, own = torch.rand(30, 2, 4, 4), np.random.default_rng(0)
    def __len__(self):
        return 30
    def __getitem__(self, at):
        return self.x[at] + {noise}, self.x[at].sum()
"""
STREAM = """
class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((x, x.sum()) for x in torch.rand(200, 2, 4, 4, generator=torch.Generator().manual_seed(0)))
"""
SCALED = """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 1.0
    def forward(self, x):
        return x * self.factor
"""


def training(noise="0", options="shuffle=True", data=DATA):
    return data.format(noise=noise) + LOOP.format(options=options)


@pytest.fixture
def verify(script):
    return lambda code, seed=0, **grid: script(code, job={"kind": "verify", "seed": seed, "steps": 20}, **grid)


def objection(own, changed):
    rows = [each.figures | {"flags": ",".join(each.flags)} for each in (changed, own)]
    return feeds_otherwise(*rows, may_reorder=False)


def test_workers_leave_shuffling_and_augmentation_alone_and_a_seed_does_not(verify):
    code = training("torch.rand(()) + random.random() + np.random.rand() + np.random.default_rng().random()")
    own, changed = verify(code), verify(code, workers=2, persistent_workers=True)
    assert len(own.losses) == 20 and changed.losses == own.losses and objection(own, changed) is None
    assert drift(verify(code, seed=1).losses, own.losses) > 1


UNSEEDED = """
import random, numpy as np, albumentations as A
ours = random.Random(), np.random.RandomState(), np.random.default_rng()
noisy = A.Compose([A.OneOf([A.GaussNoise(p=1), A.HorizontalFlip(p=1)], p=0.8)])
def noised(x, transform=noisy): return transform(image=np.eye(4, dtype="f") * x[0].numpy())["image"]
"""


@pytest.mark.parametrize(
    ("noise", "grid"),
    [
        ("sum(each.random() for each in ours)", {}),
        ("torch.tensor(noised(self.x[at]) + noised(self.x[at], A.GaussNoise(p=1)))", {"workers": 2}),
    ],
    ids=["plain", "Albumentations"],
)
def test_generators_without_a_seed_get_the_trials(verify, noise, grid):
    code = UNSEEDED + training(noise)
    own, changed = verify(code), verify(code, **grid)
    assert len(own.losses) == 20 and changed.losses == own.losses and objection(own, changed) is None


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (training(options="", data=STREAM), "Workers would repeat samples: 40 came again"),
        (training("self.own.random()"), "a generator that the dataset holds"),
        (training("np.random.rand()", "worker_init_fn=lambda _: np.random.seed(1)"), "each other's random numbers"),
    ],
    ids=["stream", "own generator", "one seed"],
)
def test_workers_that_would_repeat_are_found_out(verify, code, reason):
    assert reason in objection(verify(code), verify(code, workers=2))


@pytest.mark.parametrize("noise", ["torch.rand(())", "(random.random() < 1e-9)", "self.own.random()"])
def test_random_augmentation_is_never_cached(verify, noise):
    outcome = verify(training(noise), cache="host")
    assert outcome.status == "skipped" and "random augmentation" in outcome.error


def test_a_cache_keeps_the_samplers_order_and_the_short_last_batch(verify):
    code = training(options="sampler=torch.utils.data.WeightedRandomSampler(range(30), 30), num_workers=1")
    own, cached = verify(code), verify(code, cache="host")
    assert (cached.figures["cache"], cached.figures["workers"]) == ("host", 0) and cached.losses == own.losses
    assert objection(own, cached) is None


@pytest.mark.parametrize("grid", [{"cache": "host"}, {"workers": 1, "persistent_workers": True}])
def test_a_dataset_that_the_script_changes_between_epochs_is_read_anew(verify, grid):
    code = training("getattr(self, 'shift', 0)") + "    batches.dataset.shift = epoch + 1\n"
    assert verify(code, **grid).losses == verify(code).losses


def test_the_loss_is_read_through_the_scripts_scaler_and_summed_over_a_steps_passes(verify):
    outcome = verify(
        """
        optimizer, scaler = sgd(model := nn.Linear(4, 1).to(device)), torch.amp.GradScaler(device)
        while True:
            for _ in range(3):
                scaler.scale(0 * model(torch.rand(4, 4).to(device)).sum() + 0.5).backward()
            scaler.step(optimizer)
            scaler.update()
        """
    )
    assert outcome.losses == [1.5] * 20


def test_a_model_that_compiles_at_every_step_is_flagged(verify):
    code = """
        class Counting(nn.Linear):
            name = ""
            def forward(self, x):
                return super().forward(x) * len(self.name)
        optimizer = sgd(model := Counting(4, 1))
        model.compile(backend="eager")
        for batch in loader():
            model.name += "x"
            model(batch).sum().backward()
            optimizer.step()
        """
    assert "recompiles" in verify(code).flags


def test_grouping_by_length_keeps_each_sample_and_cuts_the_padding(verify):
    outcome = verify(
        """
        rows = [torch.full((1 + at * 7 % 40,), at) for at in range(80)]
        optimizer, pad = sgd(model := nn.Embedding(80, 1)), lambda rows: nn.utils.rnn.pad_sequence(rows, True)
        for batch in DataLoader(rows, 4, shuffle=True, collate_fn=pad):
            print("batch", batch.shape[1], *batch[:, 0].tolist())
            model(batch).sum().backward()
            optimizer.step()
        """,
        group_by_length=True,
    )
    seen = np.array([line.split()[1:] for line in outcome.log.splitlines() if line.startswith("batch")], int)
    assert sorted(seen[:, 1:].flat) == list(range(80)) and sorted(seen[:, 0]) == list(range(2, 41, 2))


@gpu
@pytest.mark.parametrize(
    ("line", "reason"),
    [("x = x * (random.random() < 2)", "random numbers on the CPU"), ("self.calls += 1", "`calls`")],
)
def test_a_model_whose_python_matters_is_not_captured(verify, line, reason):
    code = f"""
        import random
        class Odd(nn.Linear):
            calls = 0
            def forward(self, x):
                {line}
                return super().forward(x)
        train(Odd(4, 1, device=device), (batch.cuda() for batch in loader()))
        """
    assert reason in verify(code, cuda_graphs=True).error


@gpu
def test_a_graph_follows_what_the_script_changes_between_calls(verify):
    code = training() + "    model[1].factor = epoch + 2.0\n"
    code = code.replace("nn.ReLU()", "Scaled()").replace("model = ", SCALED + "model = ")
    assert verify(code, cuda_graphs=True).losses == pytest.approx(verify(code).losses, rel=0.02)


@gpu
@pytest.mark.parametrize(("line", "reason"), [("x.sum().item()", "waits for the card"), ("self.calls += 1", "`calls`")])
def test_a_model_that_later_does_what_a_graph_cannot_trains_on_without_one(verify, line, reason):
    odd = f"""
class Odd(nn.Dropout):
    def forward(self, x):
        if self.is_late:
            {line}
        return super().forward(x) * (1 + self.calls / 50)
odd = Odd(1e-9)
odd.is_late, odd.calls = False, 0
"""
    code = training() + "    odd.is_late = epoch > 0\n"
    code = code.replace("nn.ReLU()", "odd").replace("model = ", odd + "model = ")
    graphed = verify(code, cuda_graphs=True)
    assert graphed.losses == pytest.approx(verify(code).losses, rel=0.02) and reason in graphed.log


def test_what_a_dataset_imports_on_the_way_is_none_of_its_files(verify):
    assert verify(training("len(__import__('colorsys').__name__)"), cache="host").figures["cache"] == "host"


def test_a_verifying_trial_compares_single_steps_and_names_a_lever_that_fails(script):
    job = {"kind": "verify", "steps": 20, "guarded": True}
    sound = script(training(), job=job, precision="bf16", channels_last=True)
    assert sound.figures["audits"] == 2 and 0 < sound.figures["step_error"] < 0.05
    halving = (
        "model[1].register_forward_hook(lambda m, i, o: o if o.stride(1) > 1 else (o + o.detach()) / 2)\nbatches ="
    )
    wrong = script(training().replace("batches =", halving), job=job, precision="bf16", channels_last=True)
    assert wrong.status == "skipped" and wrong.error.startswith(
        "channels_last=true steps aside: in a check of one step"
    )


def test_noting_the_workers_seeds_does_not_make_their_guard_start_them_again(script):
    counting = "os.register_at_fork(after_in_parent=lambda: say(fork=1))\n"
    code, job = counting + training("torch.rand(4)"), {"kind": "verify", "steps": 4, "guarded": True}
    forks = [len(said(script(code, job=job, workers=count))) for count in (1, 3)]
    assert forks[1] - forks[0] == 2
