"""Texts paired with images: all that a head reads, in training and in the bundle."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from vlops.modeling.fusion import Fused
from vlops.modeling.network import Network
from vlops.modeling.stack import Stream


@dataclass
class Pairs[N: Network]:
    """Each text with the image that `image_index` names. Heads share what is computed here."""

    network: N
    images: Stream
    # Of each of the images' tokens. Those of padding and tags are empty.
    boxes: Tensor
    texts: Stream
    image_index: Tensor

    @cached_property
    def image_embeddings(self) -> Tensor:
        return self.network.embed_images(self.images)

    @cached_property
    def text_embeddings(self) -> Tensor:
        return self.network.embed_texts(self.texts)

    @cached_property
    def all_cosines(self) -> list[Tensor]:
        """(texts, images) for whole texts, and then for their words if those are compared too."""
        return [cosines_of(self.text_embeddings, self.image_embeddings), *self._by_words(None)]

    @cached_property
    def own_cosines(self) -> list[Tensor]:
        """The same, as (texts, 1), for each text's own image."""
        products = self.text_embeddings * self.image_embeddings[self.image_index]
        return [products.sum(dim=-1, keepdim=True), *self._by_words(self.image_index)]

    @cached_property
    def fused(self) -> Fused:
        return self.network.fuse(self.texts, self.images, self.image_index)

    @property
    def fused_images(self) -> Stream:
        assert self.fused.images, "The towers wiring has none."
        return self.fused.images

    @property
    def queries(self) -> Tensor:
        assert self.fused.queries is not None
        return self.fused.queries

    @cached_property
    def pooled(self) -> Tensor:
        if self.fused.queries is not None:
            # Of a text, little would otherwise get through a decoder that began as a detector's.
            return self.fused.queries[:, -1, 0] + self.fused.texts.mean()
        pooling, texts = self.network.architecture.pooling, self.fused.texts
        if pooling == "product":
            return texts.states[:, 0] * self.fused_images.states[:, 0]
        return texts.mean() if pooling == "mean" else texts.states[:, 0]

    def rematched(self, texts: Tensor, images: Tensor) -> Self:
        return replace(self, texts=self.texts.select(texts), image_index=images)

    def tower_logits(self, cosines: list[Tensor]) -> Tensor:
        levels = zip(self.network.scales, cosines, strict=False)
        return torch.stack([scale * level.float() for scale, level in levels]).mean(dim=0)

    def _by_words(self, image_index: Tensor | None) -> list[Tensor]:
        if not self.network.word_alignment:
            return []
        return [self.network.align_words(self.texts, self.images, image_index)]


def cosines_of(units: Tensor, others: Tensor) -> Tensor:
    """Of each row with each other. In bf16, a scale of 100 would move their logits by up to 0.4."""
    with torch.autocast(units.device.type, enabled=False):
        return units @ others.T


def boxes_of_tokens(boxes: Tensor, images: Stream) -> Tensor:
    return F.pad(boxes, (0, 0, 0, images.states.shape[1] - boxes.shape[1]))
