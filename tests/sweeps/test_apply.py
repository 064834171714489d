"""The `apply` command: what it refuses, how it reaches the training, and what it says."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from scalesweep.sweeps.config.target import digests
from support import SCALESWEEP, heed_ctrl_c, scalesweep, until, write_script

CODE = """
class Data(torch.utils.data.Dataset):
    noise = 0
    def __len__(self):
        return 40
    def __getitem__(self, at):
        return torch.ones(4) + (torch.rand(4) if self.noise else 0)

model, batches = nn.Linear(4, 1), DataLoader(Data(), 4)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(4, 4), model)
    model = nn.parallel.DistributedDataParallel(model)
optimizer = sgd(model)
for epoch in range(4):
    Data.noise = epoch > 0
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()
say(frozen=gc.get_freeze_count() > 1000, weight=next(model.parameters()).sum().item())
"""


@pytest.fixture
def apply(tmp_path):
    write_script(tmp_path, CODE)

    def run(*command, env=None, **recipe):
        (tmp_path / "recipe.json").write_text(json.dumps({"format": 1, "device": "cpu", "point": ""} | recipe))
        return scalesweep("apply", ".", "--", *command, cwd=tmp_path, env=os.environ | (env or {}))

    return run


def test_it_says_what_each_lever_did_and_how_the_run_differs_from_the_tuning(apply):
    done = apply(
        "python",
        "train.py",
        settings={"gc_freeze": True, "channels_last": True},
        pinned={"data": "device"},
        card="NVIDIA K80",
        versions={"torch": "2.0"},
        sources={"train.py": "other"},
    )
    assert done.returncode == 0 and '"frozen": true' in done.stdout
    for words in (
        "train.py changed since",
        "cpu in place of NVIDIA K80",
        "in place of 2.0",
        "40 steps",
        "gc_freeze=true acted in 40 of them (100%).",
        "channels_last=true did not act. It had nothing to change.",
        "data=device acted in 10 of them (25%). It stepped aside: reading the samples draws random numbers",
    ):
        assert words in done.stderr
    assert done.stderr.count("data steps aside") == 1


@pytest.mark.parametrize(
    ("shell", "line"),
    [
        ("bash", f"export PYTHONPATH=$PWD; {SCALESWEEP[0]} train.py"),
        ("sh", "PYTHONPATH=. python train.py"),
    ],
)
def test_a_launcher_may_replace_pythonpath(apply, tmp_path, shell, line):
    (tmp_path / "train.sh").write_text(line)
    done = apply(shell, "train.sh", settings={"gc_freeze": True})
    assert done.returncode == 0 and '"frozen": true' in done.stdout


def test_it_fails_if_a_launcher_shuts_it_out(apply):
    done = apply("env", "-u", "PYTHONPATH", SCALESWEEP[0], "train.py", settings={"gc_freeze": True})
    assert done.returncode == 1 and "the recipe was not applied" in done.stderr


def test_ranks_stay_in_step_and_are_summed_up(apply):
    launcher = "python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "train.py"
    done = apply(*launcher, settings={"precision": "bf16", "fused_optimizer": True})
    first, second = re.findall(r'"weight": ([^}]+)', done.stdout)
    assert first == second and "80 steps in 2 processes" in done.stderr and "bf16 acted in 76" in done.stderr


def test_a_signal_reaches_the_training_and_ends_apply_as_it_ends_that(apply, tmp_path):
    apply("true")
    program = "import pathlib, time; pathlib.Path('begun').touch(); time.sleep(100)"
    with subprocess.Popen(
        [*SCALESWEEP, "apply", ".", "--", "python", "-c", program], cwd=tmp_path, preexec_fn=heed_ctrl_c
    ) as running:
        until((tmp_path / "begun").exists)
        running.terminate()
    assert running.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no recipe.json"),
        ("{", "cannot be read"),
        ('{"format": 9}', "newer scalesweep"),
        ('{"format": 1, "device": "cpu", "point": "", "settings": {"worker": 1}}', "Did you mean 'workers'"),
        ('{"format": 1, "device": "cuda", "point": ""}', "no GPU is visible"),
    ],
)
def test_a_bad_recipe_is_refused_before_the_training_starts(tmp_path, content, message):
    if content:
        (tmp_path / "recipe.json").write_text(content)
    done = scalesweep("apply", ".", "--", "touch", "ran", cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "ran").exists()


def test_so_is_a_python_that_no_lever_can_enter(apply):
    done = apply("python", "-uI", "train.py")
    assert done.returncode == 2 and "Leave -uI out" in done.stderr


def test_a_lone_recipe_file_applies_as_windows_saves_it(tmp_path):
    write_script(tmp_path, CODE)
    recipe = {"format": 1, "device": "cpu", "point": "", "settings": {"gc_freeze": True}}
    (tmp_path / "fast.json").write_text(json.dumps(recipe), encoding="utf-8-sig")
    assert '"frozen": true' in scalesweep("apply", "fast.json", "--", "python", "train.py", cwd=tmp_path).stdout
    assert re.fullmatch(r"scalesweep \d[.\d]+\n", scalesweep("--version", cwd=tmp_path).stdout)


LINE = "import scalesweep.trainables\nscalesweep.trainables.apply('recipe.json')\n"


def with_the_line(folder, code=CODE, **recipe):
    write_script(folder, code)
    recipe |= {"format": 1, "point": "", "sources": digests([folder / "train.py"], folder)}
    (folder / "recipe.json").write_text(json.dumps({"device": "cpu"} | recipe))
    (folder / "train.py").write_text(LINE + (folder / "train.py").read_text())


def test_one_line_does_all_that_the_command_does(apply, tmp_path):
    recipe = {"settings": {"gc_freeze": True, "cache": "host"}, "versions": {"torch": "1.0"}}
    by_command = apply("python", "train.py", **recipe)
    with_the_line(tmp_path, **recipe)
    by_line = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert by_line.stdout == by_command.stdout and "cache steps aside" in by_line.stderr
    assert sorted(by_line.stderr.splitlines()) == sorted(by_command.stderr.splitlines())
    assert apply("python", "train.py").stdout.count('"frozen": false') == 1  # the command's recipe wins


def test_and_finds_what_the_command_has_compiled(apply, tmp_path):
    """The cache's keys hold this pickle, which depends on the order in which modules were imported."""
    code = "import pickle\nprint(pickle.dumps(torch.contiguous_format))"
    write_script(tmp_path, code)
    by_command = apply("python", "train.py", settings={"compile": True})
    with_the_line(tmp_path, code, settings={"compile": True})
    by_line = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "contiguous_format" in by_line.stdout and by_line.stdout == by_command.stdout


