"""One pass of a network over a batch, with the corrupted versions that its objectives ask for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, cast

import torch
from torch import Tensor

from vlops.core.recipes import Masking
from vlops.modeling.corruption import Vocabulary, choose_regions, mask_tokens, same_tags, swap_half
from vlops.modeling.embedders import Sight
from vlops.modeling.network import Network, Wired
from vlops.modeling.pairs import Pairs, boxes_of_tokens
from vlops.modeling.stack import ABSENT, Stream
from vlops.modeling.writing import Writing


@dataclass(frozen=True)
class Things:
    """What each row should find, as (rows, things, …)."""

    # Left, top, right and bottom, as shares of the image.
    boxes: Tensor
    # The share that each token has in naming it, or 1 for each of its labels.
    names: Tensor
    real: Tensor
    # The share of each cell of a square that it covers, if masks are learned.
    masks: Tensor


@dataclass(frozen=True)
class Batch:
    """Records of one task, as rows that each pair a text with an image. An image is here once.

    In a task with no images or no texts, `features` or `ids` is empty.
    """

    features: Tensor
    image_index: Tensor
    ids: Tensor
    mask: Tensor
    # The number of each token's word, and -1 for padding and special tokens.
    words: Tensor
    # (rows, images): whether the text was written for the image, by this record or another.
    positive: Tensor
    # (rows, 2): numbers that tell each row's image and text from those of other batches.
    owners: Tensor
    # For each record: the credit of each label or choice, or a box. And which are not padding.
    targets: Tensor
    offered: Tensor
    # Of a frozen CLIP or SigLIP checkpoint.
    text_features: Tensor | None = None
    things: Things | None = None
    # For a writer: each token's segment, and whether it is one that is written.
    segments: Tensor | None = None
    written: Tensor | None = None

    def to(self, device: torch.device) -> Batch:
        return _each(self, lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self) -> Batch:
        """A GPU can copy this while it computes."""
        return _each(self, Tensor.pin_memory)


def _each(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Batch | Things):
        return replace(value, **{name: _each(part, change) for name, part in vars(value).items()})
    return None if value is None else change(value)


@dataclass(frozen=True)
class Keys:
    """A teacher's embeddings of some rows, and the rows' `owners`."""

    images: Tensor
    texts: Tensor
    owners: Tensor


@dataclass
class Lesson:
    """One step's work. All of its passes, a teacher's too, meet the same corruptions."""

    batch: Batch
    weights: Mapping[Any, float]
    masking: Masking = field(default_factory=Masking)
    # From a teacher: its share of the targets, this batch's keys followed by older ones, and its
    # logits for the masked tokens.
    distillation: float = 0
    keys: Keys | None = None
    language: Tensor | None = None
    # Numbers the calls of all the passes, so that each can be seeded apart.
    calls: Iterator[int] = field(default_factory=count)
    _drawn: dict[str, Any] = field(default_factory=dict)

    def once[T](self, name: str, draw: Callable[[], T]) -> T:
        if name not in self._drawn:
            self._drawn[name] = draw()
        return self._drawn[name]


# Adds an adversary's noise to the "text" or "image" inputs.
Push = Callable[[str, Tensor], Tensor]


@dataclass
class Reading[N: Network]:
    network: N
    lesson: Lesson
    push: Push | None = None
    # What two objectives both need, by its name.
    shared: dict[str, Any] = field(default_factory=dict)

    @property
    def batch(self) -> Batch:
        return self.lesson.batch

    @cached_property
    def sight(self) -> Sight:
        if not self.batch.features.numel():
            return Sight(self.batch.features, self.batch.features)
        return self.network.sight(self.network.look(self.batch.features))

    @cached_property
    def classes(self) -> Tensor:
        if self.sight.classes is not None:
            return self.sight.classes
        codes = cast(Wired, self.network).codes
        assert codes
        return codes(self.sight.features)

    @cached_property
    def clean(self) -> Pairs[N]:
        return self._pairs(self._images, self._texts)

    @cached_property
    def swapped(self) -> Pairs[N]:
        """Half of the texts have the wrong image."""
        batch = self.batch
        index = self.lesson.once("swap", lambda: swap_half(batch.image_index, batch.positive))
        return replace(self.clean, image_index=index)

    def with_masked_text(self, vocabulary: Vocabulary) -> tuple[Pairs[N], Tensor]:
        batch, unit = self.batch, self.lesson.masking.text
        ids, chosen = self.lesson.once(
            "text", lambda: mask_tokens(batch.ids, batch.words, vocabulary, unit)
        )
        return self.with_text(ids), chosen

    def with_text(self, ids: Tensor) -> Pairs[N]:
        return self._pairs(self._images, self._encode_texts(ids))

    def with_image_for_each_text(self, sight: Sight) -> Pairs[N]:
        pairs = self._pairs(self._encode_images(sight), self._texts)
        rows = torch.arange(len(sight.features), device=sight.features.device)
        return replace(pairs, image_index=rows)

    @cached_property
    def with_masked_image(self) -> tuple[Pairs[N], Tensor]:
        """And which of each image's regions are hidden. Their boxes stay."""
        sight, unit = self.sight, self.lesson.masking.image
        chosen = self.lesson.once("image", lambda: choose_regions(sight.boxes, self.classes, unit))
        stand_in = cast(Wired, self.network).hidden_region
        features = torch.where(chosen[..., None], stand_in, sight.features)
        images = self._encode_images(replace(sight, features=features))
        return self._pairs(images, self._texts), chosen

    def with_swapped_tags(self) -> tuple[Pairs[N], Tensor]:
        """And for each image, whether its tags are its own."""
        own = torch.arange(len(self.classes), device=self.classes.device)
        sources = self.lesson.once("tags", lambda: swap_half(own, same_tags(self.classes)))
        images = self._encode_images(replace(self.sight, classes=self.classes[sources]))
        return self._pairs(images, self._texts), sources == own

    @cached_property
    def _images(self) -> Stream:
        return self._encode_images(self.sight)

    @cached_property
    def _texts(self) -> Stream:
        return self._encode_texts(self.batch.ids)

    def _encode_images(self, sight: Sight) -> Stream:
        if not sight.features.numel():
            return ABSENT
        features = self.push("image", sight.features) if self.push else sight.features
        return self.network.encode_images(replace(sight, features=features))

    def _encode_texts(self, ids: Tensor) -> Stream:
        if not ids.numel():
            return ABSENT
        stored, mask = self.batch.text_features, self.batch.mask
        words = self.network.read(ids, mask) if stored is None else stored.float()
        if self.batch.segments is not None:
            words = words + cast(Writing, self.network).segments(self.batch.segments)
        return self.network.encode_texts(self.push("text", words) if self.push else words, mask)

    def _pairs(self, images: Stream, texts: Stream) -> Pairs[N]:
        boxes = self.sight.boxes if images is ABSENT else boxes_of_tokens(self.sight.boxes, images)
        return Pairs(self.network, images, boxes, texts, self.batch.image_index)
