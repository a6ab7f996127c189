"""The encoder-decoder whose queries find things and give answers.

With fusion layers the text changes what is seen, as in MDETR. Without, the two meet only in the
decoder, as in UniT.
"""

import math
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.architecture import Architecture
from vlops.core.errors import UsageError
from vlops.modeling.bert import Bert
from vlops.modeling.detr import Detr
from vlops.modeling.embedders import INITIAL_STD, ChannelDropout, Sight
from vlops.modeling.encoders.backbones import ImageEncoder, cell_boxes
from vlops.modeling.fusion import Fused
from vlops.modeling.network import Network
from vlops.modeling.stack import ABSENT, Memory, Packing, Shape, Stack, Stream

# The heads that read the queries for things. Every other has queries of its own.
FINDERS = ("grounding", "referring", "segmenting", "detecting")
# A cell's query starts with a box of this width and height.
ANCHOR_SIDE = 0.3
ALIGNMENT_WIDTH = 64


class Asker(nn.Module):
    """What is one head's own, below the head itself."""

    def __init__(self, network: Querying, head: str) -> None:
        super().__init__()
        settings = network.settings
        self.queries = None if head in FINDERS else nn.Embedding(settings.answers, network.width)
        self.decoder = None if settings.shared else deepcopy(network.decoder)
        widths = {"image": network.architecture.width, "text": network.text_width}
        cues = {side: INITIAL_STD * torch.randn(width) for side, width in widths.items()}
        self.cues = nn.ParameterDict(cues if settings.task_embeddings else None)


