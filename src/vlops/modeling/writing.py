"""The encoder-decoder that writes a token at a time: words about an image, or an image's codes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.architecture import Architecture
from vlops.core.script import FRAME_TOKENS, PICTURE
from vlops.modeling.codebook import Codebook
from vlops.modeling.embedders import INITIAL_STD, GridEmbedder, Sight
from vlops.modeling.encoders.backbones import ImageEncoder
from vlops.modeling.fusion import Fused
from vlops.modeling.gpt2 import Gpt2
from vlops.modeling.network import Network
from vlops.modeling.stack import Attention, Memory, Shape, Stack, Stream, freeze


class Writing(Network):
    # The ids that it may write, and for each id its column among them, or -100.
    writable: Tensor
    columns: Tensor

    def __init__(
        self,
        architecture: Architecture,
        encoder: ImageEncoder,
        gpt2: Gpt2 | None,
        tokenizer: Tokenizer,
        vocabulary: Sequence[int],
    ) -> None:
        super().__init__(architecture, encoder)
        assert architecture.writer
        text, own, self.draws = architecture.text, architecture.width, architecture.draws
        hidden = architecture.expansion * own
        shape = Shape(own, architecture.heads, hidden, architecture.dropout, causal=True)
        shape = gpt2.shape if gpt2 else shape
        self.width = width = shape.width

        # A picture's codes have the ids that follow the words'.
        self.first_code = tokenizer.get_vocab_size()
        codes, cells = (encoder.count, encoder.tokens) if isinstance(encoder, Codebook) else (0, 0)
        length = (cells or text.max_tokens) + text.max_tokens + FRAME_TOKENS
        self.words = nn.Embedding(self.first_code + codes, width)
        self.positions = nn.Embedding(length + architecture.writer.concepts, width)
        self.segments = nn.Embedding(PICTURE + cells, width)
        for table in (self.words, self.positions, self.segments):
            nn.init.normal_(table.weight, std=INITIAL_STD)
        self.dropout = nn.Dropout(shape.dropout)
        self.decoder = Stack(shape, text.layers, cross_attention=not self.draws)
        if not self.draws:
            dropout = architecture.feature_dropout
            self.image_embedder = GridEmbedder(encoder.tokens, encoder.width, shape, dropout)
            self.image_stack = Stack(replace(shape, causal=False), architecture.image_layers)
        if gpt2:
            self._start_from(gpt2)
        if text.frozen_layers:
            freeze(self.words)
        for block in self._blocks[: text.frozen_layers]:
            freeze(block.attention)
            freeze(block.feed_forward)

        writable = torch.tensor(vocabulary) if vocabulary else torch.arange(self.first_code)
        writable = self.first_code + torch.arange(codes) if codes else writable
        columns = torch.full([len(self.words.weight)], -100)
        columns[writable] = torch.arange(len(writable))
        self.register_buffer("writable", writable, persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def read(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.words(ids)

    def encode_images(self, sight: Sight) -> Stream:
        return (
            Stream(sight.features) if self.draws else self.image_stack(self.image_embedder(sight))
        )

    def encode_texts(self, words: Tensor, mask: Tensor) -> Stream:
        return Stream(self.dropout(words + self.positions.weight[: words.shape[1]]), mask)

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        return Fused(self.decoder(texts, None if self.draws else Memory(images, image_index)), None)

    def logits(self, states: Tensor) -> Tensor:
        """Of the tokens that it may write."""
        is_all = len(self.writable) == len(self.words.weight)
        return F.linear(states, self.words.weight if is_all else self.words(self.writable)).float()

    def remember(self, images: Tensor) -> list[Tensor]:
        """Each layer's keys and values for images' states, which no written token changes."""
        layers = [block.cross_attention.layer for block in self._blocks]
        return [one.by_head(part(images)) for one in layers for part in (one.key, one.value)]

    def step(
        self,
        tokens: Tensor,
        mask: Tensor,
        past: Sequence[Tensor],
        memory: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Read more tokens, given the keys and values of those before them.

        `tokens` are (rows, beams, length, 2) ids and segments, and are padded at the front. `mask`
        covers the `past` and them. A row's beams share its `memory`. Returns the last token's state
        and its attention over the image, and the next `past`.
        """
        length, slots = tokens.shape[2], torch.arange(mask.shape[1], device=mask.device)
        places = (mask.long().cumsum(dim=1)[:, None, -length:] - 1).clamp(min=0)
        states = self.words(tokens[..., 0]) + self.segments(tokens[..., 1]) + self.positions(places)
        visible = mask[:, None, None, None] & (slots <= slots[-length:, None])
        bias, present = torch.where(visible, 0.0, -1e9), []
        weights = [torch.ones_like(states[..., :1])]

        def to_past(layer: Attention, cached: Sequence[Tensor], states: Tensor) -> Tensor:
            for old, part in zip(cached, (layer.key, layer.value), strict=True):
                present.append(torch.cat([old, layer.by_head(part(states))], dim=-2))
            return _attend(layer, states, *present[-2:], bias=bias)[0]

        def to_image(layer: Attention, cached: Sequence[Tensor], states: Tensor) -> Tensor:
            mixed, own = _attend(layer, states.flatten(1, 2), *cached)
            weights.append(own.mean(dim=1).unflatten(1, states.shape[1:3]))
            return mixed.view_as(states)

        for number, block in enumerate(self._blocks):
            own = slice(2 * number, 2 * number + 2)
            states = block.attention(
                states, layer=partial(to_past, block.attention.layer, past[own])
            )
            if cross := block.cross_attention:
                states = cross(states, layer=partial(to_image, cross.layer, memory[own]))
            states = block.feed_forward(states)
        return self.decoder.norm(states[:, :, -1]), weights[-1][:, :, -1], present

    @property
    def _blocks(self) -> list[Any]:
        return list(self.decoder.blocks)

    def _start_from(self, gpt2: Gpt2) -> None:
        """What GPT-2 does not have starts by adding nothing to it."""
        self._pretrained += gpt2.fill(self.words, self.positions, self.decoder)
        nn.init.zeros_(self.segments.weight)
        for cross in filter(None, (block.cross_attention for block in self._blocks)):
            nn.init.zeros_(cross.layer.output.weight)
            nn.init.zeros_(cross.layer.output.bias)


def _attend(
    layer: Attention, states: Tensor, *keys_and_values: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Spelled out, since the exported form of the fused call copies the whole cache to scale it."""
    keys, values = keys_and_values
    scores = layer.by_head(layer.query(states) * keys.shape[-1] ** -0.5) @ keys.transpose(-2, -1)
    weights = (scores if bias is None else scores + bias).softmax(dim=-1)
    return layer.output((weights @ values).transpose(-3, -2).flatten(-2)), weights
