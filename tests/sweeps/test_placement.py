import pytest

from scalesweep.sweeps.config import spec
from scalesweep.sweeps.planners.schedule import FullGrid
from scalesweep.sweeps.ray.placement import Nodes, Shape

A100, T4 = Shape(4, 32, "A100"), Shape(1, 8, "T4")


def point(**settings):
    return {"gpus": 1, "nodes": None, "accelerator": None, "strategy": "ddp"} | settings


def cluster(pack=False):
    return Nodes({A100: 2, T4: 1, Shape(0, 4): 1}, "cuda", pack)


def test_a_trial_takes_whole_nodes_and_as_few_as_hold_it():
    nodes = cluster()
    first, second = nodes.take(point()), nodes.take(point(gpus=4))
    assert first.bundles == second.bundles == ({"CPU": 32, "GPU": 4, "accelerator_type:A100": 0.001},)
    assert nodes.take(point()) is None
    assert nodes.take(point(accelerator="T4")).shapes == (T4,)
    nodes.release(first)
    assert nodes.take(point(gpus=8)) is None
    nodes.release(second)
    assert nodes.take(point(gpus=8)).shapes == (A100, A100)


def test_packing_shares_a_node():
    nodes = cluster(pack=True)
    assert [nodes.take(point(gpus=2)).bundles[0]["CPU"] for _ in range(4)] == [16] * 4
    assert nodes.take(point()) is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus": 9}, "needs 9 GPUs; the cluster has 2 node(s) of 4 A100"),
        ({"gpus": 8, "strategy": "dp"}, "on one node"),
        ({"gpus": 3, "nodes": 3}, "on 3 nodes"),
        ({"accelerator": "H100"}, "No node has accelerator H100"),
    ],
)
def test_what_fits_nowhere_says_why(settings, words):
    assert words in cluster().why_not(point(**settings))


def play(grid, status, repeats=2):
    schedule = FullGrid(spec.load({"workload": "video", "grid": grid}, {}).points, repeats, True, {})
    tasks = []
    while task := schedule.next():
        tasks.append(task)
        schedule.tell(task, {"status": "pruned" if task.pruned else status(task.point.settings)})
    return tasks


def test_repeats_run_in_rounds_each_in_its_own_seeded_order_and_probe_once():
    tasks = play({"workers": range(8)}, lambda _: "ok")
    first, second = ([task.point.settings["workers"] for task in half] for half in (tasks[:8], tasks[8:]))
    assert sorted(first) == sorted(second) == list(range(8)) and first != second and first != sorted(first)
    assert [task.probe for task in tasks] == [True] * 8 + [False] * 8
    assert tasks == play({"workers": range(8)}, lambda _: "ok")


def test_no_batch_runs_that_is_larger_than_one_out_of_memory():
    grid = {"batch_per_gpu": [64, 32, 16, 8], "precision": ["fp32", "bf16"]}
    tasks = play(grid, lambda s: "oom" if s["batch_per_gpu"] > (8 if s["precision"] == "fp32" else 16) else "ok")
    ran = sorted((t.point.settings["precision"], t.point.settings["batch_per_gpu"]) for t in tasks if not t.pruned)
    assert ran == [("bf16", 8)] * 2 + [("bf16", 16)] * 2 + [("bf16", 32)] + [("fp32", 8)] * 2 + [("fp32", 16)]
    assert sum(bool(task.pruned) for task in tasks) == 3


def test_cards_that_ray_gives_one_type_are_never_mixed():
    small, large = (Shape(2, 8, "A100", f"A100 ({gib} GiB)") for gib in (40, 80))
    nodes = Nodes({small: 2, large: 1}, "cuda", pack=False)
    settings = {"gpus": 2, "accelerator": "A100", "nodes": None, "strategy": "ddp"}
    assert [nodes.take(settings).shapes for _ in range(2)] == [(small,)] * 2 and nodes.take(settings) is None
    assert nodes.unused == {large.card} and nodes.why_not(settings | {"gpus": 6})


def test_a_capped_sweep_leaves_the_other_nodes_free():
    nodes = Nodes({A100: 3}, "cuda", False, 2)
    taken = nodes.take(point()), nodes.take(point())
    assert all(taken) and nodes.take(point()) is None and not nodes.has_room() and nodes.slots() == 2
    nodes.release(taken[0])
    assert nodes.take(point(gpus=8)) is None and nodes.take(point(gpus=4))
    assert "max_nodes is 2" in nodes.why_not(point(gpus=12))
