"""The schedules, replayed without Ray. test_run_search.py runs them for real."""

import math
from collections import Counter

import pytest
from grids import FIVE_AXES, Simulated, play, sweep_of
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.sweeps.planners.largest import Largest
from scalesweep.sweeps.planners.schedule import FullGrid
from scalesweep.sweeps.planners.search import Search


class Exact:
    """No noise. `card` and `loader` give samples/s from a point's settings; a card that gives None is out of memory."""

    def __init__(self, grid, card, loader=lambda settings: math.inf, **more):
        self.sweep, self.card, self.loader = sweep_of(grid, **more), card, loader

    def trial(self, point):
        if not (card := self.card(point.settings)):
            return {"status": "oom", "error": "CUDA out of memory", "samples_per_s": None}, 1
        rate = min(card, self.loader(point.settings))
        step, replay = (1000 * point.settings["global_batch"] / each for each in (rate, card))
        times = {"step_ms": step, "wait_ms": step - replay, "replay_host_ms": replay, "replay_device_ms": replay}
        return {"status": "ok", "samples_per_s": rate, "restart_ms": 0, "window_margin": 0.001} | times, 1


def search(grid, done=None, budget=math.inf):
    clock = [0]
    return play(grid, Search(grid.sweep, grid.sweep.points, done or {}, lambda: budget - clock[0]), clock)


def winner(played):
    return next(task.point for task, _ in played if not task.role and not task.pruned)


def looked_at(played):
    return [task.point.settings for task, _ in played if task.role]


def seconds(played):
    return sum(row["trial_s"] for _, row in played)


def stored(played):
    return {task.name: row for task, row in played if not task.pruned}


def test_it_finds_the_best_of_noisy_grids_mostly_in_a_quarter_of_the_time():
    near, shares = 0, []
    for seed in range(1000, 1060):
        played = search(grid := Simulated(seed))
        near += grid.truth[winner(played).id] >= 0.98 * max(grid.truth.values())
        shares.append(seconds(played) / seconds(play(grid, FullGrid(grid.sweep.points, 3, True, {}))))
        assert {task.point.id for task, _ in played} == {point.id for point in grid.sweep.points}
        assert max(Counter(task.name for task, _ in played).values()) == 1
    assert near >= 57 and sorted(shares)[53] < 0.25  # nine times in ten


@pytest.mark.parametrize("batch", FIVE_AXES["batch_per_gpu"])
@pytest.mark.parametrize("precision", FIVE_AXES["precision"])
def test_a_spike_in_a_poor_batch_and_a_poor_precision_is_found(batch, precision):
    def card(s):
        spike = (s["batch_per_gpu"], s["precision"]) == (batch, precision)
        return 10_000 if spike else s["batch_per_gpu"] * (3 if "16" in s["precision"] else 1)

    found = winner(search(Exact(FIVE_AXES, card))).settings
    assert (found["batch_per_gpu"], found["precision"]) == (batch, precision)


@pytest.mark.parametrize(("loser", "tuned"), [("fp32", False), ("bf16", True)])
def test_cudnn_benchmark_is_tried_on_a_losing_precision_only_if_its_loss_is_a_surprise(loser, tuned):
    grid = {"precision": ["fp32", "bf16"], "batch_per_gpu": [8, 16], "cudnn_benchmark": [False, True]}
    played = search(Exact(grid, lambda s: s["batch_per_gpu"] * (1 if s["precision"] == loser else 2)))
    assert any(s["cudnn_benchmark"] for s in looked_at(played) if s["precision"] == loser) == tuned


def test_workers_are_not_swept_where_the_card_is_the_limit():
    played = search(Exact({"workers": [0, 2, 8], "batch_per_gpu": [8, 16]}, lambda s: s["batch_per_gpu"]))
    assert {settings["workers"] for settings in looked_at(played)} == {8}
    assert all("loader settings cannot help" in task.pruned for task, _ in played if task.pruned)


def test_the_card_is_not_tuned_where_the_loader_is_the_limit():
    grid = {"workers": [2, 8], "precision": ["fp32", "bf16"], "cudnn_benchmark": [False, True]}
    played = search(Exact(grid, lambda s: 1000, lambda s: 100 if s["workers"] == 2 else 80))
    assert len({(s["precision"], s["cudnn_benchmark"]) for s in looked_at(played)}) == 1
    assert winner(played).settings["workers"] == 2


