"""The scripts of ../shared/slow/cures, whose faults are of the kinds that people have reported."""

import contextlib

import pytest

from support import ROOT

CURES = ROOT.parent / "shared/slow/cures"
KINDS = {"cycled": "cycle", "embedding": "dense", "reiter": "iterator", "scoring": "line", "valmetric": "metric"}


@pytest.mark.alone
@pytest.mark.skipif(not CURES.exists(), reason="needs the slow scripts")
@pytest.mark.parametrize("name", KINDS)
def test_the_marked_line_comes_first(name, trial):
    with contextlib.chdir(CURES):
        outcome = trial(
            script=f"python {CURES / name}.py", probe=True, job={"profile": True}, measure={"min_seconds": 1}
        )
    found = outcome.figures["findings"][0]
    assert found["kind"] == KINDS[name] and found["code"].endswith("# cause")
