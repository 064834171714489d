"""Whatever a profile holds or lacks, its findings can be drawn and stored."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.analysis.diagnosis.remedies import Step, changes
from scalesweep.analysis.record.profiles import examine
from scalesweep.analysis.record.schema import FINDINGS_SCHEMA, LINES_SCHEMA
from scalesweep.analysis.report.findings import Focus
from scalesweep.trainables.vocabulary.parts import Part
from support.made_up import summary, trials

ROW = st.fixed_dictionaries(
    {
        "at": st.sampled_from([(None, None), ("train.py", 1), ("train.py", 2)]),
        "part": st.sampled_from([part.value for part in Part]),
        "place": st.sampled_from(["main", "worker", "card"]),
        "work": st.sampled_from(["forward", "loading", "other"]),
        "ms": st.floats(0.1, 50),
        "module": st.sampled_from([None, "Net.body.0.conv"]),
        "call": st.sampled_from([None, "aten::mm"]),
    }
)


def examined(rows, steps_ms=(100.0,), code="x", gains=(), paused=(), **figures):
    trial = {"point": "p", "trial": "t", "device": "cpu", "step_ms": 100.0, "wait_ms": 30.0, "restart_ms": 0.0}
    trial["flags"] = ""
    profile = {"rows": rows, "sites": {}, "gains": dict(gains), "source": {"train.py": {"1": code}}, "spans": []}
    profile |= {"paused": paused, "details": {}, "fractions": {}, "has_evaluated": True}
    steps = pd.DataFrame({"step_ms": steps_ms}).assign(wait_ms=0.0, measured=True, epoch_start=False)
    return json.loads(json.dumps(examine(trial | figures, {0: profile}, steps)))["metadata"]["scalesweep"]


@given(
    st.lists(ROW, max_size=4), st.sampled_from(["cpu", "cuda"]), st.integers(0, 1), st.sampled_from([None, 5.0, 120.0])
)
def test_any_profile_gives_rows_that_can_be_stored_and_shown(rows, device, workers, kernel_ms):
    rows = [dict(zip(("file", "line"), row["at"], strict=True)) | row for row in rows]
    rows = [row for row in rows if device == "cuda" or row["place"] != "card"]
    found = examined(rows, device=device, workers=workers, padding_share=0.9, kernel_ms=kernel_ms)
    findings = pa.Table.from_pylist(found["findings"], FINDINGS_SCHEMA).to_pandas()
    lines = pa.Table.from_pylist(found["lines"], LINES_SCHEMA).to_pandas()
    if device == "cpu" and any(row["place"] == "main" and row["part"] != "batching" for row in rows):
        assert lines["share"].sum() == pytest.approx(1)
    assert lines["share"].sum() < 1 + 1e-9
    focus = Focus(findings, lines, "trace.json", found["source"], pd.DataFrame())
    assert focus.on_card().empty == all(row["place"] != "card" for row in rows)
    assert set(focus.annotated()) <= {"train.py"} and len(focus.sentences()) >= min(3, len(findings))


@pytest.mark.parametrize(("device", "kernel_ms", "most"), [("cpu", None, 100 / 40), ("cuda", 50.0, 100 / 50)])
def test_a_line_of_many_calls_gains_no_more_than_the_wait_for_it(device, kernel_ms, most):
    line = {"file": "train.py", "line": 1, "part": Part.LOADING.value, "place": "worker", "ms": 100.0}
    rows = [line | {"call": call} for call in ("open", "convert", "resize")]
    rows += [
        {"part": Part.FORWARD.value, "place": place, "ms": 40.0} for place in ("main", "card")[: 1 + bool(kernel_ms)]
    ]
    (found,) = examined(rows, device=device, workers=4, wait_ms=60.0, kernel_ms=kernel_ms)["findings"]
    assert found["kind"] == "loading" and found["gain"] == pytest.approx(most)


def test_kernels_that_overlap_share_the_time_that_the_card_was_busy():
    kinds = [("card", 60.0), ("card", 30.0), ("main", 100.0)]
    rows = [{"part": Part.FORWARD.value, "place": place, "ms": ms} for place, ms in kinds]
    lines = examined(rows, device="cuda", kernel_ms=60.0)["lines"]
    assert sorted((each["place"], each["ms"]) for each in lines) == [("card", 20), ("card", 40), ("main", 40)]


@pytest.mark.parametrize("part", [Part.VALIDATION.value, Part.CHECKPOINT.value])
def test_a_pause_that_only_the_samples_met_is_no_part_of_the_step(part):
    kinds = [(1, part), (2, Part.FORWARD.value)]
    rows = [{"file": "train.py", "line": line, "part": each, "place": "main", "ms": 50.0} for line, each in kinds]
    rows = [row | {"work": "other"} for row in rows]
    found = examined(rows, paused=[part])
    assert [(each["line"], each["share"]) for each in found["lines"]] == [(2, 1)] and found["findings"] == []


def test_a_mean_that_hides_pauses_is_a_finding_even_without_samples():
    (found,) = examined([], [500.0 if step % 20 == 0 else 10.0 for step in range(100)])["findings"]
    assert (found["kind"], found["file"], found["share"]) == ("pauses", None, pytest.approx(2450 / 3450))
    assert examined([], [10.0] * 100)["findings"] == []


@pytest.mark.parametrize(
    ("kind", "steps_ms"), [("pauses", [500.0, *[10.0] * 19] * 5), ("slowing", [10.0 + step for step in range(100)])]
)
def test_a_pattern_is_not_blamed_on_the_script_while_other_processes_take_the_cores(kind, steps_ms):
    assert [each["kind"] for each in examined([], steps_ms, flags="unsteady")["findings"]] == [kind]
    assert examined([], steps_ms, flags="disturbed,unsteady")["findings"] == []


@pytest.mark.parametrize(("timed", "share", "measured"), [(0.4, 0.5, True), (0.2, 0.2, False)])
def test_the_collector_gets_no_gain_that_its_own_time_cannot_explain(timed, share, measured):
    (found,) = examined([], gains={"collection": 2.0}, collection_share=timed)["findings"]
    assert (found["kind"], found["share"], found["gain_measured"]) == ("collection", share, measured)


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
    assert (found["share"], found["gain"]) == pytest.approx((share, 5))  # at most, it never waits for the loader


@pytest.mark.parametrize(("wait_ms", "gain"), [(75.0, 4), (95.0, None)])
def test_the_bound_of_restarts_covers_all_the_waiting(wait_ms, gain):
    (found,) = examined([], workers=2, wait_ms=wait_ms, restart_ms=50.0)["findings"]
    assert (found["kind"], found["share"], found["gain"]) == ("restarts", 0.5, gain)


def test_what_data_parallel_adds_to_one_cards_step_is_its_cost():
    (found,) = examined([], strategy="dp", replay_device_ms=100.0, replay_alone_ms=60.0)["findings"]
    assert (found["kind"], found["share"], found["gain"]) == ("data_parallel", 0.4, pytest.approx(100 / 60))


@pytest.mark.parametrize(("flags", "cause"), [("", "storage"), ("disturbed", None)])
def test_the_split_agrees_with_the_wait_and_blames_no_disk_on_a_busy_host(flags, cause):
    slow_replay = dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms"], 150.0)
    seen = {"device": "cpu", "wait_ms": 40.0, "load_ms": 40.0, "load_cpu_ms": 10.0, "flags": flags}
    (point,) = summary(trials([320], **slow_replay | seen)).itertuples()
    assert (point.input_ms, point.compute_ms) == pytest.approx((40, 60))
    assert (None if pd.isna(point.input_cause) else point.input_cause) == cause


@pytest.mark.parametrize(("load_cpu_ms", "workers"), [(90.0, 2), (40.0, 5), (1.0, 27)])
def test_no_more_workers_are_proposed_than_the_cores_can_run(load_cpu_ms, workers):
    fed = dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms"], 12.0)
    (row,) = trials([32 / 0.112], **fed, device="cpu", cores=2, wait_ms=100.0, load_ms=100.0, load_cpu_ms=load_cpu_ms)
    proposed = changes(Step.of(row, row, 300), "input")
    assert [each.settings["workers"] for each in proposed if "workers" in each.settings] == [workers]


@pytest.mark.parametrize("is_hidden", [False, True], ids=["", "behind kernels"])
@pytest.mark.parametrize(
    ("other", "loading", "found"), [(9, 9, {}), (20, 9, {"framework": 0.2}), (9, 40, {"loading": 0.4})]
)
def test_the_line_that_runs_a_framework_is_not_blamed_for_all_that_it_does(other, loading, found, is_hidden):
    parts = {"other": other, "loading": loading, "optimizer": 5, "backward": 95 - other - loading}
    rows = [{"file": "train.py", "line": 1, "place": "main", "part": part, "ms": ms} for part, ms in parts.items()]
    if is_hidden:
        rows[0]["call"] = "transformers.Trainer.train"
        rows[2:] = [each | {"file": None, "line": None} for each in rows[2:]]
    findings = examined(rows, code="runner.train()")["findings"]
    assert {each["kind"]: each["share"] for each in findings} == pytest.approx(found)
