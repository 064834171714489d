import itertools

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prediction import errors

from scalesweep.analysis import fit_links, predict, predict_steps
from scalesweep.analysis.scale.links import Link, Links, resolve, usual
from scalesweep.analysis.scale.prediction import forecast
from scalesweep.sweeps.ray.links import _links, slow_pairs
from scalesweep.trainables.vocabulary.errors import InputError
from support import ROOT
from support.made_up import around, summary, trials

PUBLISHED = ROOT.parent / "shared/data/published_scaling.csv"
POLLUX = sorted(PUBLISHED.parent.glob("pollux*.csv"))
EXACT = Links(within=Link(name="exact", latency_s=0, bytes_per_s={1: 1000 * 2**20}, crowding=0))


def series(rates, **columns):
    return pd.DataFrame({"gpus": list(rates), "samples_per_s": list(rates.values()), **columns})


def width(row):
    return (row["samples_per_s_high"] - row["samples_per_s_low"]) / row["samples_per_s"]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs NVIDIA's and OneFlow's published figures")
def test_each_published_series_largest_count_is_predicted_from_the_rest():
    rows = []
    for name, each in pd.read_csv(PUBLISHED).groupby("series"):
        last = each.iloc[-1]
        rows.append(predict(each[:-1], [last["gpus"]]).assign(truth=last["samples_per_s"], name=name))
    found = pd.concat(rows)
    error = (found["samples_per_s"] / found["truth"] - 1).abs()
    held = found["truth"].between(found["samples_per_s_low"], found["samples_per_s_high"]).mean()
    print(found.assign(error=error, width=width(found)).to_string())
    print(f"median {error.median():.1%}, worst {error.max():.1%}, held {held:.0%}, width {width(found).median():.1%}")
    assert error.median() <= 0.03 and error.max() <= 0.1 and held >= 0.8 and width(found).median() < 0.2


def test_the_interval_widens_at_the_first_step_beyond_one_node():
    rates = {1: 100, 2: 195, 4: 385}
    inside, across = (predict(series(rates), [8], gpus_per_node=count).iloc[0] for count in (8, 4))
    assert width(across) > 1.5 * width(inside) and across["samples_per_s_low"] < 0.76 * 2 * 385


def test_heavy_gradients_lower_a_prediction_across_nodes():
    light, heavy = (
        predict(series({4: 400, 8: 790}, step_ms=100, compute_ms=90, gradient_mib=mib), [16]).iloc[0]
        for mib in (10, 2000)
    )
    assert heavy["samples_per_s"] < 0.5 * light["samples_per_s"]


@given(st.dictionaries(st.integers(1, 512), st.floats(1, 1e6), min_size=1, max_size=6), st.integers(1, 1024))
def test_a_prediction_is_marked_and_lies_in_its_interval(rates, count):
    row = predict(series(rates), [count]).iloc[0]
    if count in rates:
        assert not row["predicted"] and row["samples_per_s"] == rates[count]
    else:
        assert row["predicted"] and 0 <= row["samples_per_s_low"] <= row["samples_per_s"] <= row["samples_per_s_high"]


def test_two_series_at_once_are_refused():
    with pytest.raises(InputError, match="more than one series"):
        predict(pd.DataFrame({"gpus": [1, 1], "samples_per_s": [1, 2]}), [2])


@pytest.mark.skipif(not POLLUX, reason="needs Pollux's traces")
def test_each_of_polluxs_models_is_predicted_from_the_others():
    found = errors(pd.concat(map(pd.read_csv, POLLUX), ignore_index=True), with_trend=False)
    assert found["model"].nunique() == 5 and found["modelled"].median() <= 0.1
    assert found.groupby("model")["held"].mean().min() >= 0.8 and found["held"].mean() <= 0.97


def test_the_networks_latency_is_paid_between_nodes_alone_and_small_messages_take_a_tree():
    links = resolve("nvlink+infiniband-per-gpu")
    assert 45e-6 < links.seconds(4096, 64, 8, 1e8) < 160e-6
    assert links.seconds(2**30, 64, 8, 1e8) == pytest.approx(
        (4.4 + 14 * 9.6 + 112 * 3.4) / 1e6 + 126 / 64 * 2**30 / 192e9
    )
    assert resolve("pcie+infiniband").seconds(2**30, 16, 2, 1e8) > resolve("pcie").seconds(2**30, 8, 1, 1e8)


@pytest.mark.parametrize(
    ("card", "names"),
    [
        ("NVIDIA H100 80GB HBM3", "nvlink+infiniband-per-gpu"),
        ("NVIDIA A100-SXM4-40GB", "nvlink+infiniband-per-gpu"),
        ("NVIDIA H200", "nvlink+infiniband-per-gpu"),
        ("Tesla V100-SXM2-16GB", "nvlink+infiniband"),
        ("NVIDIA H200 NVL", "pcie+ethernet"),
        ("NVIDIA H800 PCIe", "pcie+ethernet"),
        ("NVIDIA L40S", "pcie+ethernet"),
    ],
)
def test_a_cards_usual_links(card, names):
    assert usual(card) == names


