"""The mask head. It runs only on the queries that are matched, or kept."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.encoders.detector import corners
from vlops.modeling.objectives.base import IMPOSSIBLE, Outcome
from vlops.modeling.objectives.finding import Pointing, count_of, things_in
from vlops.modeling.objectives.sets import Matches
from vlops.modeling.pairs import Pairs
from vlops.modeling.querying import Querying
from vlops.modeling.reading import Reading

MAPS = 8
# Masks are learned and served as squares of this side.
SIDE = 64
KEPT_ABOVE, MOST_KEPT = 0.7, 8
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2


class Segmenting(Pointing):
    """A backbone's finer maps are not stored. Each stage reads where it is in the box instead."""

    def __init__(self, network: Querying) -> None:
        super().__init__(network)
        width, self.cells = network.width, network.side
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)
        self.sides = [self.cells, *(max(self.cells, SIDE >> n) for n in (3, 2, 1, 0))]
        widths = [network.architecture.width + MAPS + width, 64, 64, 32, 16, 8]
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a + 4, b, 3, padding=1), nn.GroupNorm(4, b), nn.ReLU())
            for a, b in pairwise(widths)
        )
        self.output = nn.Conv2d(widths[-1], 1, 3, padding=1)

    def predict(self, pairs: Pairs[Querying]) -> Tensor:
        """The best box and its chance, and then the logits of the union of the kept masks."""
        boxes, chances = self._found(pairs)
        confidences, best = chances.sum(dim=-1).topk(min(MOST_KEPT, boxes.shape[1]), dim=1)
        is_first = torch.arange(best.shape[1], device=best.device) == 0
        rows, ranks = ((confidences > KEPT_ABOVE) | is_first).nonzero(as_tuple=True)
        torch._check(rows.shape[0] > 0)
        logits = self._masks(pairs, rows, best[rows, ranks]).flatten(1)
        slots = logits.new_full((*best.shape, logits.shape[1]), IMPOSSIBLE)
        union = slots.index_put((rows, ranks), logits).amax(dim=1)
        return torch.cat([self._best(boxes, chances), union], dim=-1)

    def loss(self, reading: Reading[Querying]) -> Outcome:
        (loss, logits), matches = self._matched_loss(reading)
        in_last = (matches.layers == reading.clean.queries.shape[1] - 1).nonzero()[:, 0]
        last, things = Matches(*(part[in_last] for part in matches)), things_in(reading)
        masks = self._masks(reading.clean, last.rows, last.queries)
        errors = mask_loss(masks, last.of_things(things.masks))
        return Outcome(loss + errors / count_of(things), logits)

    def _masks(self, pairs: Pairs[Querying], rows: Tensor, queries: Tensor) -> Tensor:
        """To this head, the detector is frozen."""
        network, states = pairs.network, pairs.queries[:, -1].detach()
        boxes, states = network.locate(states)[rows, queries].detach(), states[rows, queries]
        keys = self.key(pairs.fused_images.states.detach())[rows].unflatten(-1, (MAPS, -1))
        scores = (keys * self.query(states).unflatten(-1, (MAPS, -1))[:, None]).sum(dim=-1)
        maps = (scores / keys.shape[-1] ** 0.5).flatten(1).softmax(dim=-1).view_as(scores)
        cells = pairs.images.states.detach()[pairs.image_index[rows]]
        inputs = torch.cat([cells, maps, states[:, None].expand(-1, cells.shape[1], -1)], dim=-1)
        planes = inputs.transpose(1, 2).unflatten(2, (self.cells, self.cells))
        for side, stage in zip(self.sides, self.stages, strict=True):
            planes = F.interpolate(planes, (side, side), mode="bilinear")
            planes = stage(torch.cat([planes, _places_in(boxes, side)], dim=1))
        return self.output(planes)[:, 0].float()


def mask_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """The focal and Dice losses, summed over masks."""
    logits, wanted = F.interpolate(logits[:, None], wanted.shape[1:]).flatten(1), wanted.flatten(1)
    chances = logits.sigmoid()
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    missed = chances * (1 - wanted) + (1 - chances) * wanted
    weights = FOCAL_ALPHA * wanted + (1 - FOCAL_ALPHA) * (1 - wanted)
    dice = 1 - (2 * (chances * wanted).sum(1) + 1) / (chances.sum(1) + wanted.sum(1) + 1)
    return (weights * missed**FOCAL_GAMMA * errors).mean(dim=1).sum() + dice.sum()


def _places_in(boxes: Tensor, side: int) -> Tensor:
    """Four planes for each centred box: how far inside each of its sides a point lies."""
    points = (torch.arange(side, device=boxes.device) + 0.5) / side
    grid = torch.stack(torch.meshgrid(points, points, indexing="xy"))
    edges, sizes = corners(boxes)[..., None, None], boxes[:, 2:, None, None].clamp(min=1e-3)
    shares = torch.cat([(grid - edges[:, :2]) / sizes, (edges[:, 2:] - grid) / sizes], dim=1)
    return (3 * shares).tanh()
