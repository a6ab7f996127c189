"""Objectives: each is a head, a loss and, if it is served, a prediction rule."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.corruption import Vocabulary, hard_negatives, mask_tokens
from vlops.modeling.stack import Stream, mlp
from vlops.modeling.towers import Towers

# From cosines to logits, for whole texts and for words. Those of words vary less.
SCALES = (25.0, 40.0)
MAX_SCALE = 100


@dataclass(frozen=True)
class Batch:
    """Records of one task. Each distinct image is here once, and records point at theirs."""

    features: Tensor
    image_index: Tensor
    ids: Tensor
    mask: Tensor
    # False for padding and special tokens.
    words: Tensor
    # (records, images): whether the text was written for the image, by this record or another.
    positive: Tensor
    # (records, labels): the credit that each label earns.
    targets: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))


@dataclass
class Pairs:
    """Texts, each paired with an image. Objectives share what any of them computes here."""

    network: Towers
    images: Stream
    texts: Stream
    image_index: Tensor

    @cached_property
    def all_cosines(self) -> list[Tensor]:
        """(texts, images) at each level that the towers are compared at."""
        return self.network.compare(self.texts, self.images, None)

    @cached_property
    def fused(self) -> Stream:
        return self.network.fuse(self.texts, self.images, self.image_index)


class Objective(nn.Module):
    def loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        raise NotImplementedError

    def predict(self, pairs: Pairs) -> Tensor:
        raise NotImplementedError


class Contrastive(Objective):
    def __init__(self) -> None:
        super().__init__()
        self.log_scales = nn.Parameter(torch.tensor(SCALES).log())

    def loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        levels = zip(self.log_scales.exp().clamp(max=MAX_SCALE), pairs.all_cosines, strict=False)
        losses = [contrastive_loss(scale * cosines, batch.positive) for scale, cosines in levels]
        return torch.stack(losses).mean()


class Matching(Objective):
    """Whether a text describes an image.

    The head corrects the towers' logit rather than replacing it, so that re-ranking starts out no
    worse than the shortlist.
    """

    # The towers' usual logit for a hard pair, which stands for even odds.
    centre: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head = mlp(width, width, 1)
        self.register_buffer("centre", torch.zeros(()))

    def predict(self, pairs: Pairs) -> Tensor:
        cosines = pairs.network.compare(pairs.texts, pairs.images, pairs.image_index)
        return self._corrected(_tower_logits(cosines)[:, 0], pairs.fused)

    def loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        logits, own_images = _tower_logits(pairs.all_cosines).detach(), batch.image_index
        texts_a, wrong_images = hard_negatives(logits, batch.positive)
        texts_b, wrong_texts = hard_negatives(logits.T[own_images], batch.positive.T[own_images])
        own_texts = torch.arange(len(own_images), device=own_images.device)
        texts = torch.cat([own_texts, texts_a, wrong_texts])
        images = torch.cat([own_images, wrong_images, own_images[texts_b]])
        if self.training:
            self.centre.lerp_(logits[texts, images].mean(), 0.5)
        fused = pairs.network.fuse(pairs.texts.select(texts), pairs.images, images)
        return F.binary_cross_entropy_with_logits(
            self._corrected(logits[texts, images], fused), batch.positive[texts, images].float()
        )

    def _corrected(self, tower_logits: Tensor, fused: Stream) -> Tensor:
        return tower_logits - self.centre + self.head(fused.mean())[:, 0].float()


class MaskedLanguage(Objective):
    def __init__(self, width: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(vocabulary.size))

    def loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        network = pairs.network
        ids, chosen = mask_tokens(batch.ids, batch.words, self.vocabulary)
        fused = network.fuse(network.encode_texts(ids, batch.mask), pairs.images, batch.image_index)
        words = network.text_embedder.words.weight[: self.vocabulary.size]
        logits = F.linear(self.head(fused.states[chosen]), words, self.bias)
        total = F.cross_entropy(logits.float(), batch.ids[chosen], reduction="sum")
        return total / max(1, len(logits))


class Answering(Objective):
    """Chooses among labels. Its softmax is the confidence that a response gives."""

    def __init__(self, width: int, labels: int) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.LayerNorm(2 * width))
        self.labels = nn.Linear(2 * width, labels)

    def predict(self, pairs: Pairs) -> Tensor:
        return self.labels(self.head(pairs.fused.mean())).float()

    def loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        # A record whose answers are all outside the labels has nothing to teach.
        shares = F.normalize(batch.targets, p=1, dim=1)
        return F.cross_entropy(self.predict(pairs), shares)


def contrastive_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """Cross-entropy over rows and over columns, with each target spread over its positives."""
    rows, columns = (
        F.cross_entropy(scores.float(), F.normalize(right.float(), p=1, dim=1))
        for scores, right in ((logits, positive), (logits.T, positive.T))
    )
    return (rows + columns) / 2


def _tower_logits(cosines: list[Tensor]) -> Tensor:
    levels = zip(SCALES, cosines, strict=False)
    return torch.stack([scale * level.float() for scale, level in levels]).mean(dim=0)
