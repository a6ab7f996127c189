"""The network that every recipe wires: a tower for each modality, and fusion above the two."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.architecture import Architecture
from vlops.modeling.bert import Bert
from vlops.modeling.corruption import Vocabulary
from vlops.modeling.embedders import (
    GridEmbedder,
    RegionEmbedder,
    Sight,
    TagEmbedder,
    TokenEmbedder,
    VisualCodes,
)
from vlops.modeling.encoders.backbones import ImageEncoder, cell_boxes
from vlops.modeling.fusion import Fused, Joint, make_fusion
from vlops.modeling.stack import Packing, Shape, Stack, Stream, freeze, mlp

# From cosines to logits, for whole texts and for words. Those of words vary less.
SCALES = (25.0, 40.0)
MAX_SCALE = 100.0
MASK_TOKENS = ("[MASK]", "<mask>")


class Network(nn.Module):
    """Images go through `look`, `sight` and `encode_images`; texts `read` and `encode_texts`."""

    width: int
    embedding_width = 0
    scales = SCALES
    # The cosine that stands for even odds of a match, before any training.
    even_cosine = 0.0
    word_alignment: WordAlignment | None
    cells: Tensor

    def __init__(self, architecture: Architecture, encoder: ImageEncoder) -> None:
        super().__init__()
        self.architecture = architecture
        self.tokens, self.feature_width = encoder.tokens, encoder.width
        # A frozen backbone is no part of training, which is given its stored features.
        self.backbone = nn.Identity() if architecture.vision.frozen else encoder
        self._pretrained: list[nn.Module] = [self.backbone] * architecture.vision.pretrained
        self.register_buffer("cells", cell_boxes(encoder.tokens), persistent=False)

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        for module in self._pretrained:
            yield from module.parameters()

    def for_head(self, head: str) -> Self:
        """The network as one head uses it."""
        return self

    def by_rows(self, whole: Tensor, compute: Callable[[Any], Tensor]) -> Tensor:
        """`compute` is given rows of `whole`. Where a batch is split, it gets a few at a time."""
        return compute(slice(None))

    def look(self, stored: Tensor) -> Tensor:
        return self.backbone(stored).float()

    def sight(self, looked: Tensor) -> Sight:
        return Sight(looked, self.cells.expand(looked.shape[0], -1, -1))

    def read(self, ids: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError

    def encode_images(self, sight: Sight) -> Stream:
        raise NotImplementedError

    def encode_texts(self, words: Tensor, mask: Tensor) -> Stream:
        raise NotImplementedError

    def embed_images(self, images: Stream) -> Tensor:
        raise NotImplementedError

    def embed_texts(self, texts: Stream) -> Tensor:
        raise NotImplementedError

    def align_words(self, texts: Stream, images: Stream, image_index: Tensor | None) -> Tensor:
        assert self.word_alignment
        return self.word_alignment(texts, images, image_index)

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        """Each text, joined with the image that `image_index` pairs it with."""
        raise NotImplementedError

    def _add_text_tower(self, bert: Bert | None, tokenizer: Tokenizer, shape: Shape) -> None:
        """`shape` is for a tower that does not start from BERT."""
        text = self.architecture.text
        self.text_embedder = (
            bert.embedder(text.max_tokens)
            if bert
            else TokenEmbedder(tokenizer.get_vocab_size(), text.max_tokens, shape)
        )
        self.text_stack = Stack(bert.shape if bert else shape, text.layers)
        if bert:
            self._pretrained += [self.text_embedder, *bert.fill(self.text_stack)]
        if text.frozen_layers:
            freeze(self.text_embedder)
            freeze(self.text_stack.blocks[: text.frozen_layers])


class Wired(Network):
    """Built from the shared blocks."""

    def __init__(
        self,
        architecture: Architecture,
        encoder: ImageEncoder,
        bert: Bert | None,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(architecture, encoder)
        text, source = architecture.text, bert.shape if bert else architecture
        self.width = width = source.width
        mask = next(id for id in map(tokenizer.token_to_id, MASK_TOKENS) if id is not None)
        self.vocabulary = Vocabulary(tokenizer.get_vocab_size(), mask)
        shape = Shape(width, source.heads, architecture.expansion * width, architecture.dropout)

        features = (encoder.width, shape, architecture.feature_dropout)
        self.image_embedder = (
            RegionEmbedder(*features)
            if architecture.vision.regions
            else GridEmbedder(encoder.tokens, *features)
        )
        self.image_stack = Stack(shape, architecture.image_layers)
        self._add_text_tower(bert, tokenizer, shape)
        # Fusion starts from the layers of BERT that the text tower left, if there are enough.
        if bert and text.layers + architecture.fusion_layers <= bert.layers:
            self.fusion = make_fusion(architecture, bert.shape)
            self._pretrained += bert.fill(self.fusion, text.layers)
        else:
            self.fusion = make_fusion(architecture, shape)

        self.embedding_width = architecture.embedding_width
        self.image_projection = mlp(2 * width, 2 * width, self.embedding_width)
        self.text_projection = mlp(width, 2 * width, self.embedding_width)
        word_width = architecture.word_width
        self.word_alignment = WordAlignment(width, word_width) if word_width else None

        self.classes = encoder.classes or [str(n) for n in range(1 + architecture.visual_codes)]
        self.codes = None if encoder.classes else VisualCodes(encoder.width, len(self.classes) - 1)
        self.tag_embedder = None
        if architecture.tags:
            names = tokenizer.encode_batch(list(self.classes), add_special_tokens=False)
            self.tag_embedder = TagEmbedder([name.ids for name in names], shape)
        if architecture.wiring != "towers":
            # What stands in for a masked region's features.
            self.hidden_region = nn.Parameter(torch.zeros(encoder.width))

    def sight(self, looked: Tensor) -> Sight:
        if self.codes:
            classes = self.codes(looked) if self.tag_embedder else None
            return Sight(looked, super().sight(looked).boxes, classes)
        features, boxes, classes = looked.split([self.feature_width, 4, len(self.classes)], dim=-1)
        return Sight(features, boxes, classes, (boxes.sum(dim=-1) + classes.sum(dim=-1)) > 0)

    def read(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.text_embedder.words(ids)

    def encode_images(self, sight: Sight) -> Stream:
        stream = self.image_embedder(sight)
        if self.tag_embedder:
            stream = stream.followed_by(self.tag_embedder(sight.classes, self.text_embedder.words))
        return self.image_stack(stream)

    def encode_texts(self, words: Tensor, mask: Tensor) -> Stream:
        return self.text_stack(self.text_embedder(words, mask))

    def embed_images(self, images: Stream) -> Tensor:
        images = self._alone(images, is_image=True)
        pooled = torch.cat([images.states[:, 0], images.mean()], dim=-1)
        return F.normalize(self.image_projection(pooled).float(), dim=-1)

    def embed_texts(self, texts: Stream) -> Tensor:
        pooled = self._alone(texts, is_image=False).mean()
        return F.normalize(self.text_projection(pooled).float(), dim=-1)

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        return self.fusion.join(texts, images, image_index)

    def _alone(self, stream: Stream, is_image: bool) -> Stream:
        """With no tower below it, a joint stack reads each modality alone to embed it."""
        if isinstance(self.fusion, Joint) and not self.text_stack.blocks:
            return self.fusion.alone(stream, is_image)
        return stream


class WordAlignment(nn.Module):
    """Late interaction (Yao et al. 2021): the mean cosine of each word with its nearest cell."""

    def __init__(self, width: int, word_width: int) -> None:
        super().__init__()
        self.cells, self.words = nn.Linear(width, word_width), nn.Linear(width, word_width)
        self.importance = nn.Linear(width, 1)

    def forward(self, texts: Stream, images: Stream, image_index: Tensor | None) -> Tensor:
        """The score of each text with the image that `image_index` names, or with every image."""
        cells = F.normalize(self.cells(images.states).float(), dim=-1)
        if images.mask is not None:
            # Padding becomes a copy of the first cell, which changes no maximum.
            cells = torch.where(images.mask[..., None], cells, cells[:, :1])
        words = F.normalize(self.words(texts.states).float(), dim=-1)
        weights = self.importance(texts.states).float().sigmoid() * texts.real[..., None]
        if image_index is None:
            packing = Packing(texts.mask)
            cosines = packing.pack(words) @ cells.flatten(0, 1).T
            nearest = packing.unpack(cosines.unflatten(1, cells.shape[:2]).max(dim=-1).values)
        else:
            nearest = (words @ cells[image_index].transpose(1, 2)).amax(dim=-1, keepdim=True)
        return (weights * nearest).sum(1) / weights.sum(1)
