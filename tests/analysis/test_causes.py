"""Whatever a profile holds or lacks, its findings can be drawn and stored."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.analysis.record.profiles import examine
from scalesweep.analysis.record.schema import FINDINGS_SCHEMA, LINES_SCHEMA
from scalesweep.vocabulary.parts import Part

ROW = st.fixed_dictionaries(
    {
        "at": st.sampled_from([(None, None), ("train.py", 1), ("train.py", 2)]),
        "part": st.sampled_from([part.value for part in Part]),
        "place": st.sampled_from(["main", "worker", "card"]),
        "ms": st.floats(0.1, 50),
    }
)


def examined(rows, steps_ms=(100.0,), code="x", **figures):
    trial = {"point": "p", "trial": "t", "device": "cpu", "step_ms": 100.0, "wait_ms": 30.0, "restart_ms": 0.0}
    profile = {"rows": rows, "sites": {}, "gains": {}, "source": {"train.py": {"1": code}}, "spans": []}
    steps = pd.DataFrame({"step_ms": steps_ms}).assign(wait_ms=0.0, measured=True, epoch_start=False)
    return json.loads(json.dumps(examine(trial | figures, {0: profile}, steps)))["metadata"]["scalesweep"]


@given(st.lists(ROW, max_size=4), st.sampled_from(["cpu", "cuda"]), st.integers(0, 1))
def test_any_profile_gives_rows_that_can_be_stored(rows, device, workers):
    rows = [dict(zip(("file", "line"), row["at"], strict=True)) | row for row in rows]
    rows = [row for row in rows if device == "cuda" or row["place"] != "card"]
    found = examined(rows, device=device, workers=workers, padding_share=0.9)
    assert len(pa.Table.from_pylist(found["findings"], FINDINGS_SCHEMA)) == len(found["findings"])
    shares = pa.Table.from_pylist(found["lines"], LINES_SCHEMA)["share"].to_pylist()
    if device == "cpu" and any(row["place"] == "main" and row["part"] != "batching" for row in rows):
        assert sum(shares) == pytest.approx(1)


def test_a_mean_that_hides_pauses_is_a_finding_even_without_samples():
    (found,) = examined([], [500.0 if step % 20 == 0 else 10.0 for step in range(100)])["findings"]
    assert (found["kind"], found["file"], found["share"]) == ("pauses", None, pytest.approx(2450 / 3450))
    assert examined([], [10.0] * 100)["findings"] == []


@pytest.mark.parametrize(("code", "kinds"), [("norm = sum(p.item() for p in sizes)", ["reads"]), ("log(step)", [])])
def test_a_sixth_of_a_short_step_is_a_finding_only_if_it_is_reads(code, kinds):
    rows = [{"line": 1, "part": Part.OTHER.value, "ms": 1.0}, {"line": 2, "part": Part.FORWARD.value, "ms": 5.0}]
    found = examined([row | {"file": "train.py", "place": "main"} for row in rows], code=code, step_ms=6.0, wait_ms=0.0)
    assert [each["kind"] for each in found["findings"]] == kinds


@pytest.mark.parametrize(("cores", "share"), [(2, 0.8), (16, 0.5)])
def test_workers_that_fill_the_cores_are_charged_together(cores, share):
    kinds = [(1, Part.LOADING, "worker"), (2, Part.BATCHING, "worker"), (2, Part.FORWARD, "main")]
    rows = [{"file": "train.py", "line": line, "part": part.value, "place": at, "ms": 50.0} for line, part, at in kinds]
    seen = {"workers": 2, "wait_ms": 2.0, "replay_host_ms": 20.0, "busy_cores": 1.95, "gpus": 1, "nodes": 1}
    (found,) = examined(rows, cores=cores, **seen)["findings"]
    assert (found["share"], found["gain"]) == pytest.approx((share, 1 / (1 - share)))
