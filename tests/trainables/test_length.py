"""How long the whole run is, and what comes only now and then. Each forward pass takes 20 ms."""

import pytest

from support import assert_figures, assert_rate
from support.applying import INFINITE

DIAGNOSED = {"probe": True, "job": {"profile": True}}
TUNED = {"probe": True, "job": {"profile": True, "stays": True}}
STEP = """
optimizer, batches, epochs = sgd(model := Net()), loader(4, 4000), 7
def step(batch):
    model(batch).mean().backward()
    optimizer.step()
"""
LOOPS = {
    "epochs": ("for epoch in range(1, epochs + 1):\n for at, batch in enumerate(batches): step(batch)", 7000),
    "a function": ("def once():\n for batch in batches: step(batch)\nfor epoch in range(epochs): once()", 7000),
    "progress bars": (
        "from tqdm import tqdm, trange\nfor e in trange(2, epochs):\n bar = tqdm(batches)\n for x in bar: step(x)",
        5000,
    ),
    "a logger around the loader": (
        "class Log:\n def log_every(items, often): yield from items\n"
        "for e in range(epochs):\n for at, x in enumerate(Log.log_every(batches, 10)): step(x)",
        7000,
    ),
    "offsets": (
        "x = torch.rand(4000, 4)\nfor e in range(epochs):\n for at in range(0, x.size(0), 8): step(x[at : at + 8])",
        3500,
    ),
    "a step in every second turn": ("for at in range(900):\n if at % 2: step(torch.rand(4, 4))", 450),
    "steps that begin late": ("for at in range(900):\n if at > 300 and at % 3 == 0: step(torch.rand(4, 4))", 199),
    "a switch that is off": ("for x in batches:\n step(x)\n if not epochs: break", 1000),
    "a scheduler": (
        "plan = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 555)\nwhile 1: step(torch.rand(4, 4)), plan.step()",
        555,
    ),
    "for ever": ("while True:\n for x in batches: step(x)", None),
    "a count that breaks off": ("for at, x in enumerate(batches):\n step(x)\n if at > 500: break", 501),
    "a count under while": ("n = 0\nwhile n < 8000:\n n += 4\n step(torch.rand(4, 4))", 2000),
    "a count that is set": (
        "n, most = 0, 7e3\nwhile True:\n for x in batches:\n  n += 1\n  step(x)\n  if n == most: break\n"
        " if most is not None and n >= most: break",
        7000,
    ),
    "a count that ends the last epoch": (
        "n = 0\nfor e in range(epochs):\n for x in batches:\n  n += 1\n  step(x)\n  if n >= 6500: break",
        6500,
    ),
    "a count that is past": (
        "n, dry = 0, 0\nwhile 1:\n if n == 0 and dry: break\n step(torch.rand(4, 4))\n n += 1\n if n > 800: break",
        801,
    ),
    "a limit that is not given": (
        "import argparse\nargs, n = argparse.Namespace(most=None, steps=-1), 0\nfor x in batches:\n step(x)\n n += 1\n"
        " if args.most is not None and n >= args.most or n > args.steps and args.steps > 0: break",
        1000,
    ),
    "a count in each epoch": (
        "for e in range(9):\n for n, x in enumerate(batches):\n  step(x)\n  if n > 500: break",
        None,
    ),
    "a count of epochs": ("e = 0\nwhile (e := e + 1) < 9:\n for x in batches: step(x)", None),
    "an assignment": ("e = 0\nwhile (e := e + 1) < 9:\n for x in batches:\n  step(x)\n  assert e == 1", None),
    "patience": ("bad = 0\nfor n in range(900):\n step(torch.rand(4, 4))\n if n > 800 or bad > 3: break", None),
    "the clock": ("for n in range(900):\n step(torch.rand(4, 4))\n if time.time() < 0: break", None),
    "phases": (
        "for e in range(9):\n for phase in ['train', 'val']:\n  for x in batches:\n   if phase == 'train': step(x)",
        9000,
    ),
    "phases that all train": ("for e in range(9):\n for phase in ('train', 'val'):\n  for x in batches: step(x)", None),
    "two phases that train": (
        "for e in range(9):\n for part in ('a', 'b', 'val'):\n  for x in batches:\n   if part != 'val': step(x)",
        None,
    ),
    "a slice": ("for e in range(9):\n for x in itertools.islice(batches, 500): step(x)", None),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_length_is_right_or_not_given(script, name):
    code, steps = LOOPS[name]
    outcome = script(STEP + code)
    assert outcome.status == "ok" and outcome.figures.get("run_steps") == steps


EPOCHS = """
Late = type("Late", (), {{"__getstate__": lambda _: time.sleep(3)}})
for epoch in range(epochs):
    model.train()
    for batch in batches:
        step(batch)
    if epoch % {period} == 0:
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(torch.rand(2000, 4), 4, num_workers={workers}):
                model(batch)
        model.train()
        torch.save(Late(), "last.pt")
        time.sleep(5)
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_what_follows_an_epoch_beyond_the_window_is_timed(script, workers):
    outcome = script(STEP + EPOCHS.format(period=1, workers=workers), **DIAGNOSED)
    assert_figures(outcome, validation_ms=500 * 20 / 1000, checkpoint_ms=3000 / 1000, between_epochs_ms=5000 / 1000)
    assert ("validation", "model.eval()") in [(each["kind"], each["code"]) for each in outcome.figures["findings"]]


def test_so_is_the_work_after_one_that_ends_inside_it(script):
    code = STEP.replace("4000", "320") + EPOCHS.format(period=1, workers=0).replace("2000", "20")
    outcome = script(code, **DIAGNOSED, measure={"min_seconds": 1.5, "max_seconds": 1.5})
    assert_figures(outcome, step_ms=20, validation_ms=5 * 20 / 80, between_epochs_ms=5000 / 80)


def test_a_first_validation_that_is_slower_does_not_stand_for_the_rest(script):
    code = EPOCHS.format(period=1, workers=0).replace("2000", "20").replace("model.eval()", "model.eval(), cold()")
    first = "import functools\ncold = functools.cache(lambda: time.sleep(0.5))"
    outcome = script(
        STEP.replace("4000", "320") + first + code, **DIAGNOSED, measure={"min_seconds": 1.5, "max_seconds": 1.5}
    )
    assert outcome.figures["validation_s"] > 0.5
    assert_figures(outcome, validation_ms=5 * 20 / 80)


@pytest.mark.parametrize("period", [2, 5])
def test_or_after_every_few_epochs(script, period):
    outcome = script(STEP + EPOCHS.format(period=period, workers=0).replace("(epochs)", "(99)"), **DIAGNOSED)
    assert_figures(outcome, validation_ms=10 / period, checkpoint_ms=3 / period, between_epochs_ms=5 / period)


OFFSETS = {
    "a loop that ends its function": "def once():\n for n, at in enumerate(range(0, 4000, 4)):\n  step(x[at : at + 4])",
    "a progress bar": "def once():\n bar = tqdm(range(1000))\n for at in bar: step(x[:4])\n bar.close()",
    "several lines": "def once():\n for at in trange(\n  1000,\n ):\n  step(x[:4])\n else: assert range(3)[1]",
}


@pytest.mark.parametrize(("name", "period"), list(zip(OFFSETS, (1, 5, 1), strict=True)))
def test_or_after_a_long_epoch_without_a_loader(script, name, period):
    code = f"from tqdm import tqdm, trange\nx, epochs = torch.rand(4000, 4), 99\n{OFFSETS[name]}"
    code += EPOCHS.format(period=period, workers=0).replace("for batch in batches:\n        step(batch)", "once()")
    outcome = script(STEP + code, **DIAGNOSED)
    assert_figures(outcome, validation_ms=10 / period, checkpoint_ms=3 / period, between_epochs_ms=5 / period)
    assert outcome.figures["run_steps"] == 99_000 and "probes_failed" not in outcome.flags


FETCHES = {
    "that starts again when it ends": (
        400,
        "def once():\n global it\n for at in range(1000):\n  try: x = next(it)\n"
        "  except StopIteration: x = next(it := iter(batches))\n  step(x)",
    ),
    "that must not end": (4000, "def once():\n it = iter(batches)\n for at in range(len(batches)): step(next(it))"),
}


@pytest.mark.parametrize("name", FETCHES)
def test_or_after_an_epoch_that_counts_its_steps_beside_a_loader(script, name):
    code = f"it = iter(batches := loader(4, {FETCHES[name][0]}))\n{FETCHES[name][1]}"
    code += EPOCHS.format(period=1, workers=0).replace("for batch in batches:\n        step(batch)", "once()")
    outcome = script(STEP + code, **TUNED)
    assert_figures(outcome, validation_ms=10, checkpoint_ms=3, between_epochs_ms=5, epoch_samples=4000, run_steps=7000)
    assert not {"probes_failed", "dataset_changes"} & set(outcome.flags)


def test_a_few_steps_in_a_loop_of_their_own_are_no_epoch(script):
    outcome = script(STEP + "it = iter(batches)\nfor at in range(150):\n for turn in range(5): step(next(it))")
    assert (outcome.figures["run_steps"], outcome.figures["epoch_samples"]) == (750, 4000)


def test_unless_its_period_is_not_known(script):
    code = EPOCHS.format(period=1, workers=0).replace("epoch % 1 == 0", "epoch in (0, 3)")
    outcome = script(STEP + code, **DIAGNOSED)
    assert "validation_ms" not in outcome.figures and "probes_failed" not in outcome.flags


STEPS = """
import types
state, held_out = types.SimpleNamespace(steps=0, every=500), loader(4, 4000)
def validate():
    model.eval()
    with torch.no_grad():
        {validation}
    model.train()
def after_step():
    state.steps += 1
    if (state.steps > 0
        and state.steps % state.every == 0):
        validate()
def main():
    for at in itertools.count():
        if not (at + 1) % 2000:
            time.sleep(8)
        step(next(source))
        after_step()
        assert state.steps == at + 1
source = itertools.cycle([torch.rand(4, 4)])
{source}
main()
"""
VALIDATIONS = {
    "a whole loader": ("for x in held_out: model(x)", 1000),
    "a loop that breaks": ("for n, x in enumerate(held_out):\n            if n == 90: break\n            model(x)", 90),
    "a slice": ("for x in itertools.islice(held_out, 80): model(x)", 80),
    "an iterator": ("for _, it in zip(range(70), itertools.repeat(iter(held_out))): model(next(it))", 70),
    "no loader": ("for _ in range(60): model(torch.rand(4, 4))", 60),
}


@pytest.mark.parametrize("name", VALIDATIONS)
def test_what_comes_every_few_steps_is_timed_and_the_counts_are_left_as_they_were(script, name):
    validation, batches = VALIDATIONS[name]
    source = "" if name == "no loader" else "source = iter(loader(4, 40000))"
    outcome = script(STEP + STEPS.format(validation=validation, source=source), **DIAGNOSED)
    assert_figures(outcome, step_ms=20, validation_ms=batches * 20 / 500, between_epochs_ms=8000 / 2000)
    assert "AssertionError" not in outcome.log


@pytest.mark.parametrize("test", ["at % 5 == 0", "at % 2000 == 1999", "2 * at % 100 == 1"])
def test_but_not_what_the_step_holds_already_or_what_never_comes(script, test):
    code = f"for e in range(9):\n for at, x in enumerate(batches):\n  step(x)\n  if {test}: time.sleep(0.1)"
    outcome = script(STEP + code, **DIAGNOSED)
    assert outcome.status == "ok" and "between_epochs_ms" not in outcome.figures


@pytest.mark.parametrize("later", ["", "if step % 1000 == 0: pass"])
def test_no_tracer_slows_a_validation_while_it_is_timed(script, later):
    code = """
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model.register_forward_hook(lambda *_: time.sleep(0.04 if sys.gettrace() else 0.02))
        for step in range(1, 5000):
            model(torch.ones(8, 4)).sum().backward()
            optimizer.step()
            if step % 500 == 0:
                model.eval()
                with torch.no_grad():
                    [model(torch.ones(8, 4)) for _ in range(20)]
                model.train()
            LATER
    """
    assert_figures(script(code.replace("LATER", later), **DIAGNOSED), validation_ms=20 * 20 / 500)


def test_work_that_takes_too_long_is_left_out_and_flagged(script):
    code = "for at in range(1, 9000):\n step(torch.rand(4, 4))\n while at % 5000 == 0: __import__('signal').pause()"
    outcome = script(STEP + code, measure={"timeout_seconds": 100}, **DIAGNOSED)
    assert_figures(outcome, step_ms=20)
    assert "long_pause" in outcome.flags and "probes_failed" not in outcome.flags


def test_loops_show_the_epoch_where_no_loader_does(script):
    assert script(STEP + LOOPS["offsets"][0]).figures["epoch_samples"] == 4000


CACHED = """
class Slow(list):
    def __getitem__(self, at):
        time.sleep(0.01)
        return torch.ones(4)
batches, held_out = loader(4, {samples}), DataLoader(Slow(range(40)), 4)
for epoch in range(999):
    model.train()
    for batch in batches:
        step(batch)
    model.eval()
    with torch.no_grad():
        for batch in held_out:
            model(batch)
"""


@pytest.mark.parametrize("steps", [10, 1000])
def test_a_validation_that_only_fills_its_cache_belongs_to_the_start(script, steps):
    outcome = script(STEP + CACHED.format(samples=4 * steps), **DIAGNOSED, cache="host")
    assert_figures(outcome, validation_ms=10 * 20 / steps)
    assert outcome.figures["startup_s"] > 0.6


FRAMEWORKS = {
    "Lightning": """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch):
        return self.net(batch).mean()
    validation_step = lambda self, batch: self.net(batch).mean()
    configure_optimizers = sgd