def test_links_that_nccl_gave_reproduce_its_timings():
    true, homes, sizes = resolve("nvlink+infiniband"), [*"aaaabbbb"], [4096, 25 * 2**20, 100 * 2**20]
    places = {(0, 1, 2, 3): 1, tuple(range(8)): 2}
    groups = [(own, {size: (true.seconds(size, len(own), n, size), 0) for size in sizes}) for own, n in places.items()]
    found = Links(**_links([{"groups": groups}], homes, "cuda"))
    for size, gpus, nodes in [(4096, 4, 1), (4096, 8, 2), (4096, 64, 8), (sizes[1], 4, 1), (sizes[2], 8, 2)]:
        assert found.seconds(size, gpus, nodes, size) == pytest.approx(true.seconds(size, gpus, nodes, size), rel=0.15)


def one_gpu(gradient_mib=100.0, **figures):
    """A step of 100 ms."""
    return summary(trials(around(320), gradient_mib=gradient_mib, **figures))


def on_eight(frame, **options):
    return predict(frame, [8], links=EXACT, **options).iloc[0]


@pytest.mark.parametrize(
    ("figures", "step_ms", "limit"),
    [
        ({"buckets": "[[40, 0]]"}, 170, "compute"),  # 1.75 ms for each MiB
        ({"buckets": "[[20, 50], [20, 0]]"}, 135, "compute"),
        ({"buckets": "[[100, 50], [20, 0]]"}, 260, "communication"),
        ({"buckets": "[[0, 0]]", "synced_norms": 1000.0, "accumulate": 2}, 100 + 4000 * 1.75 / 256, "compute"),
        ({"buckets": "[[0, 0]]", "busy_cores": 8.0}, 400, "cores"),
    ],
)
def test_the_step_is_worked_out_from_its_buckets_norms_and_cores(figures, step_ms, limit):
    found = on_eight(one_gpu(**figures))
    assert (found["samples_per_s"], found["limit"]) == (pytest.approx(8 * 32_000 / step_ms, rel=1e-3), limit)


def test_a_loader_that_fills_the_cores_gains_only_with_more_of_them():
    fed = dict.fromkeys(["replay_host_ms", "replay_device_ms", "replay_alone_ms", "kernel_ms"], 20.0)
    starved = one_gpu(1.0, workers=16, busy_cores=16.0, wait_ms=80.0, **fed)
    assert on_eight(starved)[["samples_per_s", "limit"]].tolist() == [pytest.approx(320), "input"]
    assert on_eight(starved, cores_per_node=128)["samples_per_s"] == pytest.approx(8 * 320)


def test_a_measured_point_corrects_the_link():
    def rate(gpus):  # over a link four times slower than is believed
        return gpus * 32_000 / (100 + 4 * 40 * 2 * (gpus - 1) / gpus)

    points = [trials(around(rate(gpus)), gpus=gpus, gradient_mib=40.0, buckets="[[40, 0]]") for gpus in (1, 2)]
    found, blind = on_eight(summary(*points)), on_eight(summary(points[0]))
    assert found["samples_per_s"] == pytest.approx(rate(8), rel=0.01) and width(found) < width(blind)


def test_strong_scaling_uses_the_compute_measured_at_each_batch_and_says_where_gpus_stop_paying():
    free = {"gradient_mib": 1.0, "buckets": "[[0, 0]]"}
    points = [
        trials(around(1000 * batch / ms), batch_per_gpu=batch, **free) for batch, ms in {32: 100, 16: 55, 8: 50}.items()
    ]
    _, rows = forecast(summary(*points), [2, 4, 8, 5], 3.6, links=EXACT)
    strong = rows[rows["scaling"] == "strong"].set_index("gpus")
    assert strong["samples_per_s"][:3].tolist() == pytest.approx([320, 32_000 / 55, 640]) and 5 not in strong.index
    assert strong.at[2, "worthwhile_gpus"] == 2 and width(strong.loc[8]) > 2 * width(strong.loc[4])
    assert strong.at[4, "cost_per_epoch"] == pytest.approx(4 * 1e6 / 640 / 1000)


def test_fitted_links_give_back_the_steps_that_made_them():
    cases = itertools.product([(2, 1), (4, 1), (8, 2), (16, 4)], [0.05, 0.2], [50, 400])
    frame = pd.DataFrame(
        [(*place, *job) for place, *job in cases], columns=["gpus", "nodes", "compute_s", "gradient_mib"]
    )
    made = predict_steps(frame, "pcie+ethernet")
    unseen = frame.assign(gradient_mib=150, compute_s=0.1)
    expected = predict_steps(unseen, "pcie+ethernet")["step_s"]
    assert predict_steps(unseen, fit_links(made))["step_s"].tolist() == pytest.approx(expected.tolist(), rel=0.02)
    for bad, words in [
        (frame, "lacks the column step_s"),
        (made.assign(nodes=99), "total"),
        (made.assign(gpus="x"), "gpus"),
    ]:
        with pytest.raises(InputError, match=words):
            fit_links(bad)


def test_a_slow_pair_is_named():
    pairs = {pair: {1: (3.0 if pair == (1, 2) else 1.0, 0)} for pair in itertools.combinations(range(3), 2)}
    assert list(slow_pairs(pairs, ["node"] * 3, list("abc"))) == ["b and c take 3.0 times as long as the usual pair."]
