"""What heads and losses have in common."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.pairs import Pairs

# For what cannot be chosen. Infinity would turn a product with a zero target into NaN.
IMPOSSIBLE = -1e4


class Outcome(NamedTuple):
    loss: Tensor
    # What was predicted, as rows of logits, if it is a distribution. An adversary needs it.
    logits: Tensor | None = None


class Head(nn.Module):
    # Whether it is made with its task's labels, and has a row for each in `self.labels`.
    labelled = False

    def predict(self, pairs: Pairs) -> Tensor:
        """What the bundle gives for each pair, if the head is served."""
        raise NotImplementedError


def yes_or_no(logits: Tensor, truth: Tensor) -> Outcome:
    loss = F.binary_cross_entropy_with_logits(logits, truth.float())
    return Outcome(loss, torch.stack([torch.zeros_like(logits), logits], dim=-1))


def spread_cross_entropy(logits: Tensor, credit: Tensor) -> Tensor:
    """Each row's target is spread over its columns by their credit. A row with none adds zero."""
    return F.cross_entropy(logits.float(), F.normalize(credit.float(), p=1, dim=1))


def transform(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.GELU(), nn.LayerNorm(outputs))
