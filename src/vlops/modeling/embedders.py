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
        self.project = nn.Sequential(
            nn.LayerNorm(feature_width), nn.Dropout(dropout), nn.Linear(feature_width, shape.width)
        )
        # About a third of the size of a projected feature, so that place counts from the start.
        self.positions = nn.Parameter(0.2 * torch.randn(tokens, shape.width))

    def forward(self, features: Tensor) -> Stream:
        return Stream(self.project(features.float()) + self.positions)
