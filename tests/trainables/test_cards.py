"""The choices that rest on what NVML says, given machines that it could describe."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.trainables.live.reporting import missing_kernels
from scalesweep.trainables.process import cards


@given(st.permutations("01234"))
def test_the_same_closest_cards_are_chosen_in_any_order(order):
    def distance(*pair):
        return 0 if set(pair) in ({"1", "3"}, {"0", "4"}) else 50

    assert cards.choose(order, 2, distance, lambda card: "small" if card == "0" else "large") == ("1", "3")


@pytest.mark.parametrize(("gib", "percent", "busy"), [(0, 95, False), (0.5, 1, False), (0.5, 60, True), (20, 0, True)])
def test_a_card_is_busy_by_its_memory_and_work(gib, percent, busy):
    assert cards.is_occupied(gib, percent) == busy


def test_a_card_that_torch_has_dropped_is_named_with_the_install_line():
    built = "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"
    assert "whl/cu126" in str(missing_kernels((7, 0), built))
    assert not any(missing_kernels(*each) for each in [((7, 5), built), ((12, 1), built), ((6, 0), "sm_50 sm_90")])


@pytest.mark.gpu
def test_nvml_answers_every_question(trial):
    assert "GiB" in cards.kind() and cards.capability("0") >= (5, 0)
    figures = trial("sleepy").figures
    assert figures["cards"] == "0" and figures["other_card_gib"] >= 0