trainer = lightning.Trainer(max_epochs=5, limit_val_batches=200, logger=False, enable_progress_bar=False, {})
trainer.fit(Module(), loader(4, 4000), loader(4, 2000))
""",
    "Trainer": """
import transformers
class Model(Net):
    def forward(self, x, labels):
        return {{"loss": super().forward(x).mean()}}
rows = [{{"x": torch.rand(4), "labels": 0}}] * 4000
sizes = dict(per_device_train_batch_size=4, per_device_eval_batch_size=4, num_train_epochs=5)
options = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True, **sizes, {})
transformers.Trainer(Model(), options, train_dataset=rows, eval_dataset=rows[:800]).train()
""",
}


@pytest.mark.parametrize(
    ("name", "options", "period"),
    [
        ("Lightning", "", 1000),
        ("Lightning", "val_check_interval=250", 250),
        ("Lightning", "check_val_every_n_epoch=2", 2000),
        ("Trainer", "eval_strategy='epoch'", 1000),
        ("Trainer", "eval_strategy='steps', eval_steps=400", 400),
    ],
)
def test_a_frameworks_validation_is_timed_whenever_it_comes(script, name, options, period):
    outcome = script(FRAMEWORKS[name].format(options), **TUNED)
    assert_figures(outcome, run_steps=5000, validation_ms=200 * 20 / period)
    assert "dataset_changes" not in outcome.flags and "persistent_workers" not in outcome.figures["inert_axes"]


COUNTING_BATCHES = {
    "Ignite": """
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
rows = DataLoader(TensorDataset(torch.rand(4000, 4), torch.rand(4000)), 4)
held_out = DataLoader(TensorDataset(torch.rand(800, 4), torch.rand(800)), 4)
engine = create_supervised_trainer(model, optimizer, lambda y, _: y.mean(), gradient_accumulation_steps={passes})
evaluator = create_supervised_evaluator(model)
engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(held_out))
engine.load_state_dict(dict(epoch={done}, epoch_length=1000, max_epochs=5))
engine.run(rows)
""",
    "MMEngine": """
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner
class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, x, mode):
        return {{"loss": self.net(x).mean()}} if mode == "loss" else self.net(x)
