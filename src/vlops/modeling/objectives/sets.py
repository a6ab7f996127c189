"""Matching queries to things, and the losses on the matches. Every decoder layer has its own."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from vlops.modeling.encoders.detector import areas, corners, overlaps
from vlops.modeling.objectives.base import IMPOSSIBLE

L1_WEIGHT, GIOU_WEIGHT = 5, 2
# Of a query that has found nothing.
NOTHING_WEIGHT = 0.1


class Matches(NamedTuple):
    rows: Tensor
    layers: Tensor
    queries: Tensor
    things: Tensor

    def of_queries(self, values: Tensor) -> Tensor:
        return values[self.rows, self.layers, self.queries]

    def of_things(self, values: Tensor) -> Tensor:
        return values[self.rows, self.things]


@torch.no_grad()
def match(
    logits: Tensor, boxes: Tensor, names: Tensor, wanted: Tensor, real: Tensor, helpers: int = 1
) -> Matches:
    """`logits` and centred `boxes` are (rows, layers, queries, …), and the rest (rows, things, …).

    The last logit stands for nothing, and has no column in `names`. In every layer but the last,
    each thing is matched with `helpers` queries.
    """
    chances = logits.softmax(dim=-1)[..., :-1].flatten(1, 2)
    boxes = boxes.flatten(1, 2)
    costs = (
        L1_WEIGHT * torch.cdist(boxes, centred(wanted), p=1)
        - GIOU_WEIGHT * generalized_iou(corners(boxes), wanted)
        - chances @ names.transpose(1, 2)
    )
    # A run that diverges is reported by its loss.
    tables = costs.nan_to_num().unflatten(1, logits.shape[1:3]).cpu().numpy()
    found = [
        (row, layer, query, thing % count)
        for row, count in enumerate(real.sum(dim=1).tolist())
        for layer, table in enumerate(tables[row])
        for copies in [helpers if layer < logits.shape[1] - 1 else 1]
        for query, thing in np.transpose(linear_sum_assignment(np.tile(table[:, :count], copies)))
    ]
    return Matches(*torch.from_numpy(np.array(found, np.int64).reshape(-1, 4).T).to(logits.device))


def box_loss(boxes: Tensor, wanted: Tensor, matches: Matches) -> Tensor:
    """Summed over the matches."""
    found, wanted = matches.of_queries(boxes), matches.of_things(wanted)
    misses = 1 - generalized_iou(corners(found)[:, None], wanted[:, None])
    return L1_WEIGHT * (found - centred(wanted)).abs().sum() + GIOU_WEIGHT * misses.sum()


def name_loss(logits: Tensor, names: Tensor, matches: Matches) -> tuple[Tensor, float]:
    """The weighted sum of all queries' cross-entropies, and the sum of the weights in a layer."""
    log_chances = logits.log_softmax(dim=-1)
    own, nothing = matches.of_queries(log_chances), log_chances[..., -1]
    named = (own[:, :-1] * matches.of_things(names)).sum()
    weights = NOTHING_WEIGHT * (nothing.numel() - len(own)) + len(own)
    total = -named - NOTHING_WEIGHT * (nothing.sum() - own[:, -1].sum())
    return total, weights / logits.shape[1]


def alignment_loss(likeness: Tensor, mask: Tensor, names: Tensor, matches: Matches) -> Tensor:
    """Summed. `likeness` is (rows, layers, queries, tokens), and `mask` says which are real."""
    positive = torch.zeros_like(likeness)
    positive[matches[:3]] = (matches.of_things(names) > 0).to(likeness.dtype)
    likeness = likeness.masked_fill(~mask[:, None, None], IMPOSSIBLE)
    halves = (
        -(likeness.log_softmax(dim) * F.normalize(positive, p=1, dim=dim)).sum() for dim in (2, 3)
    )
    return torch.stack(list(halves)).mean()


def generalized_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Of each of (…, n, 4) boxes with each of (…, m, 4) others."""
    shared = overlaps(boxes, others)
    boxes, others = boxes[..., :, None, :], others[..., None, :, :]
    union = (areas(boxes) + areas(others) - shared).clamp(min=1e-9)
    sides = boxes[..., 2:].maximum(others[..., 2:]) - boxes[..., :2].minimum(others[..., :2])
    hull = (sides[..., 0] * sides[..., 1]).clamp(min=1e-9)
    return shared / union - (hull - union) / hull


def centred(boxes: Tensor) -> Tensor:
    starts, ends = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(starts + ends) / 2, ends - starts], dim=-1)
