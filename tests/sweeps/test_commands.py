"""What a sweep file's `command`, `params` and `env` become."""

import pytest

from scalesweep.sweeps import InputError
from scalesweep.sweeps.config import spec


@pytest.fixture
def load(tmp_path):
    def run(text, *assignments):
        (tmp_path / "train.py").touch()
        (tmp_path / "mine.yaml").write_text(text)
        return spec.load(tmp_path / "mine.yaml", {}, assignments)

    return run


def commands(sweep):
    return [" ".join(sweep.job(point, "cpu", 1).command) for point in sweep.points]


@pytest.mark.parametrize(
    ("flags", "grid", "gpus", "nodes"),
    [
        ("--nnodes 2 --nproc_per_node 4 --rdzv-endpoint a:1", "{}", 8, 2),
        ("--nnodes=2:2 --nproc=1", "{}", 2, 2),
        ("--nproc_per_node=gpu", "{gpus: 4}", 4, None),
        ("--nproc_per_node={gpus} --nnodes {nodes}", "{gpus: 4, nodes: 2}", 4, 2),
        ("--standalone --run-path", "{}", 1, None),
    ],
)
def test_torchruns_flags_are_honoured(load, flags, grid, gpus, nodes):
    sweep = load(f"command: torchrun {flags} train.py --nnodes 9\ngrid: {grid}")
    assert [(point.settings["gpus"], point.settings["nodes"]) for point in sweep.points] == [(gpus, nodes)]
    assert commands(sweep) == ["python train.py --nnodes 9"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("command: torchrun --nproc_per_node=gpu train.py", "sweep grid.gpus"),
        ("command: torchrun --nnodes=1:4 train.py", "--nnodes=1:4 is not one count"),
        ("command: torchrun --numa-binding=node train.py", "cannot honour torchrun's --numa-binding"),
        ("command: accelerate launch --num_machines 2 train.py", "cannot start other machines"),
        ("command: mine.ipynb", "no file"),
        ("command: python train.py\ngrid: {env: [A=1]}", "give each variable its values"),
        ("command: python train.py\ngrid: {env: {A B: 1}}", "cannot name a variable"),
        ("command: python train.py\ngrid: {env: {CUDA_VISIBLE_DEVICES: 1}}", "use grid.gpus"),
        ("command: python train.py\nenv: {A: 1}", "Put it under `grid:`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, text, words):
    with pytest.raises(InputError, match=words):
        load(text)


@pytest.mark.parametrize(("content", "words"), [("{", "cannot be read"), ('{"cells": [%s]}', "code cell 1")])
def test_a_broken_notebook_is_refused(load, tmp_path, content, words):
    (tmp_path / "mine.ipynb").write_text(content.replace("%s", '{"cell_type": "code", "source": "x ="}'))
    with pytest.raises(InputError, match=words):
        load("command: mine.ipynb")


@pytest.mark.parametrize(
    ("values", "typed", "stored"),
    [
        ("[007, 12]", ["007", "12"], ["007", "12"]),
        ("[1.10, 1e-3]", ["1.10", "1e-3"], [1.1, 0.001]),
        ("[1.1, 1.10]", ["1.1", "1.10"], ["1.1", "1.10"]),
        ("[True, no, null, x]", ["True", "no", "null", "x"], [True, False, None, "x"]),
        ("[[1.0, 2.50]]", ["1.0,2.50"], [[1.0, 2.5]]),
    ],
)
def test_parameters_reach_the_script_as_typed(load, values, typed, stored):
    command = "command: python train.py {x}\n"
    for sweep in (load(f"{command}params: {{x: {values}}}"), load(command, f"params.x={values}")):
        assert commands(sweep) == [f"python train.py {text}" for text in typed]
        assert [point.params["x"] for point in sweep.points] == stored


def test_so_do_the_words_of_a_list_and_of_a_rule(load):
    sweep = load("command: [python, train.py, 1.10, '{x}']\nparams: {x: [007, 008]}\nexclude: {x: 007}")
    assert commands(sweep) == ["python train.py 1.10 008"]


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("{A: [01, null], B: True}}", [{"A": "01", "B": "True"}, {"A": None, "B": "True"}]),
        ("[{}, {A: 1, B: 2}]}", [{"A": None, "B": None}, {"A": "1", "B": "2"}]),
        ("{A: [1, 2]}}\nexclude: {env: {A: 1}}", [{"A": "2"}]),
        ("{A: [1, 2]}}\nexclude: {env.A: 2}", [{"A": "1"}]),
    ],
)
def test_variables_are_axes(load, text, variables):
    sweep = load("workload: small-cnn\ngrid: {env: " + text)
    assert [sweep.job(point, "cpu", 1).variables for point in sweep.points] == variables
