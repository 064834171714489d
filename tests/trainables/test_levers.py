"""Each axis reaches a script that has no placeholder, as seen from inside it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support import ROOT, assert_rate, said, write_script

gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]
IMAGES = """
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.last = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(16, 1)
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, x):
            x = self.conv(x)
            for at, value in enumerate([x.element_size(), x.stride(1) == 1, torch.compiler.is_compiling()]):
                self.seen[at].fill_(value)
            return self.last(self.norm(x).view(len(x), -1)).sigmoid()

    class Images(torch.utils.data.Dataset):
        reads, pixels = 0, torch.rand(64, 3, 4, 4)

        def __len__(self):
            return 64

        def __getitem__(self, index):
            Images.reads += 1
            return self.pixels[index], index

    torch.set_num_threads(2)
    model = Classifier().to(device)
    keys, batches, steps = list(model.state_dict()), DataLoader(Images(), 4, shuffle=True), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    while True:
        for images, indices in batches:
            optimizer.zero_grad()
            output = model(images.to(device))
            loss = nn.BCELoss()(output, (indices[:, None] % 2).float().to(device))
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 100)
            optimizer.step()
            time.sleep(0.01)
            if (steps := steps + 1) <= 24:
                say(
                    seen=model.seen.tolist(), norm=norm.item(), loss=loss.item(), layer=type(model.norm).__name__,
                    fused=optimizer.param_groups[0]["fused"], threads=torch.get_num_threads(), reads=Images.reads,
                    indices=indices.tolist(), weight=model.last.weight.sum().item(), source=images.device.type,
                    variables=[os.getenv("ONE"), os.getenv("HOME")], whole=list(model.state_dict()) == keys,
                    running=model.norm.running_mean.sum().item(),
                )
    """
STEPS = {"measure": {"min_seconds": 0.6}}


@pytest.mark.parametrize("device", DEVICES)
def test_levers_change_how_a_script_runs_and_not_what_it_learns(script, device):
    plain = script(IMAGES, precision="fp32", **STEPS)
    first = said(plain)[0]
    assert (first["seen"], first["fused"], first["threads"]) == ([4, 0, 0], None, 2)
    assert not any(plain.figures[axis] for axis in ("channels_last", "fused_optimizer", "compile", "cuda_graphs"))

    common = {"channels_last": True, "fused_optimizer": True, "threads": 1}
    grids = [{"precision": "bf16"}, {"precision": "fp16"}]
    if device == "cuda":
        grids += [{"precision": each, "cuda_graphs": True} for each in ("fp32", "fp16")]
    for grid in grids:
        outcome = script(IMAGES, probe=True, env={"ONE": "1", "HOME": None}, **common | grid, **STEPS)
        assert {axis: outcome.figures[axis] for axis in common | grid} == common | grid
        assert "probes_failed" not in outcome.flags
        last = said(outcome)[-1]
        assert last["seen"] == [4 if grid["precision"] == "fp32" else 2, 1, 0] and last["whole"]
        assert (last["fused"], last["threads"], last["variables"]) == (None, 1, ["1", None])
        # A scaler begins by skipping steps, and its gradients must be unscaled before they are clipped.
        names = ("loss",) if grid["precision"] == "fp16" else ("loss", "norm", "running")
        for name in names:
            ours, theirs = ([each[name] for each in said(run)[:12]] for run in (outcome, plain))
            np.testing.assert_allclose(ours, theirs, rtol=1e-3 if grid["precision"] == "fp32" else 0.15, atol=0.01)
        assert last["norm"] < 20


@pytest.mark.parametrize("device", DEVICES)
def test_compile(script, device):
    outcome = script(IMAGES, compile=True, precision="bf16", probe=True, **STEPS)
    assert (outcome.figures["compile"], outcome.figures["precision"]) == (True, "bf16")
    assert said(outcome)[-1]["seen"] == [2, 0, 1] and said(outcome)[-1]["whole"]


def test_a_frozen_convolution_takes_channels_last(script):
    outcome = script(
        """
        body = nn.Conv2d(3, 4, 2, device=device).requires_grad_(False)
        model = nn.Sequential(body, nn.Flatten(), Net())
        optimizer = sgd(model[2])
        for batch in DataLoader(torch.rand(4000, 3, 2, 2, device=device), 4):
            model(batch).mean().backward()
            optimizer.step()
        """,
        channels_last=True,
    )
    assert outcome.figures["channels_last"] and "no_effect:channels_last" not in outcome.flags
    assert set(outcome.figures["inert_axes"].split(",")) - {"gpu_images"} == {"pad_lengths", "run_ahead"}


def test_a_trial_says_which_levers_have_nothing_to_act_on(script):
    inert = script("torch.optim.SGD = torch.optim.Rprop; train()").figures["inert_axes"]
    expected = {"channels_last", "cudnn_benchmark", "fused_optimizer", "pad_lengths", "run_ahead"}
    assert set(inert.split(",")) - {"gpu_images"} == expected  # a warm parent has imported torchvision


def test_a_scripts_own_choices_can_be_turned_off(script):
    outcome = script(
        """
        model = torch.compile(Net(), backend=lambda *_: sys.exit("compiled"))
        optimizer, scaler = sgd(model, fused=True), torch.amp.GradScaler(device)
        for batch in loader():
            with torch.autocast(device, torch.float16):
                loss = model(batch).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            say(dtype=loss.dtype, fused=optimizer.param_groups[0]["fused"], scale=scaler.get_scale())
        """,
        compile=False,
        precision="fp32",
        fused_optimizer=False,
    )
    assert_rate(outcome, 4 / 0.02)
    assert said(outcome)[-1] == {"dtype": "torch.float32", "fused": None, "scale": 1}


@pytest.mark.parametrize("device", DEVICES)
def test_a_resident_dataset_is_read_once(script, device):
    outcome = script(IMAGES, data="device", **STEPS)
    steps = said(outcome)
    assert outcome.figures["data"] == "device" and steps[0]["reads"] == steps[-1]["reads"] <= 65
    assert sorted(i for each in steps[:16] for i in each["indices"]) == list(range(64))
    assert steps[0]["source"] == device


@pytest.mark.parametrize("grid", [{}, {"data": "device"}, pytest.param({"sync_batchnorm": True}, marks=gpu)])
def test_a_single_process_is_wrapped_in_ddp_and_its_loader_sharded(script, grid):
    outcome = script(IMAGES, gpus=2, probe=True, **grid, **STEPS)
    assert "wrapped_in_ddp" in outcome.flags and "probes_failed" not in outcome.flags
    assert (outcome.figures["strategy"], outcome.figures["global_batch"]) == ("ddp", 8)
    assert outcome.figures["communication"] is not None
    first, second = said(outcome)[:24], said(outcome)[24:]
    assert sorted(i for each in first[:8] + second[:8] for i in each["indices"]) == list(range(64))
    assert first[-1]["weight"] == second[-1]["weight"] != first[0]["weight"]
    assert first[0]["layer"] == ("SyncBatchNorm" if "sync_batchnorm" in grid else "BatchNorm2d")


@pytest.mark.parametrize(
    ("code", "command", "grid", "words"),
    [
        ("train()", "python train.py {precision}", {"precision": "bf16"}, "ran with default"),
        ("train()", "python train.py {compile}", {"compile": True}, "ran with false"),
        ("os.environ['MODE'] = 'b'; train()", "python train.py", {"env": {"MODE": "a"}}, "sets MODE itself"),
        ("torch.optim.SGD = torch.optim.Rprop; train()", "python train.py", {"fused_optimizer": True}, "Only Adam"),
    ],
)
def test_a_setting_that_is_not_in_effect_gives_no_figure(script, code, command, grid, words):
    outcome = script(code, command, **grid)
    assert outcome.status == "skipped" and words in outcome.error and "samples_per_s" not in outcome.figures


@gpu
def test_a_model_that_cannot_be_captured_says_why(script):
    outcome = script("train()", cuda_graphs=True)
    assert outcome.status == "skipped" and "on the CPU" in outcome.error


def test_the_gradient_exchange_of_a_script_is_measured(script):
    outcome = script(
        """
        def slowly(_, bucket):
            time.sleep(0.06)
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(Net())
        model.register_comm_hook(None, slowly)
        train(model)
        """,
        gpus=2,
        probe=True,
    )
    assert outcome.figures["bottleneck"] == "communication"
    assert outcome.figures["communication"] == pytest.approx(0.06 / 0.08, rel=0.01)


def test_a_new_axis_is_one_declaration_and_one_lever(tmp_path):
    package = tmp_path / "copy/scalesweep"
    for part in ("analysis", "sweeps", "trainables"):
        shutil.copytree(ROOT / part, package / part)
    (package / "__init__.py").touch()
    axes = package / "trainables/vocabulary/axes.py"
    declared = '        Axis("anomalies", bool, None, "anomaly mode"),\n        Axis("nodes"'
    axes.write_text(axes.read_text().replace('        Axis("nodes"', declared))
    (package / "trainables/levers/anomalies.py").write_text(
        "import torch\n"
        "from scalesweep.trainables.levers.lever import *\n"
        "def install(training, on, patches): pin(patches, torch.set_anomaly_enabled, False, on)\n"
        "LEVER = Lever(Stage.PROCESS, Promise.SAME, install, lambda training: torch.is_anomaly_enabled())\n"
    )
    write_script(tmp_path, "say(on=torch.is_anomaly_enabled()); train()")
    program = """
