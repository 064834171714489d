"""A batch without indices is counted by its samples, or not at all."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scalesweep.trainables.live.sizes import UNKNOWN, of_batch


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "asked", "samples"),
    [
        ([torch.zeros(8, 3), ids(8)], None, 8),
        ([ids(8, 20)] * 4, None, 8),
        ([ids(8, 20)] * 6, 8, 8),
        ({"input_ids": ids(5, 20), "labels": ids(5)}, 8, 5),
        ([ids(20, 8), ids(30, 8)], 8, 8),
        ([ids(20, 8), ids(30, 8)], None, UNKNOWN),
        ([ids(512)] * 8, 8, 8),
        ([ids(512)] * 6, 8, 6),
        ([ids(512)] * 8, None, UNKNOWN),
        ([ids(3), ids(5), ids(4)], 8, 3),
        ([ids(3), ids(5), ids(4)], None, UNKNOWN),
        (([torch.zeros(3, 9, 9)] * 2, [{"boxes": ids(1, 4)}, {"boxes": ids(7, 4)}]), 2, 2),
        ([{"image": torch.zeros(3, 9, 9)}] * 6, None, 6),
        (["one", "two", "three"], None, 3),
        ((torch.zeros(70, 4), ids(2, 300), ids(8)), None, UNKNOWN),
    ],
)
def test_the_samples_in(batch, asked, samples):
    assert of_batch(batch, asked) == samples


@given(st.lists(st.integers(1, 40), min_size=4, max_size=12), st.booleans())
def test_sequences_of_unlike_lengths_are_never_counted_by_those(lengths, is_batched):
    batch = [ids(length) for length in [41, *lengths]]
    assert of_batch(batch, 16 if is_batched else None) == of_batch({"tokens": batch}, None) == len(batch)


def test_a_size_that_cannot_be_known_is_asked_for(script):
    code = """
        batches = DataLoader([[torch.ones(5, 4)] * 8] * 4000, None)
        train(batches=map(torch.cat, batches))
        """
    assert "grid.batch_per_gpu" in script(code).error
    assert script(code, batch_per_gpu=8).figures["global_batch"] == 8


BATCHED = """
class Batches(list):
    def __init__(self, rows, mini_batch_size):
        super().__init__([torch.ones(rows, 4)] * 4000)
        self.mini_batch_size = mini_batch_size
batches = DataLoader(Batches({rows}, 16), 1, collate_fn={collate})
train(batches=(each.view(-1, 4) for each in batches))
"""


@pytest.mark.parametrize(("rows", "collate", "samples"), [(16, None, 16), (16, "lambda x: x[0]", 16), (7, None, 1)])
def test_a_dataset_may_make_the_batches_itself(script, rows, collate, samples):
    figures = script(BATCHED.format(rows=rows, collate=collate), probe=True).figures
    assert (figures["global_batch"], figures["epoch_samples"]) == (samples, 4000 * samples)
    assert figures["dataset_samples"] == 4000 * samples


def test_whose_size_no_loader_can_then_change(script):
    outcome = script(BATCHED.format(rows=16, collate="lambda x: x[0]"), batch_per_gpu=32)
    assert "but the training ran with 16" in outcome.error


def test_a_dataset_may_give_only_whole_batches(script):
    code = """
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 4000
            __getitems__ = lambda self, at: time.sleep(0.01) or torch.ones(len(at), 4)
        train(batches=iter(DataLoader(Rows(), 8, collate_fn=lambda batch: batch)))
        """
    outcome = script(code, probe=True)
    assert "probes_failed" not in outcome.flags and outcome.figures["dataset_samples"] == 4000
