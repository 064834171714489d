"""`tune` and `apply`, through Ray, MLflow and Parquet."""

import json
import os
import shutil
import subprocess
import sys

import mlflow
import pandas as pd
import pytest
import torch

from scalesweep.analysis import load
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.recipes import load_recipe
from scalesweep.analysis.record.store import Store
from scalesweep.analysis.report.recipe import where_the_time_goes
from scalesweep.sweeps import tune
from support import BRIEF, empty_store, scalesweep, write_script

# Reading a batch takes 40 ms, and a step 20. Its values are too large for fp16.
CODE = """
import multiprocessing
class Data(torch.utils.data.Dataset):
    x = torch.rand(400, 4)
    def __len__(self):
        return 400
    def __getitem__(self, at):
        time.sleep(0.01)
        return 1e6 * (self.x[at] + torch.rand(4))

model = nn.Sequential(nn.Linear(4, 4), Net())
optimizer = torch.optim.Adam(model.parameters())
batches = DataLoader(Data(), 4, shuffle=True)
for epoch in range(int(os.getenv("EPOCHS", 99))):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).abs().mean().backward()
        optimizer.step()
say(workers=len(multiprocessing.active_children()), arguments=sys.argv[1:])
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
sys.exit(7)
"""
SWEEP = {
    "command": "python train.py",
    "grid": {"precision": ["default", "fp16"]},
    "forbid": ["compile", "channels_last", "threads", "fused_optimizer"],
    "measure": BRIEF,
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    write_script(folder, CODE), empty_store(folder), subprocess.run(["git", "init", "-q", folder], check=True)
    (folder / "train.yaml").write_text(json.dumps(SWEEP))
    done = scalesweep(
        "tune", "train.yaml", "--device", "cpu", "--budget", "9m", "--epochs", "100", "--price", "2", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    print(done.stderr, done.stdout)
    return folder, done, json.loads((folder / "results/train/recipe.json").read_text())


def test_the_gain_is_found_proven_and_said(tuned):
    _, done, recipe = tuned
    assert recipe["settings"].keys() == {"workers", "persistent_workers"} and recipe["settings"]["workers"] >= 2
    assert recipe["gain_low"] == pytest.approx(60 / 20.4, rel=0.03) and recipe["levers"][0]["loss_drift"] == 0
    assert "CPU ranks, not GPUs" in done.stdout and "the loss was identical" in done.stdout
    assert done.stdout.split()[0] == "Run" and "$" in done.stdout and "for 100 epochs, by --epochs" in done.stdout
    assert (recipe["command"], recipe["card"], recipe["versions"]["torch"]) == (
        "python train.py",
        "cpu",
        torch.__version__,
    )


def test_tempting_changes_are_refused_with_their_reasons(tuned):
    reasons = {next(iter(each["settings"])): each["reason"] for each in tuned[2]["rejected"]}
    assert "overflowed" in reasons["precision"] and "random augmentation" in reasons["cache"]


def test_it_all_ends_in_parquet_mlflow_and_the_report(tuned):
    folder, _, recipe = tuned
    results = folder / "results/train"
    trials, losses = (pd.read_parquet(results / f"{name}.parquet") for name in ("trials", "losses"))
    assert losses.groupby(["settings", "seed"]).ngroups == 3 and set(losses["trial"]) < set(trials["trial"])
    assert load(results).iloc[0]["point"] == recipe["point"]
    assert not load(results)["flags"].str.contains("single_repeat").any()  # which a look's point would have
    page = (results / "report.html").read_text()
    assert all(text in page for text in ("Before and after", "Loss over the first steps", "random augmentation"))
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = [client.get_run(each) for each in trials["mlflow_run_id"]]
    parent = client.get_run(runs[0].data.tags["mlflow.parentRunId"])
    assert [run.info.run_name for run in runs] == list(trials["purpose"]) and parent.data.metrics["gain"] == recipe[
        "gain"
    ]
    assert {"recipe.json", "recipe.patch", "losses.parquet"} < {
        file.path for file in client.list_artifacts(parent.info.run_id)
    }
    assert scalesweep("report", results, cwd=folder).stdout.split("MLflow")[0] == tuned[1].stdout.split("MLflow")[0]


def test_the_chart_of_the_run_adds_up_to_the_answer(tuned):
    store = Store.open(Folder(tuned[0] / "results/train"))
    seconds = where_the_time_goes(load_recipe(store.folder), load(store.folder.path), store.manifest)
    assert list(seconds.sum(axis=1)) == pytest.approx([tuned[2]["run_s_before"], tuned[2]["run_s"]])
    assert seconds.iloc[0]["input"] == pytest.approx(100 * 100 * 0.04, rel=0.03)


def test_the_patch_applies_and_the_patched_script_trains_with_the_recipe(tuned, tmp_path):
    folder, done, recipe = tuned
    status = subprocess.check_output(["git", "status", "--porcelain"], cwd=folder, text=True)
    assert "train.py" in status and "results" not in status and "git apply" in done.stdout
    shutil.copy(folder / "train.py", tmp_path), shutil.copy(folder / "parts.py", tmp_path)
    subprocess.run(["git", "apply", folder / "results/train/recipe.patch"], cwd=tmp_path, check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"EPOCHS": "1"}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "train.py"], **options)
    assert json.loads(done.stdout.split("said")[1])["workers"] == recipe["settings"]["workers"]
    assert "(100%)" in done.stderr and "other code" not in done.stderr


def test_a_second_run_in_python_reuses_every_figure(tuned, monkeypatch):
    folder, _, recipe = tuned
    monkeypatch.chdir(folder)
    assert tune("train.yaml", device="cpu", budget="9m", overrides={"epochs": 100}) == recipe


def test_apply_trains_to_the_end_and_its_checkpoint_loads_in_the_plain_script(tuned, tmp_path, monkeypatch):
    recipe = tuned[2]
    settings = recipe["settings"] | {"fused_optimizer": True, "precision": "bf16", "channels_last": True}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe | {"settings": settings, "pinned": {"param_lr": 0.5}}))
    write_script(tmp_path, CODE)
    monkeypatch.setenv("EPOCHS", "1")
    done = scalesweep("apply", ".", "--", "python", "train.py", "--help", "{lr}", cwd=tmp_path)
    assert done.returncode == 7, done.stderr
    workers = settings["workers"]
    seen = json.loads(done.stdout.split("said")[1])
    assert seen == {"workers": workers, "arguments": ["--help", "0.5"]}
    assert f"workers={workers} acted in 100 of them (100%)" in done.stderr and "tuned for other code" not in done.stderr
    saved, model = torch.load(tmp_path / "last.pt"), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    model.load_state_dict(saved["model"])
    assert saved["optimizer"]["state"][0]["step"] == 100 and saved["optimizer"]["param_groups"][0]["fused"] is None