class Nothing(BaseMetric):
    process = compute_metrics = lambda *_, **__: {{}}
rows, held_out = (DataLoader([[torch.rand(4)]] * count, 4) for count in (4000, 800))
wrapper = dict(optimizer=dict(type="SGD", lr=0.01), accumulative_counts={passes})
runner = Runner(
    Model(), "out", rows, held_out, train_cfg=dict(by_epoch=True, max_epochs=5), optim_wrapper=wrapper,
    val_cfg={{}}, val_evaluator=[Nothing()], log_level="ERROR",
)
runner.train_loop._epoch, runner.train_loop._iter = {done}, {done} * 1000
runner.train()
""",
}


@pytest.mark.parametrize(("passes", "done"), [(1, 0), (2, 1)])
@pytest.mark.parametrize("name", COUNTING_BATCHES)
def test_a_framework_that_counts_batches_gives_the_steps_that_are_left(script, name, passes, done):
    outcome = script(STEP + COUNTING_BATCHES[name].format(passes=passes, done=done), **DIAGNOSED)
    assert outcome.figures["run_steps"] == (5 - done) * 1000 / passes
    assert_figures(outcome, validation_ms=200 * 20 / 1000 * passes)


def test_the_loop_that_is_named_has_more_than_one_turn(script, tmp_path):
    outcome = script(STEP + "for trial in range(1):\n for epoch in range(epochs):\n  for x in batches: step(x)")
    file, line = outcome.figures["length_source"].removeprefix("the loop at ").split(":")
    assert "for epoch" in (tmp_path / file).read_text().splitlines()[int(line) - 1]


def test_a_callback_is_followed_from_a_loop_whose_lines_were_traced_before(script):
    code = """
