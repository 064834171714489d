"""The scripts of ../shared/same, each with a pattern that a trial's first steps do not show."""

import json

import pytest

from support import ROOT
from support.applying import run

SCRIPTS = sorted((ROOT.parent / "shared/same").glob("*.py"))
# Where a lever is not sound, or the script is too short for it: the least share of the steps that it must act in.
LEAST = {"late_augmentation": 0.06, "exported_casts": 0.5, "traced_model": 0.5, "late_hook": 0.75}
LEAST |= dict.fromkeys(["large_targets", "lstm_bf16", "own_generator", "scaler_checkpoint"], 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_it_trains_the_same_with_its_lever_acting(path, device, monkeypatch):
    if device == "cpu" or "cuda" not in path.read_text():
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        device = "cpu"
    settings = json.loads(path.read_text().splitlines()[0].removeprefix("# recipe:"))
    plain, levered = run(path), run(path, settings, device)
    theirs, ours = ([float(word) for word in each.printed.splitlines()[-1].split()[1:]] for each in (plain, levered))
    assert ours == pytest.approx(theirs, rel=0.02, abs=0.01)
    assert max(map(levered.share, settings)) >= LEAST.get(path.stem, 0.9)
