"""One sweep through the command line, an embedded Ray and an SQLite store, seen from every side."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pyarrow.parquet as pq
import pytest

from support import KNOWN, ROOT, scalesweep, write_sweep
from support.services import browser, mlflow_server, runs

WORKLOAD = """
from neighbour import faulty

def build(fault="none", note=None):
    return faulty(fault, from_batch=8)
"""
NOTE = "<script>document.title='owned'</script> [bold]$x^$ '"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder's name")
    shutil.copy(KNOWN, folder / "neighbour.py")
    (folder / "train.py").write_text(WORKLOAD)
    sweep = write_sweep(
        folder,
        workload="train.py:build",
        grid={"gpus": [1, 2, 3, 64], "global_batch": 8, "batch_per_gpu": 8},
        params={"fault": ["none", "raise", "oom"], "note": [NOTE]},
        exclude=[{"gpus": [2, 3, 64], "fault": ["raise", "oom"]}, {"gpus": 3, "batch_per_gpu": 8}],
        repeats=2,
        diagnose=True,
        price_per_gpu_hour=2,
    )
    done = scalesweep("run", sweep, "--device", "cpu", cwd=folder)
    print(done.stdout, done.stderr)
    out = folder / "results/mine"
    files = {name: pd.read_parquet(out / f"{name}.parquet") for name in ("trials", "summary", "steps")}
    return SimpleNamespace(folder=folder, out=out, done=done, **files)


def test_every_point_has_a_row_with_its_true_status(swept):
    assert swept.done.returncode == 1
    assert swept.trials["status"].value_counts().to_dict() == {"ok": 6, "skipped": 3, "failed": 2, "oom": 1}
    reasons = " ".join(swept.summary["error"].dropna())
    assert all(words in reasons for words in ("does not divide", "needs 64 CPU ranks", "planted", "allocate"))
    assert set(swept.trials["device"]) == {"cpu"} and set(swept.trials["param_note"]) == {NOTE}


def test_the_summary_has_intervals_and_keeps_strong_and_weak_scaling_apart(swept):
    points = swept.summary[swept.summary["status"] == "ok"].set_index("scaling")
    assert (points["samples_per_s_low"] < points["samples_per_s"]).all() and points["bottleneck"].notna().all()
    for kind in ("strong", "weak"):
        speedup = points.at[kind, "samples_per_s"] / points.at["both", "samples_per_s"]
        assert tuple(points.loc[kind, ["speedup", "efficiency"]]) == pytest.approx((speedup, speedup / 2))


def test_the_rate_can_be_recomputed_from_the_steps(swept):
    for trial in swept.trials[swept.trials["status"] == "ok"].itertuples():
        steps = swept.steps[(swept.steps["trial"] == trial.trial) & swept.steps["measured"]]
        assert steps["rank"].nunique() == trial.gpus and not steps["warmup"].any()
        step_ms = steps.loc[steps["rank"] == 0, "step_ms"].mean() + trial.restart_ms
        assert trial.samples_per_s == pytest.approx(1000 * trial.global_batch / step_ms)
        assert trial.torch and trial.cpu and trial.threads and trial.host and trial.peak_memory_gib > 0


def test_files_carry_their_format_version_and_no_password(swept):
    for name in ("trials", "summary", "steps"):
        assert pq.read_schema(swept.out / f"{name}.parquet").metadata[b"scalesweep.format"] == b"1"
    texts = [swept.done.stdout, swept.done.stderr, swept.trials.to_csv(), (swept.out / "report.html").read_text()]
    texts += [log.read_text() for log in swept.out.glob("logs/*")]
    assert not any("hunter2" in text for text in texts) and "me:***@db" in "".join(texts[4:])


def test_piped_output_is_plain_and_opens_with_the_answer(swept):
    assert swept.done.stdout.strip().startswith("Fastest") and "efficiency" in swept.done.stdout
    assert str(swept.out) in swept.done.stdout and "\x1b" not in swept.done.stdout + swept.done.stderr
    lines = [line for line in swept.done.stderr.splitlines()[1:] if "authentication token" not in line]
    assert all(re.match(r"\[\d+/\d+\] |mine: ", line) for line in lines) and "left" in lines[1]


def test_mlflow_mirrors_the_trials(swept):
    client, parent, children = runs(swept.folder)
    assert {name: run.info.run_id for name, run in children.items()} == dict(
        swept.trials[["trial", "mlflow_run_id"]].values
    )
    statuses = {"ok": "FINISHED", "oom": "FAILED", "failed": "FAILED", "skipped": "KILLED"}
    for trial in swept.trials.itertuples():
        run = children[trial.trial]
        assert (run.info.status, run.data.params["gpus"]) == (statuses[trial.status], str(trial.gpus))
        if trial.status == "ok":
            assert run.data.metrics["samples_per_s"] == trial.samples_per_s
            assert len(client.get_metric_history(run.info.run_id, "curve/step_ms")) > 10
    artifacts = {each.path for each in client.list_artifacts(parent.info.run_id)}
    assert artifacts == {"trials.parquet", "summary.parquet", "steps.parquet", "report.html"}


def test_a_bare_mlflow_ui_shows_the_runs_and_the_report(swept, tmp_path):
    _, parent, _ = runs(swept.folder)
    with mlflow_server(swept.folder) as (url, _), browser() as page:
        page.route(lambda address: not address.startswith((url, "blob:", "data:")), lambda route: route.abort())
        experiment = f"{url}/#/experiments/{parent.info.experiment_id}"
        page.goto(f"{experiment}/runs")
        page.locator(f"a[href*='{parent.info.run_id}']").first.wait_for(timeout=90_000)
        page.screenshot(path=tmp_path / "runs.png")
        page.goto(f"{experiment}/runs/{parent.info.run_id}/artifacts/report.html")
        report = page.frame_locator("iframe")
        assert "samples/s" in report.locator("#answer").inner_text(timeout=90_000)
        assert report.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        page.screenshot(path=tmp_path / "report.png")


def test_the_example_runs_on_the_results(swept):
    done = subprocess.run([sys.executable, ROOT / "analysis/example.py", swept.out], capture_output=True, text=True)
    assert done.returncode == 0 and "Predicted, not measured" in done.stdout, done.stderr


def test_report_needs_only_parquet_and_fills_any_store_once(swept, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    for name in ("trials", "steps"):
        shutil.copy(swept.out / f"{name}.parquet", copy)
    shutil.copy(swept.folder / "mlflow.db", tmp_path)  # a store that has the runs already
    done = scalesweep("report", copy, "--mlflow", "mlflow.db", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.splitlines()[:3] == swept.done.stdout.splitlines()[:3]
    assert (copy / "report.html").exists() and len(runs(tmp_path)[2]) == len(swept.trials)


def test_a_sweep_matches_itself(swept):
    done = scalesweep("compare", swept.out, swept.out, "--fail-below", "0.95", cwd=swept.folder)
    assert done.returncode == 0 and "3 tied" in done.stdout


@pytest.mark.parametrize(
    ("change", "words"),
    [("measure.tolerance=0.2", "measure.tolerance was 0.05"), (f"workload={KNOWN}:faulty", "workload code")],
)
def test_a_changed_sweep_is_refused_with_nothing_lost(swept, change, words):
    before = (swept.out / "trials.parquet").read_bytes()
    arguments = ["--set", change, "--set", "params={}", "--set", "exclude=[]"]
    done = scalesweep("run", "mine.yaml", *arguments, cwd=swept.folder)
    assert done.returncode == 2 and words in done.stderr and (swept.out / "trials.parquet").read_bytes() == before


def test_an_installed_wheel_inits_and_runs_beside_the_users_own_modules(tmp_path):
    source, site, study = tmp_path / "source", tmp_path / "site", tmp_path / "study"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "results"))
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, source], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl")], check=True)
    (study / "sweeps").mkdir(parents=True)
    for name in ("analysis.py", "sweeps/__init__.py", "example.py"):
        (study / name).write_text("raise RuntimeError('the user\\'s own')\n")
    installed = {"cwd": study, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = [sys.executable, "-c", "import scalesweep.sweeps as s; print(s.__file__)"]
    assert subprocess.check_output(where, text=True, **installed).startswith(str(site))

    assert "kept  example.py" in scalesweep("init", **installed).stdout and "own" in (study / "example.py").read_text()
    assert "-- SWEEP" in (study / "cluster.yaml").read_text() and (study / "submit.py").exists()
    small = ["--set", "grid={batch_per_gpu: 8}", "--set", "repeats=1", "--device", "cpu"]
    done = scalesweep("run", "sweep.yaml", *small, **installed)
    assert done.returncode == 0 and "Fastest" in done.stdout, done.stderr

    subprocess.run(
        [*pip, "install", *offline, "--target", tmp_path / "node", *study.glob(".scalesweep/*.whl")], check=True
    )
    files = [{path.relative_to(at) for path in (at / "scalesweep").rglob("*.*")} for at in (site, tmp_path / "node")]
    assert files[0] == files[1]
