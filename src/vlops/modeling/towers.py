"""The `towers` wiring: each modality has its own encoder, and a fusion stack joins them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.recipes import Architecture
from vlops.modeling.backbones import Backbone
from vlops.modeling.bert import Bert
from vlops.modeling.embedders import GridEmbedder, TokenEmbedder
from vlops.modeling.stack import Memory, Packing, Shape, Stack, Stream, mlp


class WordAlignment(nn.Module):
    """Late interaction (Yao et al. 2021): the mean cosine of each word with its nearest cell."""

    def __init__(self, width: int, word_width: int) -> None:
        super().__init__()
        self.cells, self.words = nn.Linear(width, word_width), nn.Linear(width, word_width)
        self.importance = nn.Linear(width, 1)

    def forward(self, texts: Stream, images: Stream, image_index: Tensor | None) -> Tensor:
        """The score of each text with the image that `image_index` names, or with every image."""
        assert texts.mask is not None
        cells = F.normalize(self.cells(images.states).float(), dim=-1)
        words = F.normalize(self.words(texts.states).float(), dim=-1)
        weights = self.importance(texts.states).float().sigmoid() * texts.mask[..., None]
        if image_index is None:
            packing = Packing(texts.mask)
            cosines = packing.pack(words) @ cells.flatten(0, 1).T
            nearest = packing.unpack(cosines.unflatten(1, cells.shape[:2]).max(dim=-1).values)
        else:
            nearest = (words @ cells[image_index].transpose(1, 2)).amax(dim=-1, keepdim=True)
        return (weights * nearest).sum(1) / weights.sum(1)


class Towers(nn.Module):
    def __init__(
        self, architecture: Architecture, backbone: Backbone, bert: Bert | None, vocabulary: int
    ) -> None:
        super().__init__()
        text, fusion_layers = architecture.text, architecture.fusion_layers
        source = bert.shape if bert else architecture
        self.width = width = source.width
        shape = Shape(width, source.heads, 2 * width, architecture.dropout)

        # A frozen backbone is no part of training, which is given its stored features.
        self.backbone = nn.Identity() if architecture.vision.frozen else backbone
        self.image_embedder = GridEmbedder(
            backbone.tokens, backbone.width, shape, architecture.feature_dropout
        )
        self.image_stack = Stack(shape, architecture.image_layers)
        if bert:
            self.text_embedder = bert.embedder(text.max_tokens)
            self.text_stack = bert.stack(range(text.layers))
        else:
            self.text_embedder = TokenEmbedder(vocabulary, text.max_tokens, shape)
            self.text_stack = Stack(shape, text.layers)
        if text.frozen_layers:
            _freeze(self.text_embedder)
            _freeze(self.text_stack.blocks[: text.frozen_layers])

        self._pretrained: list[nn.Module] = [self.text_embedder, self.text_stack] if bert else []
        if architecture.vision.pretrained:
            self._pretrained.append(self.backbone)
        # Fusion starts from the layers of BERT that the text tower left, if there are enough.
        upper = range(text.layers, text.layers + fusion_layers)
        if bert and upper.stop <= bert.layers:
            self.fusion = bert.stack(upper, cross_attention=True)
        else:
            self.fusion = Stack(shape, fusion_layers, cross_attention=True)

        self.image_projection = mlp(2 * width, 2 * width, architecture.embedding_width)
        self.text_projection = mlp(width, 2 * width, architecture.embedding_width)
        word_width = architecture.word_width
        self.word_alignment = WordAlignment(width, word_width) if word_width else None

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        for module in self._pretrained:
            yield from module.parameters()

    def encode_images(self, features: Tensor) -> Stream:
        return self.image_stack(self.image_embedder(self.backbone(features)))

    def encode_texts(self, ids: Tensor, mask: Tensor) -> Stream:
        return self.text_stack(self.text_embedder(ids, mask))

    def embed_images(self, images: Stream) -> Tensor:
        pooled = torch.cat([images.states[:, 0], images.mean()], dim=-1)
        return F.normalize(self.image_projection(pooled).float(), dim=-1)

    def embed_texts(self, texts: Stream) -> Tensor:
        return F.normalize(self.text_projection(texts.mean()).float(), dim=-1)

    def compare(self, texts: Stream, images: Stream, image_index: Tensor | None) -> list[Tensor]:
        """Cosines of whole texts, then of their words: with the named image, or with every one."""
        by_text, by_image = self.embed_texts(texts), self.embed_images(images)
        if image_index is None:
            cosines = [by_text @ by_image.T]
        else:
            cosines = [(by_text * by_image[image_index]).sum(dim=-1, keepdim=True)]
        if self.word_alignment:
            cosines.append(self.word_alignment(texts, images, image_index))
        return cosines

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Stream:
        """Each text's states once it has read the image that `image_index` pairs it with."""
        return self.fusion(texts, Memory(images, image_index))


def _freeze(module: nn.Module) -> None:
    module.requires_grad_(False)
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0
