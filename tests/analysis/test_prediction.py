import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.analysis import predict
from scalesweep.vocabulary.errors import InputError
from support import ROOT

PUBLISHED = ROOT.parent / "shared/data/published_scaling.csv"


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
