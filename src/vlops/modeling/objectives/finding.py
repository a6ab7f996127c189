"""Objectives in which each query finds one thing: by the words that name it, or by its class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.encoders.detector import corners
from vlops.modeling.objectives.base import IMPOSSIBLE, Head, Outcome
from vlops.modeling.objectives.sets import Matches, alignment_loss, box_loss, match, name_loss
from vlops.modeling.pairs import Pairs
from vlops.modeling.querying import Querying
from vlops.modeling.reading import Reading, Things
from vlops.tasks.base import label_key
from vlops.tasks.detection import ATTRIBUTE

TEMPERATURE = 0.07
# If cells are the queries, several learn each thing below the last layer, which is much quicker.
CELLS_PER_THING = 4


class Grounding(Head):
    """Its weights are the network's, so that all the tasks that ground words teach one another."""

    def __init__(self, network: Querying) -> None:
        super().__init__()

    def predict(self, pairs: Pairs[Querying]) -> Tensor:
        """For each query, its box and its chance of being each token's, up to the longest text."""
        boxes, chances = self._found(pairs)
        longest = pairs.network.architecture.text.max_tokens
        return torch.cat([boxes, F.pad(chances, (0, longest))[..., :longest]], dim=-1)

    def loss(self, reading: Reading[Querying]) -> Outcome:
        return self._matched_loss(reading)[0]

    def _found(self, pairs: Pairs[Querying]) -> tuple[Tensor, Tensor]:
        boxes, logits, _ = _ground(pairs, pairs.queries[:, -1:])
        return corners(boxes[:, 0]), logits[:, 0].softmax(dim=-1)[..., :-1]

    def _matched_loss(self, reading: Reading[Querying]) -> tuple[Outcome, Matches]:
        things, pairs = things_in(reading), reading.clean
        boxes, logits, likeness = _ground(pairs, pairs.queries)
        helpers = 1 if reading.network.things else CELLS_PER_THING
        matches = match(logits, boxes, things.names, things.boxes, things.real, helpers)
        total = (
            name_loss(logits, things.names, matches)[0]
            + box_loss(boxes, things.boxes, matches)
            + alignment_loss(likeness, reading.batch.mask, things.names, matches)
        )
        return Outcome(total / count_of(things), logits[:, -1].flatten(0, 1)), matches


class Pointing(Grounding):
    def predict(self, pairs: Pairs[Querying]) -> Tensor:
        """The box of the query that is least likely to have found nothing, and then its chance."""
        return self._best(*self._found(pairs))

    def _best(self, boxes: Tensor, chances: Tensor) -> Tensor:
        chance, best = chances.sum(dim=-1).clamp(max=1).max(dim=-1, keepdim=True)
        return torch.cat([boxes.gather(1, best[..., None].expand(-1, -1, 4))[:, 0], chance], dim=-1)


class Detecting(Head):
    """An attribute is judged from the query together with its class's own weights."""

    labelled = True
    is_class: Tensor

    def __init__(self, network: Querying, labels: Sequence[str]) -> None:
        super().__init__()
        width = network.width
        self.labels, self.nothing = nn.Linear(width, len(labels)), nn.Linear(width, 1)
        is_class = [not label.startswith(ATTRIBUTE) for label in labels]
        self.register_buffer("is_class", torch.tensor(is_class), persistent=False)
        self.has_attributes = not all(is_class)
        self.describe = nn.Sequential(nn.Linear(2 * width, width), nn.GELU())
        if known := network.start_classes:
            self.nothing.weight.data[0], self.nothing.bias.data[0] = known[None]
            for row, key in enumerate(map(label_key, labels)):
                if key in known:
                    self.labels.weight.data[row], self.labels.bias.data[row] = known[key]

    def predict(self, pairs: Pairs[Querying]) -> Tensor:
        """For each query, its box and its chance of each label."""
        queries = pairs.queries[:, -1]
        chances = self._classes(queries).softmax(dim=-1)[..., :-1]
        if self.has_attributes:
            attributes = self._attributes(queries, chances.argmax(dim=-1)).sigmoid()
            chances = torch.where(self.is_class, chances, attributes)
        return torch.cat([corners(pairs.network.locate(queries)), chances], dim=-1)

    def loss(self, reading: Reading[Querying]) -> Outcome:
        things, queries = things_in(reading), reading.clean.queries
        boxes, logits = reading.network.locate(queries), self._classes(queries)
        classes = things.names * self.is_class
        matches = match(logits, boxes, classes, things.boxes, things.real)
        named, weights = name_loss(logits, classes, matches)
        total = box_loss(boxes, things.boxes, matches)
        if self.has_attributes:
            wanted = matches.of_things(things.names) * ~self.is_class
            own = matches.of_things(classes).argmax(dim=-1)
            found = self._attributes(matches.of_queries(queries), own)
            errors = F.binary_cross_entropy_with_logits(found, wanted, reduction="none")
            # A thing with no attributes may only not have been described.
            total = total + (errors * (wanted.any(dim=1, keepdim=True) & ~self.is_class)).sum()
        return Outcome(named / weights + total / count_of(things), logits[:, -1].flatten(0, 1))

    def _classes(self, queries: Tensor) -> Tensor:
        classes = self.labels(queries).float().masked_fill(~self.is_class, IMPOSSIBLE)
        return torch.cat([classes, self.nothing(queries).float()], dim=-1)

    def _attributes(self, queries: Tensor, classes: Tensor) -> Tensor:
        both = torch.cat([queries, F.embedding(classes, self.labels.weight.detach())], dim=-1)
        return self.labels(self.describe(both)).float()


def things_in(reading: Reading[Querying]) -> Things:
    assert reading.batch.things
    return reading.batch.things


def count_of(things: Things) -> Tensor:
    return things.real.sum().clamp(min=1)


def _ground(pairs: Pairs[Querying], queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centred boxes; logits for each token and then for nothing; and likeness to each token."""
    network, texts = pairs.network, pairs.fused.texts
    units = F.normalize(network.align_queries(queries).float(), dim=-1)
    tokens = F.normalize(network.align_tokens(texts.states).float(), dim=-1)
    likeness = (units @ tokens[:, None].transpose(2, 3)).float() / TEMPERATURE
    places = network.token_logits(queries).float()
    # Telling a word by its place takes long training, and telling it by likeness does not.
    named = places[..., : tokens.shape[1]] if network.things else likeness
    named = named.masked_fill(~texts.real[:, None, None], IMPOSSIBLE)
    return network.locate(queries), torch.cat([named, places[..., -1:]], dim=-1), likeness
