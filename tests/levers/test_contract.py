"""What every lever owes: a trial and `apply` do the same with it, and taking it out restores the script."""

import gc
import importlib
import os
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from scalesweep.trainables import levers
from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.levers.lever import Promise
from scalesweep.trainables.vocabulary.axes import LIVE_AXES
from support import HERE, ROOT, said
from support.applying import applied

# Each with what it needs beside it, and a value that the script does not have.
CASES = {
    "background_saves": {"background_saves": True},
    "batch_per_gpu": {"batch_per_gpu": 8},
    "batched_fetch": {"batched_fetch": True},
    "cache": {"cache": "host"},
    "channels_last": {"channels_last": True},
    "compile": {"compile": True},
    "cuda_graphs": {"cuda_graphs": True},
    "cudnn_attention": {"cudnn_attention": False},
    "cudnn_benchmark": {"cudnn_benchmark": True},
    "data": {"data": "device"},
    "detect_anomaly": {"detect_anomaly": True},
    "deterministic": {"deterministic": True},
    "fused_optimizer": {"fused_optimizer": True},
    "gc_freeze": {"gc_freeze": True},
    "group_by_length": {"group_by_length": True},
    "persistent_workers": {"workers": 1, "persistent_workers": True},
    "pin_memory": {"pin_memory": True},
    "pixel_levels": {"pixel_levels": 2},
    "precision": {"precision": "bf16"},
    "prefetch_factor": {"workers": 1, "prefetch_factor": 3},
    "sync_batchnorm": {"sync_batchnorm": True},
    "threads": {"threads": 3},
    "workers": {"workers": 2},
}
OF_RANKS = ("no_sync", "static_graph", "bucket_mib", "bucket_views", "compress_gradients")
CODE = (HERE / "scripts/contract.py").read_text()
_SHARED = (torch, torch.nn.functional, torch.autograd, torch.Tensor, torch.autocast, nn.Module, nn.RNNBase, DataLoader)


def start():
    """The script's names. Its `steps` is a generator that trains, and yields each step's loss and samples."""
    exec(compile(CODE, HERE / "scripts/contract.py", "exec"), names := {"__name__": "contract"})
    return names


def losses(steps, count):
    return [next(steps) for _ in range(count)]


def surroundings():
    owners = (
        *_SHARED,
        _MapDatasetFetcher,
        torch.optim.Optimizer,
        torch.amp.GradScaler,
        sys.modules["torch.optim.adam"],
    )
    functions = {(owner, name): value for owner in owners for name, value in vars(owner).items() if callable(value)}
    switches = torch.backends.cudnn.benchmark, torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()
    process = (
        torch.get_num_threads(),
        gc.get_threshold(),
        gc.get_freeze_count() > 1000,
        len(_global_optimizer_post_hooks),
    )
    return functions, switches, process, os.environ.get("TORCHDYNAMO_DISABLE")


@pytest.fixture(scope="module")
def plain():
    torch.compile(lambda x: x + 1)(torch.ones(1))  # the compiler patches torch for good, when it is first used
    return losses(start()["steps"](), 40)


def test_every_lever_is_under_contract():
    with_their_own_tests = {"pad_lengths", "cache_images", "gpu_images", "run_ahead"}
    assert {*CASES, *OF_RANKS, *with_their_own_tests} == levers.declared().keys()


