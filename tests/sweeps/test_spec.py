import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.sweeps.config import command, spec, yaml_text
from scalesweep.sweeps.tracking import tracker
from scalesweep.trainables.process.host import free_port
from scalesweep.trainables.vocabulary.errors import InputError
from support import scalesweep

CLEAN = """\
workload: train.py:build
grid:
  gpus: [1, 2]
  precision: [fp16, bf16]
  cudnn_benchmark: [true, false]
params:
  lr: 0.01
measure: {tolerance: 0.02}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "train.py").write_text("import helper\ndef build(lr: float = 1, frames: int = 2): ...\n")
    (tmp_path / "helper.py").write_text("size = 1\n")

    def read(text, *assignments):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return spec.load(tmp_path / "mine.yaml", {}, assignments)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# café\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("fp16", "FP16").replace("bf16", "bfloat16"),
        CLEAN.replace("fp16", "\u201cfp16\u201d"),
        CLEAN.replace("true", "on").replace("false", "OFF"),
        CLEAN.replace("0.01", "1e-2").replace("0.02", "2E-2"),
        CLEAN.replace("[1, 2]", "1, 2"),
        CLEAN.replace("[1, 2]", "['1', 02, 2.0]"),
        "---\n" + CLEAN + "exclude:\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("repeat=2", "repeat: unknown key. Did you mean 'repeats'?"),
        ("gpus=2", "Put it under `grid:`"),
        ("measure.tolerence=1", "Did you mean 'tolerance'?"),
        ("grid.worker=1", "grid.worker: unknown axis. Did you mean 'workers'?"),
        ("grid.precision=fp61", "grid.precision: unknown value 'fp61'. Did you mean"),
        ("grid.gpus=0", "whole number from 1"),
        ("grid.gpus=true", "whole number from 1"),
        ("grid.gpus=[]", "empty"),
        ("grid.global_batch=1,024", "ambiguous"),
        ("grid.compile=maybe", "not a switch"),
        ("params.frame=3", "params.frame: build() in train.py has no such parameter. Did you mean 'frames'?"),
        ("params.frames=many", "takes int"),
        ("workload=trian.py:build", "Did you mean 'train.py'?"),
        ("workload=train.py:biuld", "Did you mean 'build'?"),
        ("workload=resnet5", "Did you mean 'resnet50'?"),
        ("workload=no.such:build", "no module"),
        ("command=python train.py", "exactly one"),
        ("repeats=20000", "limit is 100,000"),
        ("repeats=0", "repeats"),
        ("exclude=[{gpu: 1}]", "Did you mean 'gpus'?"),
        ("exclude=[{gpus: [1, 2]}]", "no point"),
        ("measure={min_seconds: 9, max_seconds: 1}", "above max_seconds"),
    ],
)
def test_bad_input_names_the_file_the_key_and_the_fix(load, change, words):
    with pytest.raises(InputError) as caught:
        load(CLEAN, change)
    assert "mine.yaml: " in str(caught.value) and words in str(caught.value)


def test_a_duplicate_key_is_an_error(load):
    with pytest.raises(InputError, match="line 4: 'gpus' is already set on line 3"):
        load(CLEAN.replace("  precision", "  gpus: 4\n  precision"))


JSONISH = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=5,
)
KEYS = "name workload command grid grid.gpus grid.precision params params.size exclude measure measure.tolerance search"


@given(st.dictionaries(st.sampled_from(KEYS.split()), JSONISH, max_size=2), st.text())
def test_any_input_is_a_sweep_or_an_input_error(overrides, text):
    for attempt in (lambda: spec.load("quick", overrides).points, lambda: [yaml_text.parse(text, "text")]):
        try:
            assert attempt()
        except InputError as error:
            assert str(error)


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_numbers_read_back_however_they_are_written(number):
    assert yaml_text.parse(repr(number), "") == yaml_text.parse(yaml.safe_dump(number), "") == number


def batches(sweep):
    return {
        (p.settings["gpus"], p.settings["global_batch"], p.settings["batch_per_gpu"], p.scaling) for p in sweep.points
    }


def test_a_point_shared_by_strong_and_weak_scaling_runs_once():
    sweep = spec.load({"workload": "video", "grid": {"gpus": [1, 2, 3], "global_batch": 8, "batch_per_gpu": 8}}, {})
    strong, weak = {(2, 8, 4, "strong"), (3, 8, None, "strong")}, {(2, 16, 8, "weak"), (3, 24, 8, "weak")}
    assert batches(sweep) == {(1, 8, 8, "both"), *strong, *weak}
    assert [point.conflict() for point in sweep.points if point.conflict()] == [
        "A global batch of 8 does not divide over 3 GPUs. Use a multiple."
    ]


def test_points_that_differ_only_in_a_setting_without_effect_run_once():
    grid = {"data": ["loader", "device"], "workers": [0, 2], "persistent_workers": [0, 1], "strategy": ["dp", "ddp"]}
    points = spec.load({"workload": "video", "grid": grid}, {}).points
    assert [(p.settings["data"], p.settings["workers"], p.settings["persistent_workers"]) for p in points] == [
        ("loader", 0, False),
        ("loader", 2, False),
        ("loader", 2, True),
        ("device", 0, False),
    ]


def test_point_ids_do_not_change_between_releases():
    assert spec.load({"workload": "video", "grid": {"workers": 2}}, {}).points[0].id == "513288362225"


def test_the_fingerprint_follows_imports_and_ignores_comments(load, tmp_path):
    before = load(CLEAN).target.fingerprint()
    (tmp_path / "helper.py").write_text("size = 1  # pixels\n")
    (tmp_path / "notes.py").write_text("unrelated = 1\n")
    assert load(CLEAN).target.fingerprint() == before
    (tmp_path / "helper.py").write_text("size = 2\n")
    assert load(CLEAN).target.fingerprint() != before


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("command: python train.py --bs {batch_size}", "Did you mean 'batch_per_gpu'?"),
        ("command: python train.py\ngrid: {accumulate: [1, 2]}", "Pass {accumulate} in `command`"),
        ("command: python train.py\nparams: {lr: 1}", "cannot reach the script"),
        ("command: python train.py | tee log", "without a shell"),
        ("command: python trian.py", "Did you mean 'train.py'?"),
        ("command: train.py", "write: python train.py"),
    ],
)
def test_a_command_that_would_be_swept_in_vain_is_refused(load, text, words):
    with pytest.raises(InputError) as caught:
        load(text)
    assert words in str(caught.value)


@given(st.text())
def test_a_value_stays_one_argument(value):
    assert command.fill(["--x={x}", "{{x}}", '{"a": 1}'], {"param_x": value}) == (f"--x={value}", "{x}", '{"a": 1}')


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name: модель".encode("cp1251"), "line 1: this is not UTF-8"),
        ("name: [\u201ca, b\u201d]", "curly quote is not closed"),
        ("a: [" + "1, " * 100_000 + "]", "limit of 256 KiB"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)), "aliases"),
        ("a: &a [*a]", "not YAML text"),
        ("a" + " " * 200_000 + "b", "not a sweep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_safely_is_refused(load, text, words):
    with pytest.raises(InputError, match=words):
        load(text)


def test_curly_quotes_inside_text_stay(load):
    assert load(CLEAN + 'name: "a \u201cb\u201d, c"').name == "a \u201cb\u201d, c"


@pytest.mark.parametrize("uri", ["file:./mlruns", "databricks", "databricks://profile"])
def test_an_mlflow_address_that_would_log_nothing_is_refused(uri):
    with pytest.raises(InputError, match="MLflow cannot use"):
        tracker.resolve(uri)


def test_bad_input_exits_2_without_a_traceback_or_a_trace_on_disk(tmp_path):
    for arguments in (["--set", "grid.gpu=1"], ["--device", "gpu"], ["--mlflow", "htp://x"]):
        done = scalesweep("run", "quick", *arguments, cwd=tmp_path)
        assert done.returncode == 2 and done.stderr.startswith("error: ") and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_ascii_locale_escapes_what_it_cannot_print(tmp_path):
    (tmp_path / "mine.yaml").write_text("name: é±\nworkload: small-cnn", encoding="utf-8")
    done = scalesweep("plan", "mine.yaml", cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "\\xe9+/-: 1 points" in done.stdout


def test_plan_lists_the_points_without_heavy_imports(tmp_path):
    code = "import sys, atexit; from scalesweep.sweeps.cli import main;"
    code += "atexit.register(lambda: print({'ray', 'torch', 'pandas', 'mlflow'} & set(sys.modules))); main()"
    done = subprocess.run([sys.executable, "-c", code, "plan", "video"], cwd=tmp_path, capture_output=True, text=True)
    assert "26 points, 78 trials" in done.stdout and done.stdout.endswith("set()\n")


def test_plan_allows_for_a_scripts_start_and_its_diagnosis(tmp_path):
    (tmp_path / "train.py").touch()
    options = ["--set", "grid.workers=0,1", "--set", "measure.max_seconds=2"]
    done = scalesweep("plan", *options, "--", "python", "train.py", cwd=tmp_path)
    assert "6 trials" in done.stdout and "About 0.9 to 3.4 minutes" in done.stdout  # the windows are 0.2 of those


def test_a_google_store_that_fails_is_given_up(tmp_path):
    out = f"gs://anonymous@bucket/mine?scheme=http&endpoint_override=127.0.0.1:{free_port()}"
    done = scalesweep("report", out, cwd=tmp_path, timeout=300)  # Arrow's own patience is 900 s
    assert done.returncode == 2 and "credentials" in done.stderr and "Traceback" not in done.stderr, done.stderr
