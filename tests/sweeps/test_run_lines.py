"""A slow script and its repair, from the command line to every place where findings and secrets could go."""

import json

import pandas as pd
import pytest

from support import BRIEF, empty_store, scalesweep, write_script
from support.services import browser, runs

SCRIPT = """
    print("given", sys.argv[2], os.environ["HF_TOKEN"], "Authorization: Bearer header-secret")
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    optimizer = sgd(model)
    for batch in DataLoader([torch.rand(256, 256)] * 10**5, None):
        model(batch).square().mean().backward()
        optimizer.step()
        {}
    """
SLOW = 'time.sleep(0.3), dict(api_key="source-secret", note="</td><b>")'


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    command = "env HF_TOKEN=variable-secret python train.py --api-key=option-secret {wandb_key}"
    sweep = {"command": command, "params": {"wandb_key": "parameter-secret"}, "repeats": 1, "measure": BRIEF}
    (folder / "mine.yaml").write_text(json.dumps(sweep))
    outputs = {}
    for name, line in {"fast": "pass", "slow": SLOW}.items():
        write_script(folder, SCRIPT.format(line))
        empty_store(folder / f"{name}.db")
        done = scalesweep("run", "mine.yaml", "--out", name, "--mlflow", f"{name}.db", cwd=folder)
        assert done.returncode == 0, done.stderr
        outputs[name] = done.stdout + done.stderr
    return folder, outputs


def test_the_finding_reaches_parquet_the_answer_and_mlflow(swept):
    folder, outputs = swept
    (found,) = pd.read_parquet(folder / "slow/findings.parquet").itertuples()
    assert (found.file, found.line, found.kind) == ("train.py", 9, "line") and found.share > 0.5
    assert "Cause 1" in outputs["slow"] and "train.py:9" in outputs["slow"] and "No line stands out" in outputs["fast"]
    assert pd.read_parquet(folder / "fast/findings.parquet").empty
    (trial,) = runs(f"sqlite:///{folder}/slow.db")[2].values()
    assert trial.data.tags["cause"] == "line at train.py:9"


def test_the_report_shows_the_source_and_the_trace_shows_the_step(swept, tmp_path):
    folder, _ = swept
    with browser() as page:
        page.goto((folder / "slow/report.html").as_uri())
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        assert "</td><b>" in page.inner_text("tr.cause") and page.locator("img[alt='One step']").count() == 1
    events = json.loads(next(folder.glob("slow/traces/*")).read_text())["traceEvents"]
    spans = pd.DataFrame([event for event in events if event["ph"] == "X"]).groupby("name")["dur"].sum()
    assert {"train.py:9", "aten::linear", "AddmmBackward0"} <= set(spans.index)


def test_compare_names_the_line_that_got_slower(swept):
    folder, _ = swept
    worse, better = (
        scalesweep("compare", *pair, "--fail-on-lines", cwd=folder) for pair in (("fast", "slow"), ("slow", "fast"))
    )
    assert worse.returncode == 1 and "train.py:9" in worse.stdout and worse.stdout.count("train.py") == 1
    assert better.returncode == 0 and "slower line" not in better.stdout


def test_no_secret_is_stored_or_shown(swept):
    folder, outputs = swept
    files = [path for path in (*folder.glob("slow/**/*"), folder / "slow.db") if path.is_file()]
    texts = [pd.read_parquet(path).to_csv() for path in files if path.suffix == ".parquet"]
    texts += [path.read_text(errors="replace") for path in files] + [outputs["slow"]]
    texts.append(scalesweep("plan", "mine.yaml", "--set", "params.wandb_key=[a-secret, b-secret]", cwd=folder).stdout)
    assert not [text[:200] for text in texts if "-secret" in text]
    assert "given *** *** Authorization: Bearer ***" in next(folder.glob("slow/logs/*")).read_text()


def test_predict_starts_from_the_sweeps_own_step(swept):
    folder, _ = swept
    done = scalesweep("predict", "slow", "--gpus", "2,16", "--links", "nvlink", "--cores-per-node", "64", cwd=folder)
    assert done.returncode == 0 and "nvlink within nodes" in done.stdout and "say nothing of GPUs" in done.stdout
    assert "all 16 CPU ranks should pay" in done.stdout and done.stdout.count("predicted  ~") == 4
    for options, words in [(["--gpus", "0"], "whole number"), (["--links", "nvlnk"], "Did you mean 'nvlink'")]:
        refused = scalesweep("predict", "slow", *options, cwd=folder)
        assert refused.returncode == 2 and words in refused.stderr
