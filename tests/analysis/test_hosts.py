"""A host that is slower than its peers is named, and noise is not."""

import random

from scalesweep.analysis.report.answer import answer
from support.made_up import store, summary, trials


def sweep(chance, slowest):
    for batch in (16, 32, 64):
        rows = trials([batch * chance.lognormvariate(0, 0.06) for _ in range(3)], batch_per_gpu=batch)
        for row, host in zip(rows, chance.sample("abc", 3), strict=True):
            row |= {"host": host, "samples_per_s": row["samples_per_s"] * (slowest if host == "b" else 1)}
        yield rows


def test_a_slow_host_is_named_with_the_way_round_it():
    points = list(sweep(random.Random(0), 0.7))
    found = summary(*points)
    assert set(found["slow_host"]) == {"b"} and 0.6 < found["slow_host_ratio"].mean() < 0.8
    assert "avoid_hosts=b" in answer(found, store(*points).manifest)["Slow host"]


def test_hosts_that_differ_by_noise_are_rarely_named():
    assert sum(summary(*sweep(random.Random(seed), 1))["slow_host"].notna().any() for seed in range(30)) <= 2
