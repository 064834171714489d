"""A script runs however people start it, and what it read is known."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scalesweep.trainables.training import graph
from support import assert_rate, said, write_script

pytestmark = pytest.mark.cold


def test_another_interpreter_that_has_torch_but_not_scalesweep(script, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    needed = ("torch", "torchgen", "functorch", "nvidia", "cuda", "sympy", "mpmath", "networkx", "typing_extensions.py")
    for name in needed:
        if (source := Path(torch.__file__).parents[1] / name).exists():
            (packages / name).symlink_to(source)
    grid = {"precision": "bf16", "workers": 1, "fused_optimizer": True}
    outcome = script("say(prefix=sys.prefix); train()", "env/bin/python train.py", probe=True, **grid)
    assert outcome.status == "ok" and "probes_failed" not in outcome.flags
    assert said(outcome) == [{"prefix": str(tmp_path / "env")}]


@pytest.mark.parametrize("layer", [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4, False), torch.nn.Conv1d(4, 4, 1)])
def test_half_precision_shows_in_the_operands_that_an_older_torch_offers(layer):
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(torch.ones(4, 4))
    assert {each.dtype for node in graph.nodes(output) for each in graph.operands(node)} == {torch.bfloat16}


def test_a_script_that_asks_for_a_terminal_gets_one(script):
    outcome = script("rows, columns = os.popen('stty size').read().split(); say(columns=columns); train()")
    assert_rate(outcome, 4 / 0.02)
    assert said(outcome) == [{"columns": "120"}]


def test_through_a_shell_and_python_m_with_all_that_it_read(script, tmp_path):
    (tmp_path / "go.sh").write_text("python -c 'import os'\npython -m train --config c.json\n")
    (tmp_path / "c.json").write_text('{"plugin": "extra"}')
    (tmp_path / "extra.py").write_text("batch = 8")
    code = """
        import argparse, importlib
        argparse.ArgumentParser().format_help()
        plugin = importlib.import_module(json.loads(Path(sys.argv[2]).read_text())["plugin"])
        os.getenv("WIDTH"), Path("resume.pt").exists()
        train(batches=loader(plugin.batch))
        """
    outcome = script(code, "bash go.sh")
    assert_rate(outcome, 8 / 0.02)
    own = {Path(name).name for name in outcome.inputs.files if name.startswith(str(tmp_path))}
    assert own == {"train.py", "parts.py", "c.json", "extra.py", "resume.pt"} and outcome.inputs.variables == {"WIDTH"}


@pytest.mark.parametrize(("options", "gpus"), [("--num_processes 1", 1), ("", 2)])
def test_accelerate_launch(script, options, gpus):
    code = """
        from accelerate import Accelerator
        accelerator, model = Accelerator(cpu=True), nn.Sequential(Net(4, 4), Net(4, 4), Net())
        model, optimizer, batches = accelerator.prepare(model, sgd(model), loader())
        for batch in batches:
            accelerator.backward(model(batch).mean())
            optimizer.step()
            optimizer.zero_grad()
        """
    outcome = script(
        code, f"accelerate launch {options} train.py", batch_per_gpu=6, **{} if options else {"gpus": gpus}
    )
    assert_rate(outcome, gpus * 6 / 0.06)


def test_hydra_leaves_no_outputs(script, tmp_path):
    (tmp_path / "config.yaml").write_text("batch: 4\nlr: ${oc.env:RATE,1}")
    code = """
        import hydra

        @hydra.main(config_path=".", config_name="config", version_base=None)
        def main(config):
            train(batches=loader(config.batch * int(config.lr)))

        main()
        """
    outcome = script(code, "python train.py batch={batch_per_gpu} hydra.job.chdir=true", batch_per_gpu=8)
    assert_rate(outcome, 8 / 0.02)
    assert not (tmp_path / "outputs").exists()
    assert str(tmp_path / "config.yaml") in outcome.inputs.files and "RATE" in outcome.inputs.variables


def test_a_notebook(script, tmp_path):
    write_script(tmp_path, "")
    cells = [
        ("markdown", "# Title"),
        ("code", "%matplotlib inline\n!pip install nothing\nfrom parts import *\n%env SIZE=8"),
        ("code", "%%time\ntrain(batches=loader(int(os.environ['SIZE'])))"),
    ]
    content = {"cells": [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells]}
    (tmp_path / "train.ipynb").write_text(json.dumps(content))
    assert_rate(script("", "train.ipynb"), 8 / 0.02)