def after_step(at):
    if at % 500 == 499:
        time.sleep(2)
def main():
    for at in range(9000):
        for _ in range(6000):
            pass
        step(torch.rand(4, 4))
        after_step(at)
main()
"""
    assert_figures(script(STEP + code, **DIAGNOSED), between_epochs_ms=2000 / 500)


LAPS = """
def minibatches():
    yield from torch.rand(10, 4, 4)
for epoch in range(1, 301):
    if epoch % 100 == 0:
        model.eval()
        time.sleep(2)
        model.train()
    for at, batch in enumerate(minibatches()):
        step(batch)
        {more}
"""


@pytest.mark.parametrize(("more", "steps"), [("", 3000), ("if done := at == 9: break", None)])
def test_short_epochs_without_a_loader_are_waited_for(script, more, steps):
    outcome = script(STEP + LAPS.format(more=more), **DIAGNOSED, measure={"min_seconds": 0.5, "max_seconds": 0.5})
    assert_figures(outcome, validation_ms=2000 / 1000)
    assert outcome.figures.get("run_steps") == steps and outcome.figures["epoch_samples"] == (steps and 40)


@pytest.mark.parametrize(("epochs", "validation_ms"), [("range(1)", 0), ("range(2)", 10), ("iter([0])", 0)])
def test_a_run_of_few_epochs_is_no_long_pause(script, epochs, validation_ms):
    code = EPOCHS.replace("epoch % {period} == 0", "True").format(workers=0).replace("range(epochs)", epochs)
    code = code.replace("sleep(5)", "sleep(0)").replace("sleep(3)", "sleep(0)")
    outcome = script(STEP + code, **DIAGNOSED, measure={"timeout_seconds": 100})
    assert outcome.status == "ok" and "long_pause" not in outcome.flags
    assert outcome.figures.get("validation_ms", 0) == pytest.approx(validation_ms, rel=0.2)
    assert "step_tflop" in outcome.figures or "iter" in epochs  # the last probe's, so the script was still running


ENDLESS = INFINITE
ENDLESS += """
class Slow(TensorDataset):
    def __getitem__(self, at):
        time.sleep({sample_s})
        return super().__getitem__(at)[0]
