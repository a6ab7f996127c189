"""Objectives that give a task's answer: a label, a choice or a box."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.encoders.detector import areas, overlaps
from vlops.modeling.network import Network
from vlops.modeling.objectives.base import (
    IMPOSSIBLE,
    Head,
    Outcome,
    spread_cross_entropy,
    transform,
)
from vlops.modeling.pairs import Pairs
from vlops.modeling.reading import Reading
from vlops.modeling.stack import mlp
from vlops.tasks.boxes import LEAST_IOU

BOX_WEIGHT = 2


class Labelling(Head):
    """Chooses among labels. Its softmax is the confidence that a response gives."""

    # How many rows make up a record.
    rows = 1
    labelled = True

    def __init__(self, network: Network, labels: Sequence[str]) -> None:
        super().__init__()
        self.head = transform(self.rows * network.width, 2 * network.width)
        self.labels = nn.Linear(2 * network.width, len(labels))

    def predict(self, pairs: Pairs) -> Tensor:
        return self.labels(self.head(self.read(pairs.pooled))).float()

    def loss(self, reading: Reading) -> Outcome:
        logits = self.predict(reading.clean)[:: self.rows]
        return Outcome(spread_cross_entropy(logits, reading.batch.targets), logits)

    def read(self, pooled: Tensor) -> Tensor:
        return pooled


class Comparing(Labelling):
    """Each row reads the next one too, so a left image's row has the answer for the two."""

    rows = 2

    def read(self, pooled: Tensor) -> Tensor:
        return torch.cat([pooled, torch.cat([pooled, pooled[:1]])[1:]], dim=-1)


class Choosing(Head):
    """Scores each choice by itself, so that their order cannot matter."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.head = mlp(network.width, network.width, 1)

    def predict(self, pairs: Pairs) -> Tensor:
        return self.head(pairs.pooled)[:, 0].float()

    def loss(self, reading: Reading) -> Outcome:
        batch = reading.batch
        slots = torch.full_like(batch.targets, IMPOSSIBLE)
        logits = slots.masked_scatter(batch.offered, self.predict(reading.clean))
        return Outcome(spread_cross_entropy(logits, batch.targets), logits)


class Referring(Head):
    """Scores each region, and moves its sides to fit what was meant."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.score = mlp(network.width, network.width, 1)
        self.moves = nn.Linear(network.width, 4)
        nn.init.zeros_(self.moves.weight)
        nn.init.zeros_(self.moves.bias)

    def predict(self, pairs: Pairs) -> Tensor:
        """The best box, as shares of the image, and then its chance."""
        logits, boxes = self._candidates(pairs)
        chance, best = logits.softmax(dim=-1).max(dim=-1, keepdim=True)
        return torch.cat([boxes.gather(1, best[..., None].expand(-1, -1, 4))[:, 0], chance], dim=-1)

    def loss(self, reading: Reading) -> Outcome:
        pairs, wanted = reading.clean, reading.batch.targets[:, None]
        logits, boxes = self._candidates(pairs)
        proposed = pairs.boxes[pairs.image_index]
        shared = overlaps(proposed, wanted)[..., 0]
        ious = shared / (areas(proposed) + areas(wanted) - shared)
        # A detector may find one thing twice, or not at all.
        right = ious >= ious.amax(dim=1, keepdim=True).clamp(max=LEAST_IOU)
        missed = -logits.log_softmax(dim=1).masked_fill(~right, IMPOSSIBLE).logsumexp(dim=1)
        errors = ((boxes - wanted).abs().sum(dim=-1) * F.normalize(right.float(), p=1)).sum(dim=1)
        return Outcome((missed + BOX_WEIGHT * errors).mean(), logits)

    def _candidates(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        states, boxes = pairs.fused_images.states, pairs.boxes[pairs.image_index]
        logits = self.score(states)[..., 0].float().masked_fill(areas(boxes) <= 0, IMPOSSIBLE)
        return logits, boxes + 0.1 * self.moves(states).float()