from scalesweep.analysis.record.schema import trials_table
from scalesweep.sweeps.config import spec
from scalesweep.trainables.process.node import Node
from scalesweep.trainables.process.trial import NodeShare, run_trial
sweep = spec.load({"command": "python train.py", "grid": {"anomalies": True}}, {})
outcome = run_trial(sweep.job(sweep.points[0], "cpu", 1), [Node()], [NodeShare()])
print(trials_table([outcome.figures])["anomalies"].to_pylist(), outcome.log)
"""
    command = ["env", f"PYTHONPATH={package.parent}:{os.environ['PYTHONPATH']}", sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("[True]") and '{"on": true}' in done.stdout, done.stderr


@pytest.mark.parametrize("manner", ["torch.no_grad()", "torch.enable_grad()"])
def test_validation_keeps_its_own_batch(script, manner):
    code = f"""
        model, batches, held_out = Net(), loader(4, 24), loader(6, 12)
        optimizer = sgd(model)
        while True:
            model.train()
            for batch in batches:
                model(batch).sum().backward()
                optimizer.step()
            model.eval()
            with {manner}:
                say(trained=len(batch), validated=[len(each) for each in held_out], count=len(held_out))
        """
    outcome = script(code, batch_per_gpu=8)
    assert outcome.figures["batch_per_gpu"] == 8
    assert said(outcome)[-1] == {"trained": 8, "validated": [6, 6], "count": 2}


def test_debugging_switches_the_collector_and_fetching_are_axes(script):
    code = """
        torch.autograd.set_detect_anomaly(True)
        torch.use_deterministic_algorithms(True)
        rows = TensorDataset(torch.arange(16_000.0).view(-1, 4), torch.arange(4000))
        rows = torch.utils.data.Subset(rows, range(1, 4000, 2))
        model = Net()
        optimizer = sgd(model)
        for x, y in DataLoader(rows, 2):
            model(x).sum().backward()
            optimizer.step()
            say(
                anomaly=torch.is_anomaly_enabled(), exact=torch.are_deterministic_algorithms_enabled(),
                frozen=gc.get_freeze_count() > 1000, batch=[x.tolist(), y.tolist(), str(y.dtype)],
            )
        """
    settings = {"detect_anomaly": False, "deterministic": False, "gc_freeze": True, "batched_fetch": True}
    plain, changed = script(code), script(code, **settings)
    assert all(plain.figures[axis] != changed.figures[axis] == value for axis, value in settings.items())
    before, after = said(plain)[2], said(changed)[2]
    assert after == {"anomaly": False, "exact": False, "frozen": True, "batch": before["batch"]} and before["anomaly"]


def test_fp32_overrules_the_newer_switch_for_tf32(script):
    code = """
        torch.backends.fp32_precision = "tf32"
        model, switches = Net(), (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
        model.register_forward_hook(lambda *_: say(inside=[each.fp32_precision for each in switches]))
        train(model)
        """
    outcome = script(code, precision="fp32")
    assert outcome.figures["precision"] == "fp32" and said(outcome)[-1] == {"inside": ["ieee", "ieee"]}


def test_fsdp2s_own_mixed_precision_is_seen(script):
    code = """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        dist.init_process_group("gloo")
        train(fully_shard(Net(4, 2), mp_policy=MixedPrecisionPolicy({"bf16": torch.bfloat16}[sys.argv[1]])))
        """
    outcome = script(code, "torchrun train.py {precision}", gpus=2, precision="bf16")
    assert (outcome.status, outcome.figures["precision"], outcome.figures["strategy"]) == ("ok", "bf16", "fsdp")