batches = Infinite(Slow(torch.rand({samples}, 4)), 4, num_workers={workers}, prefetch_factor={workers} * 16 or None)
held_out = Infinite(torch.rand(40, 4), 4)
time.sleep({workers})
for epoch in range(999):
    for batch in batches:
        step(batch)
    model.eval()
    with torch.no_grad():
        for batch in held_out: model(batch)
    model.train()
"""
each_endless = pytest.mark.parametrize("at_once", ["super().__iter__()", "None"], ids=["yolov5", "ultralytics"])


@each_endless
@pytest.mark.parametrize("samples", [38, 4000])
def test_epochs_that_are_cut_from_an_endless_iterator_are_measured_like_any(script, at_once, samples):
    outcome = script(STEP + ENDLESS.format(at_once=at_once, sample_s=0, samples=samples, workers=0), **DIAGNOSED)
    steps = -(-samples // 4)
    assert_figures(outcome, samples_per_s=samples / steps / 0.02, validation_ms=200 / steps, run_steps=999 * steps)
    assert "probes_failed" not in outcome.flags


@each_endless
def test_what_its_workers_fetched_ahead_is_no_rate_and_their_start_no_cost(script, at_once):
    outcome = script(STEP + ENDLESS.format(at_once=at_once, sample_s=0.02, samples=800, workers=2))
    assert_rate(outcome, 2 / 0.02)
    assert outcome.figures["restart_ms"] == 0
    assert ("workers" in outcome.figures["inert_axes"].split(",")) == (at_once == "None")


@each_endless
def test_it_never_passes_for_having_workers_that_it_lacks(script, at_once):
    outcome = script(STEP + ENDLESS.format(at_once=at_once, sample_s=0.02, samples=800, workers=0), workers=2)
    if at_once == "None":
        assert outcome.status == "skipped" and "ran with 0" in outcome.error
    else:
        assert_rate(outcome, 2 / 0.02)


def test_passes_that_are_left_over_at_an_epochs_end_are_no_batches_given_up(script):
    code = """
