import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.trainables.timing.window import Rhythm, Steps, estimate, rare_share, refilled, warm_up


def steps(seconds, wait=None, first=None):
    seconds = np.array(seconds, float)
    zeros = np.zeros(len(seconds))
    first = np.arange(len(seconds)) == 0 if first is None else np.array(first)
    return Steps(seconds, zeros if wait is None else np.array(wait), zeros + 1, first, zeros > 0)


def loader_run(workers, load, busy, epoch, start, epochs):
    """A DataLoader's pacing, played out: each worker is asked for a batch when the one two rounds before is taken."""
    now, seconds, waits = 0.0, [], []
    for _ in range(epochs):
        ready, taken, began = [], [], now + start
        for batch in range(epoch):
            asked = taken[batch - 2 * workers] if batch >= 2 * workers else began
            ready.append(max(asked, ready[batch - workers] if batch >= workers else 0) + load)
            taken.append(max(now, ready[-1]))
            waits.append(taken[-1] - now)
            seconds.append(waits[-1] + busy)
            now += seconds[-1]
    return seconds, waits


@given(st.lists(st.floats(0.05, 20), min_size=2, max_size=12))
def test_warm_up_covers_any_slow_start(slow):
    assert warm_up(steps(slow + [0.01] * 100)) == len(slow)


def test_a_late_compilation_is_warm_up_but_a_recurring_pause_is_not():
    assert warm_up(steps([0.01] * 20 + [3] + [0.01] * 80)) == 21
    assert warm_up(steps(([0.01] * 19 + [3]) * 5)) == 2


def test_rounds_slowed_by_workers_refilling_their_queues_do_not_count():
    assert refilled(steps([1.2] + [0.056] * 12 + [0.051] * 12 + [0.044] * 36), 0, Rhythm(12)) == 25
    assert refilled(steps([1.2] + [0.044] * 60), 0, Rhythm(12)) == 0
    assert refilled(steps([0.056] * 24 + [0.044] * 36, first=np.arange(60) % 30 == 0), 0, Rhythm(12)) == 0


@given(st.integers(1, 16), st.floats(0.01, 2), st.floats(0.01, 0.5), st.integers(70, 300), st.floats(0, 2))
def test_part_of_a_long_epoch_gives_the_rate_of_whole_ones(workers, load, busy, epoch, start):
    seconds, waits = loader_run(workers, load, busy, epoch, start, epochs=1)
    seen = 3 * workers + 2
    window = estimate(steps(seconds[:seen], waits[:seen]), 1, Rhythm(workers, epoch), starved=True, short=False)
    assert window.step_s == pytest.approx(np.mean(seconds), rel=1e-6)


@given(st.integers(1, 8), st.integers(1, 20), st.integers(0, 19))
def test_short_epochs_are_measured_whole(workers, epoch, extra):
    seconds, waits = loader_run(workers, 0.1, 0.01, epoch, 0.3, epochs=8)
    seen = 5 * epoch + extra % epoch + 1
    run = steps(seconds[:seen], waits[:seen], np.arange(seen) % epoch == 0)
    assert estimate(run, 2, Rhythm(workers, epoch), True, True).step_s == pytest.approx(np.mean(seconds))


@given(st.integers(5, 40), st.integers(0, 39), st.integers(0, 39), st.floats(0.2, 5))
def test_a_pause_that_no_loader_explains_is_counted_in_its_true_share(period, phase, extra, pause):
    seconds = 0.01 + pause * (np.arange(2 + 2 * period + extra) % period == phase % period)
    window = estimate(steps(seconds), 2, Rhythm(), False, False)
    assert window.step_s == pytest.approx(0.01 + pause / period)


def test_long_steps_that_come_by_chance_leave_the_window_whole():
    seconds = 0.01 + np.isin(np.arange(100), (30, 37, 80))
    assert len(estimate(steps(seconds), 2, Rhythm(), False, False).index) == 98


def test_the_margin_holds_for_correlated_steps():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        noise = np.convolve(random.normal(size=1009), np.ones(10) / 10, "valid")
        window = estimate(steps(1 + 0.3 * noise), 2, Rhythm(), False, False)
        covered += abs(window.step_s - 1) <= window.margin * window.step_s
    assert 0.91 <= covered / 300 <= 0.98


@pytest.mark.parametrize(("period", "waited", "share"), [(400, 0, 600 / 400), (400, 600, 0), (10, 0, 0)])
def test_only_long_steps_of_the_scripts_own_that_a_replay_would_miss_are_rare(period, waited, share):
    is_long = np.arange(800) % period == 7
    assert rare_share(steps(5 + 600 * is_long, waited * is_long), np.arange(800)) == share