@pytest.mark.parametrize("axis", CASES)
def test_a_trial_and_apply_do_the_same(axis, script, plain):
    settings = CASES[axis]
    with applied(settings) as training:
        under_apply = losses(start()["steps"](), 40)
    assert training.tally.steps[axis] > 32 and not training.tally.reasons
    if levers.declared()[axis].promise is not Promise.ALLOWED:
        assert [loss for loss, _ in under_apply] == pytest.approx([loss for loss, _ in plain], rel=0.05)
        assert [samples for _, samples in under_apply] == [samples for _, samples in plain]
    if levers.declared()[axis].promise is Promise.SAME:
        assert under_apply == plain

    tape = "import runpy; from scalesweep.trainables.graphs import recorder\n"
    tape += f"recorder.Recorder = runpy.run_path({str(HERE / 'tape.py')!r})['Recorder']\n"
    tape += "sys.modules['scalesweep.trainables.live.taps'].Tap._restart = lambda _: 0\n"  # it comes by the clock
    ending = "\nfor at, step in enumerate(steps()):\n    at < 40 and say(step=step)\n    time.sleep(0.01)"
    outcome = script(tape + CODE + ending, job={"guarded": True}, **settings)
    assert outcome.status == "ok" and (outcome.figures.get(axis) == settings[axis] or axis == "sync_batchnorm")
    in_trial = [each["step"] for each in said(outcome)][:12]
    assert [samples for _, samples in in_trial] == [samples for _, samples in under_apply[:12]]
    assert [loss for loss, _ in in_trial] == pytest.approx([loss for loss, _ in under_apply[:12]], rel=1e-5)


@pytest.mark.parametrize("axis", CASES)
def test_a_lever_goes_into_a_live_training_and_comes_out_without_a_trace(axis, plain):
    before = surroundings()
    with applied({}) as training:
        names = start()
        losses(steps := names["steps"](), 13)
        watched = surroundings()
        with levers.installed(training, CASES[axis]):
            losses(steps, 30)
        acted = training.tally.steps[axis]
        assert acted > 0 or axis not in LIVE_AXES
        assert surroundings() == watched and type(names["model"][1]) is nn.BatchNorm2d
        losses(steps, 12)
        assert training.tally.steps[axis] == acted + 7 * (axis == "pin_memory")  # which ends with its epoch
        names["restart"]()
        assert losses(names["steps"](), 40) == plain
    assert surroundings() == before and "_compiled_call_impl" not in vars(names["model"])


def test_patches_come_off_in_any_order_and_leave_the_scripts_own():
    class Owner:
        def value():
            return "own"

    first, second, own = Patches(), Patches(), Owner.value
    first.around(Owner, "value")(lambda original: original() + " first")
    second.around(Owner, "value")(lambda original: original() + " second")
    first.close()
    assert Owner.value() == "own second"
    second.close()
    assert Owner.value is own
    first.around(Owner, "value")(lambda original: original() + " first")
    Owner.value = (lambda patched: lambda: patched() + " script's")(Owner.value)
    first.close()
    assert Owner.value() == "own script's"


def test_imports_run_one_way():
    def imported(path):
        for package, names in re.findall(r"from (scalesweep\S*) import \(?([\w, \n]+?)\)?$", path.read_text(), re.M):
            is_package = importlib.util.find_spec(package).submodule_search_locations
            parts = [f"{package}.{name}" for name in re.findall(r"\w+", names)] if is_package else []
            yield from [part for part in parts if importlib.util.find_spec(part)] or [package]

    files = {
        ".".join(["scalesweep", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
        for path in (ROOT / "trainables").rglob("*.py")
    }
    graph = {name: set(imported(path)) - {name} for name, path in files.items()}
    assert set(TopologicalSorter(graph).static_order()) >= files.keys()
    rooms = [
        "hooks",
        "training",
        "data",
        "graphs",
        "arithmetic",
        "exchange",
        "padding",
        "proof",
        "levers",
        "live",
        "probes",
        "process",
    ]
    rank = lambda name: next((at for at, room in enumerate(rooms) if f".trainables.{room}" in name), None)  # noqa: E731
    upward = [(a, b) for a, each in graph.items() for b in each if None not in (rank(a), rank(b)) and rank(b) > rank(a)]
    assert upward == []


def test_a_fork_collects_none_of_our_garbage_even_in_its_first_handlers():
    """A dead CUDA event would end a loader's worker."""
    code = """if 1:
        import gc, os, weakref
        os.register_at_fork(after_in_child=lambda: [[] for _ in range(9999)] and None)
        from scalesweep.trainables.training import training
        training._spare_forks_our_garbage()
        gc.collect()
        dead = type("Event", (), {})()
        dead.cycle, alive = dead, weakref.ref(dead)
        del dead
        if not os.fork():
            gc.collect()
            os._exit(not (alive() and gc.isenabled()))
        assert os.wait()[1] == 0 and gc.isenabled()
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
