"""Each axis takes effect, as seen from inside the workload."""

import shutil

import numpy as np
import pytest

from support import KNOWN, notes

gpu = pytest.mark.gpu


@pytest.fixture
def seen(trial, tmp_path_factory):
    def run(params=None, **grid):
        log = tmp_path_factory.mktemp("log")
        outcome = trial("observed", {"log": str(log)} | (params or {}), **grid)
        assert outcome.status == "ok"
        ranks = [notes(log, rank) for rank in outcome.steps]
        run.outcome = outcome
        return ranks if len(ranks) > 1 else ranks[0]

    return run


def test_defaults_are_pytorchs_own(seen):
    last = seen()[-1]
    assert (last["wrapper"], last["dtype"], last["tf32"]) == ("Net", "torch.float32", [True, False])
    assert (last["benchmark"], last["compiled"], last["workers"], last["items"]) == (False, False, 0, 0)
    assert last["channels_last"] == [False, False] and last["threads"] == seen.outcome.figures["threads"]


def test_each_trial_is_a_fresh_process(seen):
    on, off = seen(cudnn_benchmark=True)[0], seen()[0]
    assert (on["benchmark"], off["benchmark"]) == (True, False) and on["pid"] != off["pid"]


@pytest.mark.parametrize("_", ["cpu", pytest.param("cuda", marks=gpu)])
def test_precision(seen, _):
    assert seen(precision="fp32")[-1]["tf32"] == [False, False]
    assert seen(precision="tf32")[-1]["tf32"] == [True, True]
    assert seen(precision="bf16")[-1]["dtype"] == "torch.bfloat16"
    assert seen(precision="fp16")[-1]["dtype"] == "torch.float16"


def test_a_setting_that_cannot_matter_is_flagged(seen):
    seen(cudnn_benchmark=True, pin_memory=True)
    assert {"no_effect:cudnn_benchmark", "no_effect:pin_memory"} <= set(seen.outcome.flags)


def test_workers_and_their_persistence(seen):
    restarted, kept = seen(workers=2), seen(workers=2, persistent_workers=True)
    assert restarted[0]["workers"] == 2
    assert len({each["loader_pid"] for each in restarted}) > 2 == len({each["loader_pid"] for each in kept})


@pytest.mark.parametrize("factor", [1, 5])
def test_prefetch_factor(seen, factor):
    ahead = 4 * (1 + factor)
    first = seen({"samples": 4000, "step_s": 0.3, "awaits": ahead}, workers=1, prefetch_factor=factor)[0]
    assert first["reads"] == ahead


@pytest.mark.parametrize("dims", [2, 3])
def test_channels_last(seen, dims):
    assert seen({"dims": dims}, channels_last=True)[-1]["channels_last"] == [True, False]  # its weights stay


def test_compile(seen):
    assert seen(compile=True)[-1]["compiled"]


def test_read_loss(seen):
    last = seen(read_loss=True)[-1]
    assert last["items"] == last["updates"] > 0


def test_accumulation_exchanges_gradients_once_a_step(seen):
    passes = seen(gpus=2, accumulate=3)[0]
    assert [(each["updates"], each["exchanges"]) for each in passes[:7]] == [(n // 3, n // 3) for n in range(7)]
    assert seen.outcome.figures["global_batch"] == 2 * 3 * 4


@pytest.mark.parametrize("data", ["pinned", "device"])
def test_resident_data_is_read_once_sharded_and_reshuffled(seen, data):
    ranks = seen(gpus=2, data=data)
    epochs = [[[i for each in passes[at : at + 8] for i in each["indices"]] for at in (0, 8)] for passes in ranks]
    assert sorted(epochs[0][0] + epochs[1][0]) == list(range(64))
    for (first, second), passes in zip(epochs, ranks, strict=True):
        assert first != second and sorted(first) == sorted(second)
        assert passes[0]["reads"] == passes[-1]["reads"] == 32 + 1  # one sample is read ahead, to size the shard


def test_two_ranks_see_different_samples_and_end_with_equal_weights(seen):
    first, second = seen(gpus=2, probe=True)
    assert first[0]["wrapper"] == "DistributedDataParallel"
    assert sorted(i for each in first[:8] + second[:8] for i in each["indices"]) == list(range(64))
    assert first[-1]["weights"] == second[-1]["weights"] != first[0]["weights"]


def weights_after(passes, updates=6):
    return np.array(next(each["weights"] for each in passes if each["updates"] == updates))


@pytest.mark.parametrize(
    ("grid", "wrapper"),
    [
        ({"gpus": 2}, "DistributedDataParallel"),
        ({"gpus": 2, "strategy": "fsdp"}, "FSDPNet"),
        ({"accumulate": 4}, "Net"),
        ({"gpus": 2, "accumulate": 2}, "DistributedDataParallel"),
        ({"gpus": 2, "accumulate": 2, "strategy": "fsdp"}, "FSDPNet"),
        pytest.param({"gpus": 2, "sync_batchnorm": True}, "DistributedDataParallel", marks=gpu),
        pytest.param({"gpus": 2, "strategy": "fsdp"}, "FSDPNet", marks=gpu),
        pytest.param({"gpus": 2, "strategy": "dp"}, "DataParallel", marks=gpu),
    ],
)
def test_every_way_of_splitting_a_batch_trains_the_same_weights(seen, grid, wrapper):
    params = {"norm": "sync_batchnorm" in grid}
    usual = {"global_batch": 16, "precision": "fp32", "measure": {"min_seconds": 0.5}}
    alone, split = seen(params, **usual), seen(params, probe=True, **usual, **grid)
    split = split[0] if isinstance(split[0], list) else split
    assert split[0]["wrapper"] == wrapper
    assert split[0]["norm"] == ("SyncBatchNorm" if params["norm"] else "Identity")
    assert np.abs(weights_after(alone) - weights_after(alone, 0)).max() > 1e-3
    np.testing.assert_allclose(weights_after(split), weights_after(alone), atol=1e-6)
    assert "probes_failed" not in seen.outcome.flags
    assert ("shared_card" in seen.outcome.flags) == (split[0]["device"] == "cuda")


@gpu
def test_batches_come_from_where_the_point_says(seen):
    assert seen()[0]["source"] == ["pageable"]
    assert seen(pin_memory=True, workers=1)[0]["source"] == seen(data="pinned")[0]["source"] == ["pinned"]
    assert seen(data="device")[0]["source"] == ["card"]


@gpu
def test_the_card_is_described(trial):
    figures = trial("on_card", measure={"min_seconds": 1}).figures
    assert all(figures[name] for name in ("card", "driver", "cuda", "cudnn", "energy_j", "peak_memory_gib"))
    assert figures["gpu_utilization_percent"] > 50


def test_a_lone_rank_has_no_thread_pool_that_a_plain_script_lacks(trial, tmp_path):
    shutil.copy(KNOWN, tmp_path)
    (tmp_path / "counting.py").write_text(
        "import os\nprint('threads:', len(os.listdir('/proc/self/task')))\nfrom known import sleepy as build\n"
    )
    assert "threads: 1\n" in trial(shipped=f"{tmp_path}/counting.py:build").log
