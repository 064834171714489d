"""Keeps cuDNN's own dropout out of a graph. Its state is freed whenever the script seeds, under any graph's feet."""

import warnings
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Swaps


def _layer_by_layer(original: Function) -> Function:
    def call(*args: Any) -> Any:
        given, hidden, weights, biased, layers, dropout, training, both_ways, batch_first = args
        if not isinstance(biased, bool) or layers == 1 or not (dropout and training):  # the first: a packed sequence
            return original(*args)
        count, ways, states = len(weights) // layers, 1 + both_ways, []
        for at in range(layers):
            rows = slice(at * ways, (at + 1) * ways)
            own = hidden[rows] if isinstance(hidden, torch.Tensor) else [each[rows] for each in hidden]
            given = torch.nn.functional.dropout(given, dropout) if at else given
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that one layer's weights are not all of their block
                part = weights[at * count : (at + 1) * count]
                given, *state = original(given, own, part, biased, 1, 0.0, training, both_ways, batch_first)
            states.append(state)
        return given, *map(torch.cat, zip(*states, strict=True))

    return call


NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
dropout_apart = Swaps((torch._VF, name, _layer_by_layer) for name in NAMES)
