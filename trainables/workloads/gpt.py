"""A decoder-only transformer the size of GPT-2 small, on random tokens."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from scalesweep.trainables import Workload


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))  # also the output layer
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it."""
        hidden = self.blocks(nn.functional.embedding(text[:, :-1], self.tokens) + self.positions)
        logits = nn.functional.linear(hidden, self.tokens)
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def build(
    layers: int = 12,
    width: int = 768,
    heads: int = 12,
    context: int = 1024,
    vocabulary: int = 50_304,
    samples: int = 8192,
) -> Workload:
    return Workload(
        model=GPT(layers, width, heads, context, vocabulary),
        dataset=TensorDataset(torch.randint(vocabulary, (samples, context + 1))),
        loss=lambda model, batch: model(batch[0]),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-4),
        tokens_per_sample=context,
    )