class Querying(Network):
    positions: Tensor
    anchors: Tensor
    # Set by `for_head`.
    asker: Any

    def __init__(
        self,
        architecture: Architecture,
        encoder: ImageEncoder,
        bert: Bert | None,
        tokenizer: Tokenizer,
        detr: Detr | None,
        heads: Sequence[str],
    ) -> None:
        super().__init__(architecture, encoder)
        assert architecture.queries
        self.settings = settings = architecture.queries
        width, hidden = architecture.width, architecture.expansion * architecture.width
        self.width = settings.width or width
        self.text_width = bert.shape.width if bert else width
        shape = Shape(width, architecture.heads, hidden, architecture.dropout)
        self._add_text_tower(bert, tokenizer, shape)
        if detr:
            shape = replace(shape, norm_first=False, activation="relu")

        self.feature_dropout = ChannelDropout(architecture.feature_dropout)
        self.project_cells = nn.Linear(settings.merge**2 * encoder.width, width)
        self.image_stack = Stack(shape, architecture.image_layers)
        self.fusion = Stack(shape, architecture.fusion_layers)
        met = width if architecture.fusion_layers else self.width
        self.project_words = nn.Sequential(nn.Linear(self.text_width, met), nn.LayerNorm(met))
        self.widen = nn.Identity() if width == self.width else nn.Linear(width, self.width)
        self.decoder = Stack(
            replace(shape, width=self.width), settings.layers, cross_attention=True
        )
        self.decoder.norm = nn.LayerNorm(self.width)

        self.side, left_over = divmod(side := math.isqrt(encoder.tokens - 1), settings.merge)
        if left_over:
            raise UsageError(f"queries.merge must divide the side of the image's grid, {side}.")
        self.tokens = 1 + self.side**2
        self.cells = cell_boxes(self.tokens)
        self.register_buffer("positions", sine_positions(self.side, width), persistent=False)
        centres = self.cells[1:].unflatten(1, (2, 2)).mean(dim=1)
        anchors = F.pad(centres, (0, 2), value=ANCHOR_SIDE).logit()
        self.register_buffer("anchors", anchors, persistent=False)
        self.things = (
            None if settings.things == "cells" else nn.Embedding(settings.things, self.width)
        )
        layers = [one for _ in range(2) for one in (nn.Linear(self.width, self.width), nn.ReLU())]
        self.boxes = nn.Sequential(*layers, nn.Linear(self.width, 4))
        if architecture.fusion_layers:
            self.token_logits = nn.Linear(self.width, architecture.text.max_tokens + 1)
            self.align_queries, self.align_tokens = (
                nn.Linear(self.width, ALIGNMENT_WIDTH) for _ in range(2)
            )

        self.start_classes = {}
        if detr:
            self._pretrained += detr.fill_encoder(self.image_stack, self.fusion)
            if settings.start == architecture.vision.backbone and settings.merge == 1:
                self._pretrained += detr.fill_projection(self.project_cells)
            if self.things and width == self.width:
                self._pretrained += detr.fill_decoder(self.decoder, self.boxes, self.things)
                self.start_classes = detr.classes
        askers = {head: Asker(self, head) for head in heads}
        self.askers = nn.ModuleDict(askers)
        if self.start_classes:
            self._pretrained += filter(None, (asker.decoder for asker in askers.values()))

    def for_head(self, head: str) -> Self:
        return self.asked_by(self.askers[head])

    def asked_by(self, asker: object) -> Self:
        view = copy(self)
        vars(view)["asker"] = asker  # Assigning would add it to the modules that both share.
        return view

    def sight(self, looked: Tensor) -> Sight:
        squares = looked[:, 1:].unflatten(1, (self.side, self.settings.merge, self.side, -1))
        merged = squares.transpose(2, 3).flatten(3).flatten(1, 2)
        return Sight(merged, super().sight(looked).boxes[:, 1:])

    def read(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.text_embedder.words(ids)

    def encode_images(self, sight: Sight) -> Stream:
        cells = self.project_cells(self.feature_dropout(sight.features))
        if not self.things:
            cells = cells + self.positions
        if not self.image_stack.blocks:
            return Stream(cells)
        return self._with_cue("image", self.image_stack, Stream(cells), self.positions)

    def encode_texts(self, words: Tensor, mask: Tensor) -> Stream:
        texts = self._with_cue("text", self.text_stack, self.text_embedder(words, mask))
        return Stream(self.project_words(texts.states), mask)

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        images, cells = images.select(image_index), 0 if images is ABSENT else self.side**2
        both = texts
        if cells and not self.fusion.blocks:
            images = Stream(self.widen(images.states))
        if cells:
            both = images if texts is ABSENT else images.followed_by(texts)
        # Words have no positions here.
        padding = (0, 0, 0, both.states.shape[1] - cells)
        if self.fusion.blocks:
            both = self.fusion(both, positions=F.pad(self.positions, padding))
            both = Stream(self.widen(both.states), both.mask)
        positions = F.pad(self.widen(self.positions), padding) if cells else None
        seen = Stream(both.states[:, :cells])
        said = Stream(both.states[:, cells:], texts.mask)
        return Fused(said, seen, self._decode(Memory(both, None, positions), seen, said))

    def locate(self, queries: Tensor) -> Tensor:
        """Each query's box: its centre, width and height, as shares of the image."""
        moves = self.boxes(queries).float()
        return (moves if self.things else moves + self.anchors).sigmoid()

    def _with_cue(
        self, side: str, stack: Stack, stream: Stream, positions: Tensor | None = None
    ) -> Stream:
        if not self.settings.task_embeddings:
            return stack(stream, positions=positions)
        cue = Stream(self.asker.cues[side].expand(stream.states.shape[0], 1, -1))
        cued = cue.followed_by(stream)
        cued = Stream(cued.states) if stream.mask is None else cued
        placed = None if positions is None else F.pad(positions, (0, 0, 1, 0))
        return Stream(stack(cued, positions=placed).states[:, 1:], stream.mask)

    def _decode(self, memory: Memory, seen: Stream, said: Stream) -> Tensor:
        """Every layer's queries. A head's own come first."""
        rows, parts = memory.stream.states.shape[0], []
        if own := self.asker.queries:
            # It starts from the text, which a decoder that knows only images is slow to find.
            parts.append((said.mean()[:, None].expand(-1, len(own.weight), -1), own.weight))
        if self.things and (self.fusion.blocks or not own):
            blank = memory.stream.states.new_zeros(rows, *self.things.weight.shape)
            parts.append((blank, self.things.weight))
        elif self.fusion.blocks or not own:
            parts.append((seen.states, self.widen(self.positions)))
        states, positions = (torch.cat(some, dim=-2) for some in zip(*parts, strict=True))
        decoder, layers = self.asker.decoder or self.decoder, [] if self.things else [states]
        for block in decoder.blocks:
            states = block(states, Packing(None), memory, positions)
            layers.append(states)
        return decoder.norm(torch.stack(layers, dim=1))


def sine_positions(side: int, width: int) -> Tensor:
    """DETR's, for the cells of a square, row by row."""
    places = torch.arange(1, side + 1) / (side + 1e-6) * 2 * math.pi
    angles = places[:, None] / 10000 ** (torch.arange(0, width // 2, 2) / (width // 2))
    waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
    return torch.cat([waves.repeat_interleave(side, dim=0), waves.repeat(side, 1)], dim=1)
