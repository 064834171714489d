import pytest

from scalesweep.sweeps.config import spec
from scalesweep.trainables import ResidentDataset


@pytest.mark.parametrize("data", ["loader", "device", pytest.param("pinned", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["tuple", "dict", "dataclass"])
def test_batches_keep_their_shape_strings_and_nones(trial, kind, data):
    outcome = trial("awkward", {"kind": kind}, data=data, probe=True)
    assert outcome.status == "ok" and "probes_failed" not in outcome.flags


@pytest.mark.parametrize("kind", ["iterable", "varying"])
def test_streams_and_varying_shapes_run_from_a_loader_only(trial, kind):
    outcome = trial("awkward", {"kind": kind}, gpus=2, workers=1, probe=True)
    assert outcome.status == "ok" and "probes_failed" not in outcome.flags
    resident = trial("awkward", {"kind": kind}, data="device")
    assert resident.status == "skipped" and "loader" in resident.error


def test_unused_parameters_are_found_and_flagged(trial):
    outcome = trial("awkward", {"kind": "tuple", "unused": True}, gpus=2)
    assert outcome.status == "ok" and "unused_parameters" in outcome.flags
    assert "unused_parameters" not in trial("awkward", {"kind": "tuple"}, gpus=2).flags


@pytest.mark.parametrize("kind", ["tuple", "iterable"])
def test_a_dataset_smaller_than_a_batch_says_so(trial, kind):
    outcome = trial("awkward", {"kind": kind}, batch_per_gpu=100)
    assert outcome.status == "failed" and "one batch of 100" in outcome.error


def test_a_dataset_that_cannot_be_resident_is_out_of_memory_before_it_loads(trial):
    outcome = trial("awkward", {"kind": "huge"}, data="pinned")
    assert outcome.status == "oom" and "shard needs" in outcome.error


@pytest.mark.parametrize(("samples", "ranks"), [(10, 3), (100, 7), (64, 1)])
def test_shards_are_disjoint_cover_the_dataset_and_step_together(samples, ranks):
    shards = [ResidentDataset(range(samples), 1, "cpu", rank=rank, world_size=ranks) for rank in range(ranks)]
    held = [{int(batch) for _ in range(20) for batch in shard} for shard in shards]
    assert sorted(index for each in held for index in each) == list(range(samples))
    assert {len(list(shard)) for shard in shards} == {samples // ranks}


SHRUNK = {
    "small-cnn": {"samples": 16, "size": 32},
    "video": {"clips": 8, "frames": 2, "size": 16, "classes": 3},
    "resnet18": {"images": 20, "size": 32},
    "inception": {"images": 20, "freeze": True},
    "depth": {"samples": 8, "height": 16, "width": 16},
    "resident": {"samples": 16, "size": 32},
    "gpt": {"layers": 1, "width": 16, "heads": 2, "context": 8, "vocabulary": 32, "samples": 16},
}


@pytest.mark.parametrize("name", SHRUNK)
def test_shipped_workloads_train(trial, name):
    outcome = trial(params=SHRUNK[name], shipped=name, batch_per_gpu=2)
    assert outcome.status == "ok" and "nonfinite_loss" not in outcome.flags
    assert outcome.figures["tokens_per_s"] == (8 * outcome.figures["samples_per_s"] if name == "gpt" else None)


@pytest.mark.parametrize("name", spec.studies())
def test_shipped_studies_have_points_for_one_gpu_and_for_more(name):
    runnable = [point for point in spec.load(name, {}).points if not point.conflict("cuda")]
    assert {1, 2} <= {point.settings["gpus"] for point in runnable}
