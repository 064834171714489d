"""One sweep through the command line, an embedded Ray and an SQLite store, seen from every side."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import forks
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
import sqlalchemy
from mlflow import MlflowClient
from mlflow.store.tracking.dbmodels.initial_models import Base as first_tables

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.store import Store
from support import KNOWN, ROOT, SCALESWEEP, alive, empty_store, heed_ctrl_c, scalesweep, until, write_sweep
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
    assert (points["samples_per_s_low"] <= points["samples_per_s"]).all() and points["bottleneck"].notna().all()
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
    assert not any(b"hunter2" in path.read_bytes() for path in swept.out.glob("traces/*"))


def test_piped_output_is_plain_and_opens_with_the_answer(swept):
    assert swept.done.stdout.strip().startswith("Fastest") and "efficiency" in swept.done.stdout
    assert str(swept.out) in swept.done.stdout and "\x1b" not in swept.done.stdout + swept.done.stderr
    lines = [line for line in swept.done.stderr.splitlines() if not re.search("authentication token|^Other proc", line)]
    assert all(re.match(r"\[\d+/\d+\] |mine: ", line) for line in lines) and "left" in lines[2]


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
    tables = {f"{name}.parquet" for name in ("trials", "summary", "steps", "findings", "lines")}
    assert artifacts == {*tables, "report.html", "traces"}


def test_the_printed_link_lists_the_points_and_mlflow_shows_the_report(swept, tmp_path):
    _, parent, _ = runs(swept.folder)
    with mlflow_server(swept.folder) as (url, _), browser() as page:
        page.route(lambda address: not address.startswith((url, "blob:", "data:")), lambda route: route.abort())
        experiment = f"{url}/#/experiments/{parent.info.experiment_id}"
        page.set_viewport_size({"width": 2400, "height": 900})
        page.goto(url + re.search(r"open http://127.0.0.1:5000(\S+)", swept.done.stdout)[1])
        rates = page.locator(".ag-cell[col-id*='point_samples_per_s']")
        rates.nth(2).wait_for(timeout=90_000)
        page.screenshot(path=tmp_path / "runs.png")
        points = swept.summary[swept.summary["status"] == "ok"]
        assert list(map(float, rates.all_inner_texts())) == pytest.approx(list(points["samples_per_s"]), rel=1e-2)
        assert page.locator(".ag-cell[col-id*='limit']").all_inner_texts() == list(points["bottleneck"])
        assert {"gpus", "efficiency"} <= set(page.inner_text(".ag-header").split())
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
    done = scalesweep("compare", swept.out, swept.out, "--fail-below", "0.99", cwd=swept.folder)
    assert done.returncode == 0 and "3 tied" in done.stdout


def test_a_gate_cannot_tell_from_repeats_that_disagree(swept, tmp_path):
    store = Store.open(Folder(shutil.copytree(swept.out, tmp_path / "noisy")))
    for row in (row for row in store.rows.values() if row["samples_per_s"]):
        row["samples_per_s"] *= 0.5 + row["repeat"]
    store.write_trials()
    done = scalesweep("compare", swept.out, store.folder, "--fail-below", "0.95", cwd=swept.folder)
    assert done.returncode == 3 and "Cannot tell" in done.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [("pack=true", "pack was False"), (f"workload={KNOWN}:faulty", "workload code")],
)
def test_a_changed_sweep_is_refused_with_nothing_lost(swept, change, words):
    before = (swept.out / "trials.parquet").read_bytes()
    arguments = ["--set", change, "--set", "params={}", "--set", "exclude=[]"]
    done = scalesweep("run", "mine.yaml", *arguments, cwd=swept.folder)
    assert done.returncode == 2 and words in done.stderr and (swept.out / "trials.parquet").read_bytes() == before


@pytest.mark.parametrize("name", ["steps.parquet", "trials.parquet", "traces/*.json", "parts/x-0.parquet"])
def test_a_damaged_file_is_named(swept, tmp_path, name):
    copy = shutil.copytree(swept.out, tmp_path / "copy")
    (copy / "parts").mkdir(exist_ok=True)
    path = next(copy.glob(name), copy / name)
    path.write_bytes((path if path.exists() else copy / "steps.parquet").read_bytes()[:200])
    commands = [["report", copy], ["run", "mine.yaml", "--out", copy]]
    for arguments in commands if name == "steps.parquet" else commands[:1]:
        done = scalesweep(*arguments, cwd=swept.folder)
        assert done.returncode == 2 and f"{path} cannot be read" in done.stderr and "Traceback" not in done.stderr


def test_a_read_only_folder_still_gives_its_answer(swept):
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, swept.out, *SCALESWEEP, "report", swept.out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.splitlines()[:3] == swept.done.stdout.splitlines()[:3], done.stderr
    assert "cannot be written" in done.stderr


def test_another_mlflows_database_is_left_as_it_is(swept, tmp_path):
    copy, database = shutil.copytree(swept.out, tmp_path / "copy"), tmp_path / "old.db"
    engine = sqlalchemy.create_engine(f"sqlite:///{database}")
    first_tables.metadata.create_all(engine)
    engine.dispose()
    before = database.read_bytes()
    done = scalesweep("report", copy, "--mlflow", database, cwd=tmp_path)
    assert done.returncode == 1 and "another MLflow version's" in done.stderr and database.read_bytes() == before


def test_the_files_of_a_database_elsewhere_stay_out_of_git_status(swept, tmp_path):
    copy, code = shutil.copytree(swept.out, tmp_path / "copy"), tmp_path / "code"
    subprocess.run(["git", "init", "-q", code], check=True), empty_store(tmp_path)
    assert scalesweep("report", copy, "--mlflow", tmp_path / "mlflow.db", cwd=code).returncode == 0
    assert (code / "mlruns").is_dir() and not subprocess.check_output(["git", "status", "--porcelain"], cwd=code)


def test_an_experiment_that_a_server_made_takes_files_from_a_direct_client(swept, tmp_path):
    copy = shutil.copytree(swept.out, tmp_path / "copy")
    client = MlflowClient(f"sqlite:///{shutil.copy(swept.folder / 'mlflow.db', tmp_path)}")
    client.rename_experiment(client.get_experiment_by_name("mine").experiment_id, "earlier")
    client.create_experiment("mine", "mlflow-artifacts:/7")  # as a server places it
    assert scalesweep("report", copy, "--mlflow", "mlflow.db", cwd=tmp_path).returncode == 0
    assert (tmp_path / f"mlartifacts/7/{runs(tmp_path)[1].info.run_id}/artifacts/report.html").is_file()


def test_sigterm_while_publishing_is_answered(swept, tmp_path):
    copy = shutil.copytree(swept.out, tmp_path / "copy", ignore=shutil.ignore_patterns("report.html"))
    command = [*SCALESWEEP, "report", copy, "--mlflow", shutil.copy(swept.folder / "mlflow.db", tmp_path)]
    unforked = {name: value for name, value in os.environ.items() if name != forks.FOLDER}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=unforked) as driver:
        (client,) = until(psutil.Process(driver.pid).children)
        client.suspend()  # so that publishing cannot end
        until((copy / "report.html").exists)
        driver.terminate()
        client.kill()
        assert "Interrupted" in driver.communicate()[1] and driver.returncode == 130
    assert len(pd.read_parquet(copy / "trials.parquet")) == len(swept.trials)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_ray_starts_is_answered_and_leaves_no_process(tmp_path, swept, stop):
    shutil.copy(swept.folder / "mlflow.db", tmp_path)
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": heed_ctrl_c}
    with subprocess.Popen([*SCALESWEEP, "run", write_sweep(tmp_path)], cwd=tmp_path, **options) as driver:

        def family():
            found = psutil.Process(driver.pid).children(recursive=True)
            with contextlib.suppress(psutil.Error):
                return any("agent" in " ".join(each.cmdline()[:3]) for each in found) and found

        started = until(family)
        driver.send_signal(stop)
        assert "Interrupted" in driver.communicate()[1] and driver.returncode == 130
    until(lambda: not any(alive(each.pid) for each in started), 5)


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
    empty_store(study)
    done = scalesweep("run", "sweep.yaml", *small, **installed)
    assert done.returncode == 0 and "Fastest" in done.stdout, done.stderr

    subprocess.run(
        [*pip, "install", *offline, "--target", tmp_path / "node", *study.glob(".scalesweep/*.whl")], check=True
    )
    files = [{path.relative_to(at) for path in (at / "scalesweep").rglob("*.*")} for at in (site, tmp_path / "node")]
    assert files[0] == files[1]
