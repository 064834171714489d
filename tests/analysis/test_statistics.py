"""Seeded simulations: intervals cover as often as they claim, and noise is not taken for a difference."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.analysis import compare
from scalesweep.analysis.stats import comparison, intervals
from scalesweep.trainables.vocabulary.errors import InputError
from support.made_up import around, summary, trials


@pytest.mark.parametrize("repeats", [2, 3, 5])
@pytest.mark.parametrize("noise", [0.003, 0.07])
def test_a_rates_interval_covers_the_truth_95_times_in_100(repeats, noise):
    rates = 100 * np.random.default_rng(0).lognormal(-(noise**2) / 2, noise, (2000, repeats))
    points = summary(*(trials(each, param_n=n) for n, each in enumerate(rates.tolist())))
    covered = ((points["samples_per_s_low"] <= 100) & (points["samples_per_s_high"] >= 100)).mean()
    print(f"{covered:.1%}")
    assert 0.93 <= covered <= 0.97


def noisy(random, count, rate, noise, repeats=3):
    rates = rate * random.lognormal(0, noise, (count, repeats))
    return pd.DataFrame({"samples_per_s": rates.mean(1), "samples_per_s_sd": rates.std(1, ddof=1), "repeats": repeats})


@pytest.mark.parametrize("noises", [(0.01, 0.01), (0.003, 0.01), (0.003, 0.07)])
def test_a_speedups_interval_covers_the_truth_95_times_in_100(noises):
    random = np.random.default_rng(0)
    _, low, high = intervals.ratio(noisy(random, 20_000, 180, noises[0]), noisy(random, 20_000, 100, noises[1]))
    print(f"{(covered := ((low <= 1.8) & (high >= 1.8)).mean()):.1%}")
    assert 0.93 <= covered <= 0.97


@pytest.mark.parametrize(
    ("count", "noises"), [(1, (0.02, 0.02)), (10, (0.02, 0.02)), (500, (0.02, 0.02)), (200, (0.003, 0.03))]
)
def test_a_sweep_and_its_twin_differ_in_at_most_one_comparison_in_twenty(count, noises):
    random, alarms = np.random.default_rng(0), []
    for _ in range(2000 if count < 100 else 500):
        _, low, high = intervals.ratio(*(noisy(random, count, 100, noise) for noise in noises), jointly=True)
        alarms.append(((low > 1) | (high < 1)).any())
    print(f"{np.mean(alarms):.1%}")
    assert np.mean(alarms) <= 0.05


@given(st.lists(st.floats(1e-3, 1e9), min_size=2, max_size=9))
def test_an_interval_holds_its_mean_and_is_never_negative(rates):
    low, high = intervals.mean_interval(np.mean(rates), np.std(rates, ddof=1), len(rates))
    assert 0 <= low <= np.mean(rates) <= high


def test_compare_names_what_changed_and_gates_on_it():
    a = summary(trials(around(100)), trials(around(200), workers=8), trials(around(50), workers=2))
    starved = {"replay_host_ms": 160, "replay_device_ms": 160, "replay_alone_ms": 160, "kernel_ms": 160, "torch": "3"}
    full = trials([None], workers=2, status="oom", error="full")
    b = summary(trials(around(100)), trials(around(100), workers=8, **starved), full)
    found = compare(a, b).set_index("settings")
    assert found["verdict"].to_dict() == {"workers=8": "slower", "workers=0": "tie", "workers=2": "broken"}
    assert found.loc["workers=8", ["ratio", "changed"]].tolist() == [pytest.approx(0.5), "input"]
    assert list(comparison.differences(a, b)["differs"]) == ["torch"]
    assert list(comparison.gate(found, 0.9)[0].index) == ["workers=8", "workers=2"]
    assert list(comparison.gate(found, 0.4)[0].index) == ["workers=2"]
    assert comparison.gate(found, 0.9)[1].empty


@pytest.mark.parametrize("b", [trials([2, 8, 50]), trials(around(20), flags="disturbed"), trials([90, 100, 110])])
def test_the_gate_passes_nothing_that_noise_or_a_neighbour_may_hide(b):
    a = summary(trials([60, 100, 140]))
    failing, unknown = comparison.gate(compare(a, summary(b)), 0.95)
    assert len(failing) + len(unknown) == 1 and (len(unknown) == 1 or b[0]["samples_per_s"] == 2)


def test_the_gate_refuses_figures_without_intervals():
    single = summary(trials([100]))
    with pytest.raises(InputError, match="repeats: 3"):
        comparison.gate(compare(single, single), 0.9)
