"""Objectives that ask what was hidden. Their heads run only at the hidden positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.corruption import Vocabulary
from vlops.modeling.embedders import best_class
from vlops.modeling.network import Wired
from vlops.modeling.objectives.base import Head, Outcome, transform
from vlops.modeling.reading import Reading


class MaskedLanguage(Head):
    def __init__(self, network: Wired) -> None:
        super().__init__()
        self.vocabulary: Vocabulary = network.vocabulary
        self.head = transform(network.width, network.width)
        self.bias = nn.Parameter(torch.zeros(self.vocabulary.size))

    def loss(self, reading: Reading[Wired]) -> Outcome:
        pairs, chosen = reading.with_masked_text(self.vocabulary)
        loss, logits = self._outcome(reading, pairs.fused.texts.states, chosen)
        if (opinion := reading.lesson.language) is not None and len(logits):
            soft = F.cross_entropy(logits, opinion.softmax(dim=-1))
            loss = loss.lerp(soft, reading.lesson.distillation)
        return Outcome(loss, logits)

    def tower_loss(self, reading: Reading[Wired]) -> Outcome:
        """From the text alone."""
        pairs, chosen = reading.with_masked_text(self.vocabulary)
        return Outcome(*self._outcome(reading, pairs.texts.states, chosen))

    def _outcome(
        self, reading: Reading[Wired], states: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        words = reading.network.text_embedder.words.weight[: self.vocabulary.size]
        logits = F.linear(self.head(states[chosen]), words, self.bias).float()
        total = F.cross_entropy(logits, reading.batch.ids[chosen], reduction="sum")
        return total / max(1, len(logits)), logits


class RegionFeatures(Head):
    def __init__(self, network: Wired) -> None:
        super().__init__()
        self.head = transform(network.width, network.width)
        self.bias = nn.Parameter(torch.zeros(network.feature_width))

    def loss(self, reading: Reading[Wired]) -> Outcome:
        states, features = _hidden(reading, reading.sight.features)
        weight = reading.network.image_embedder.project.weight.T
        return Outcome(F.mse_loss(F.linear(self.head(states), weight, self.bias).float(), features))


class RegionClasses(Head):
    def __init__(self, network: Wired) -> None:
        super().__init__()
        width = network.width
        self.head = nn.Sequential(transform(width, width), nn.Linear(width, len(network.classes)))

    def loss(self, reading: Reading[Wired]) -> Outcome:
        return self._classify(*_hidden(reading, reading.classes))

    def tower_loss(self, reading: Reading[Wired]) -> Outcome:
        """From the image alone."""
        pairs, chosen = reading.with_masked_image
        states = pairs.images.states[:, : chosen.shape[1]]
        return self._classify(states[chosen], reading.classes[chosen])

    def distribution_loss(self, reading: Reading[Wired]) -> Outcome:
        """A mean over the classes too, as in UNITER's code.

        It gives no logits, since an adversary's KL term on them would dwarf it.
        """
        states, classes = _hidden(reading, reading.classes)
        logits = self.head(states).float()
        return Outcome(F.kl_div(logits.log_softmax(-1), classes, reduction="none").mean())

    def _classify(self, states: Tensor, classes: Tensor) -> Outcome:
        logits = self.head(states).float()
        return Outcome(F.cross_entropy(logits, best_class(classes)), logits)


def _hidden(reading: Reading[Wired], truth: Tensor) -> tuple[Tensor, Tensor]:
    """The fused states of the hidden regions, and the truth about them."""
    pairs, chosen = reading.with_masked_image
    chosen = chosen[pairs.image_index]
    states = pairs.fused_images.states[:, : chosen.shape[1]]
    return states[chosen], truth.detach()[pairs.image_index][chosen]
