"""Embedders turn tokens, grid cells, regions or tags into a stream."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.stack import Shape, Stream

INITIAL_STD = 0.02


@dataclass(frozen=True)
class Sight:
    """What an image encoder found, as (images, tokens, …). Token 0 is the whole image."""

    features: Tensor
    # Left, top, right and bottom, as shares of the image.
    boxes: Tensor
    # The chance of each class, background first. All are zero for token 0 and for padding.
    classes: Tensor | None = None
    mask: Tensor | None = None

    def select(self, rows: Tensor) -> Sight:
        parts = (None if part is None else part[rows] for part in (self.classes, self.mask))
        return Sight(self.features[rows], self.boxes[rows], *parts)


class TokenEmbedder(nn.Module):
    def __init__(self, vocabulary: int, max_tokens: int, shape: Shape) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, shape.width)
        nn.init.normal_(self.words.weight, std=INITIAL_STD)
        self.positions = nn.Parameter(INITIAL_STD * torch.randn(max_tokens, shape.width))
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, words: Tensor, mask: Tensor) -> Stream:
        """It takes vectors from `self.words`, and not ids, so that an adversary can push them."""
        return Stream(self.dropout(self.norm(words + self.positions[: words.shape[1]])), mask)


class GridEmbedder(nn.Module):
    def __init__(self, tokens: int, feature_width: int, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(feature_width)
        self.project = nn.Linear(feature_width, shape.width)
        self.dropout = ChannelDropout(dropout)
        self.positions = nn.Parameter(INITIAL_STD * torch.randn(tokens, shape.width))

    def forward(self, sight: Sight) -> Stream:
        return Stream(self.project(self.dropout(self.norm(sight.features))) + self.positions)


class RegionEmbedder(nn.Module):
    """Regions have no order. Their boxes say where they are."""

    def __init__(self, feature_width: int, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.project, self.place = nn.Linear(feature_width, shape.width), nn.Linear(7, shape.width)
        self.feature_norm, self.place_norm, self.norm = (
            nn.LayerNorm(shape.width, shape.norm_epsilon) for _ in range(3)
        )
        self.segment = nn.Parameter(INITIAL_STD * torch.randn(shape.width))
        self.dropout = ChannelDropout(dropout)

    def forward(self, sight: Sight) -> Stream:
        sides = sight.boxes[..., 2:] - sight.boxes[..., :2]
        places = torch.cat([sight.boxes, sides, sides[..., :1] * sides[..., 1:]], dim=-1)
        what = self.feature_norm(self.project(self.dropout(sight.features)))
        where = self.place_norm(self.place(places))
        return Stream(self.norm(what + where + self.segment), sight.mask)


class TagEmbedder(nn.Module):
    """A token for each region: the mean word vector of its likeliest class's name."""

    pieces: Tensor
    shares: Tensor

    def __init__(self, names: Sequence[Sequence[int]], shape: Shape) -> None:
        super().__init__()
        ids = torch.tensor([piece for name in names for piece in name])
        owners = torch.tensor([row for row, name in enumerate(names) for _ in name])
        shares = F.normalize(F.one_hot(owners, len(names)).T.float(), p=1, dim=1)
        self.register_buffer("pieces", ids, persistent=False)
        self.register_buffer("shares", shares, persistent=False)
        self.segment = nn.Parameter(INITIAL_STD * torch.randn(shape.width))
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)

    def forward(self, classes: Tensor, words: nn.Embedding) -> Stream:
        tags = self.norm(self.shares @ words(self.pieces) + self.segment)
        found = classes[:, 1:]
        return Stream(F.embedding(best_class(found), tags), found.sum(dim=-1) > 0)


class VisualCodes(nn.Module):
    """Classes for cells, which have none: how near each lies to some fixed, random directions.

    Such codes need no training, and serve as targets for masked prediction (Chiu et al. 2022).
    """

    directions: Tensor

    def __init__(self, feature_width: int, count: int) -> None:
        super().__init__()
        directions = torch.randn(feature_width, count, generator=torch.Generator().manual_seed(0))
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        cells = features[:, 1:].detach()
        nearness = F.normalize(cells - cells.mean(dim=1, keepdim=True), dim=-1) @ self.directions
        return F.pad((4 * nearness.float()).softmax(dim=-1), (1, 0, 1, 0))


class ChannelDropout(nn.Dropout1d):
    """Drops a channel in all of an image's tokens, or its neighbours would give it away."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.transpose(1, 2)).transpose(1, 2)


def best_class(classes: Tensor) -> Tensor:
    """The likeliest class that is not the background."""
    return 1 + classes[..., 1:].argmax(dim=-1)