for epoch in range(999):
    optimizer.zero_grad()
    for at, batch in enumerate(loader(4, 28)):
        model(batch).mean().backward()
        if at % 3 == 2:
            optimizer.step(), optimizer.zero_grad()
"""
    outcome = script(STEP + code)
    assert_rate(outcome, 24 / (7 * 0.02))
    assert "skipped_batches" not in outcome.flags


def test_an_epoch_keeps_its_samples_when_a_schedule_raises_the_accumulation(script):
    code = """
for at, batch in enumerate(batches):
    model(batch).mean().backward()
    if at < 12 or at % 4 == 3:
        optimizer.step(), optimizer.zero_grad()
"""
    outcome = script(STEP + code, measure={"min_seconds": 0.6, "max_seconds": 0.6})
    assert_figures(outcome, epoch_samples=4000, accumulate=4, global_batch=16, samples_per_s=200)


RENEWALS = {
    "nothing": ("pass", ""),
    "new rows": ("data.rows = torch.rand(len(data), 4)", "cache persistent_workers"),
    "rows shuffled in place": ("numpy.random.shuffle(data.rows.numpy())", "cache persistent_workers"),
    "a setting": ("data.scale = epoch", "cache persistent_workers"),
    "a setting, once": ("data.scale = min(epoch, 1)", ""),
    "a new dataset": ("batches = DataLoader(Rows(), 4)", "cache persistent_workers"),
    "a new loader": ("batches = DataLoader(data, 4)", "persistent_workers"),
}


@pytest.mark.parametrize(("name", "samples"), [*((name, 4000) for name in RENEWALS), ("new rows", 40)])
def test_a_tuning_learns_what_each_epoch_makes_anew(script, name, samples):
    code = f"""
import numpy
class Rows(torch.utils.data.Dataset):
    def __init__(self): self.rows, self.scale = torch.rand({samples}, 4), 1
    def __len__(self): return len(self.rows)
    def __getitem__(self, at): return self.rows[at] * self.scale
batches = DataLoader(data := Rows(), 4)
for epoch in range(500):
    {RENEWALS[name][0]}
    for batch in batches: step(batch)
"""
    outcome = script(STEP + code, **TUNED)
    lost = ["cache"] * ("dataset_changes" in outcome.flags)
    lost += {"persistent_workers"} & set(outcome.figures["inert_axes"].split(","))
    assert lost == RENEWALS[name][1].split() and "probes_failed" not in outcome.flags


def test_the_other_phase_of_an_epoch_is_its_validation(script):
    code = """
loaders = {"train": batches, "val": loader(4, 2000)}
for epoch in range(epochs):
    for phase in ["train", "val"]:
        model.train(phase == "train")
        for batch in loaders[phase]:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = model(batch).mean()
                if phase == "train":
                    loss.backward()
                    optimizer.step()
"""
    assert_figures(script(STEP + code, **DIAGNOSED), run_steps=7000, validation_ms=500 * 20 / 1000)