def test_fewer_workers_are_not_tried_once_more_have_helped():
    def card(s):
        return 1000 + 40 * s["cudnn_benchmark"]

    grid = {"workers": [0, 2, 4, 8], "batch_per_gpu": 128, "cudnn_benchmark": [False, True]}
    played = search(Exact(grid, card, lambda s: {0: 100, 2: 450, 4: 900, 8: 0.97 * card(s)}[s["workers"]], repeats=1))
    assert [settings["workers"] for settings in looked_at(played)] == [8, 8, 4, 0]


def test_a_batch_that_is_slow_to_hand_over_is_not_taken_for_a_starved_loader():
    def card(s):
        return 8000 if s["cudnn_benchmark"] else 4000  # steps of 4 and 8 ms

    grid = {"workers": 2, "batch_per_gpu": 32, "cudnn_benchmark": [False, True]}
    assert winner(search(Exact(grid, card, lambda s: 32 / (32 / card(s) + 0.003)))).settings["cudnn_benchmark"]


@pytest.mark.parametrize(("objective", "gpus"), [("throughput", 4), ("cost", 1)])
def test_the_objective_decides(objective, gpus):
    grid = Exact({"gpus": [2, 1, 4]}, lambda s: s["gpus"] ** 0.5, objective=objective)
    assert winner(search(grid)).settings["gpus"] == gpus


def test_a_search_that_is_stopped_anywhere_goes_on_to_the_same_end():
    grid = Exact(FIVE_AXES, lambda s: s["batch_per_gpu"] % 255 * (1 + s["cudnn_benchmark"]) * len(s["precision"]))
    whole = [each for each in search(grid) if not each[0].pruned]
    for stop in range(len(whole) + 1):
        rest = stored(search(grid, stored(whole[:stop])))
        assert list(rest) == list(stored(whole[stop:]))


def test_a_budget_leaves_time_to_measure_the_best_so_far_afresh():
    played = search(Exact(FIVE_AXES, lambda s: s["batch_per_gpu"], budget_seconds=40), budget=40)
    assert seconds(played) < 45 and sum(task.point is winner(played) and not task.role for task, _ in played) >= 3
    assert any("budget_seconds" in (task.pruned or "") for task, _ in played)


def test_a_full_grid_does_not_run_batches_past_one_that_did_not_fit():
    grid = Exact({"batch_per_gpu": [64, 8, 32, 16]}, lambda s: s["batch_per_gpu"] < 16)
    played = play(grid, FullGrid(grid.sweep.points, 2, False, {}))
    assert [(row["batch_per_gpu"], row["status"]) for _, row in played] == [
        *[(8, "ok"), (16, "oom"), (32, "pruned"), (64, "pruned"), (8, "ok")]
    ]


def largest(grid, done=None):
    return play(grid, Largest(grid.sweep.points, done or {}, lambda points, rows: FullGrid(points, 2, False, rows)))


@given(st.integers(0, 5000))
def test_the_largest_batch_is_found_for_each_combination(limit):
    axes = {"batch_per_gpu": "max", "precision": ["fp32", "bf16"], "workers": [0, 2]}
    fits = {"fp32": limit, "bf16": 2 * limit + 1}
    played = largest(grid := Exact(axes, lambda s: s["batch_per_gpu"] <= fits[s["precision"]]))
    measured = Counter((row["precision"], row["batch_per_gpu"]) for task, row in played if not task.role)
    assert measured == {each: 4 for each in fits.items() if each[1]}
    assert sum(row["workers"] == 2 and bool(task.role) for task, row in played) <= (4 if limit else 8)
    assert largest(grid, stored(played)) == []


def test_a_batch_that_fits_only_briefly_is_given_up():
    tries = Counter()

    def card(s):
        tries[s["batch_per_gpu"]] += 1
        return s["batch_per_gpu"] <= (50 if tries[s["batch_per_gpu"]] == 1 else 48)

    played = largest(Exact({"batch_per_gpu": "max"}, card))
    assert [row["batch_per_gpu"] for task, row in played if not task.role and row["status"] == "ok"] == [48, 48]