@pytest.mark.parametrize(
    ("recipe", "words"), [({"device": "cuda"}, "no GPU"), ({"settings": {"worker": 1}}, "no axis")]
)
def test_the_line_refuses_what_the_command_refuses_from_any_folder(recipe, words, tmp_path):
    with_the_line(tmp_path, **recipe)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, tmp_path / "train.py"], cwd="/", env=hidden, capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stderr and not done.stdout


@pytest.mark.parametrize("tunes", [False, True])
def test_a_sweep_measures_a_script_with_its_recipe_and_a_tuning_without(tunes, trial, tmp_path):
    with_the_line(tmp_path, "train()", settings={"gc_freeze": True, "workers": 2})
    with contextlib.chdir(tmp_path):
        outcome = trial(script="python train.py", workers=1, job={"guarded": tunes})
    assert (outcome.figures["gc_freeze"], outcome.figures["workers"]) == (not tunes, 1)


@pytest.mark.gpu
def test_pinning_workers_that_persist_do_not_hold_up_the_scripts_end(apply, tmp_path):
    """torch would wait 5 s for each, and then terminate it."""
    ending = "import atexit\natexit.register(lambda: say(ends=[each.exitcode for each in workers]))\n"
    workers = "import multiprocessing\nworkers = multiprocessing.active_children()\n"
    write_script(tmp_path, ending + CODE.replace("Data.noise = epoch > 0", "") + workers)
    done = apply("python", "train.py", settings={"workers": 2, "persistent_workers": True, "pin_memory": True})
    assert '"ends": [0, 0]' in done.stdout, done.stderr
