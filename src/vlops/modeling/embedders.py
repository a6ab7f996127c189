"""Embedders turn tokens or image features into a stream."""

import torch
from torch import Tensor, nn

from vlops.modeling.stack import Shape, Stream

INITIAL_STD = 0.02


class TokenEmbedder(nn.Module):
    def __init__(self, vocabulary: int, max_tokens: int, shape: Shape) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, shape.width)
        nn.init.normal_(self.words.weight, std=INITIAL_STD)
        self.positions = nn.Parameter(INITIAL_STD * torch.randn(max_tokens, shape.width))
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, ids: Tensor, mask: Tensor) -> Stream:
        states = self.words(ids) + self.positions[: ids.shape[1]]
        return Stream(self.dropout(self.norm(states)), mask)


class GridEmbedder(nn.Module):
    def __init__(self, tokens: int, feature_width: int, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(feature_width)
        self.project = nn.Linear(feature_width, shape.width)
        # A channel is dropped in all of an image's cells, or its neighbours would give it away.
        self.dropout = nn.Dropout1d(dropout)
        self.positions = nn.Parameter(INITIAL_STD * torch.randn(tokens, shape.width))

    def forward(self, features: Tensor) -> Stream:
        kept = self.dropout(self.norm(features.float()).transpose(1, 2)).transpose(1, 2)
        return Stream(self.project(kept) + self.positions)
