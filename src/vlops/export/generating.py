"""The graphs that a bundle writes and draws with. The loops around them are in serving."""

from typing import Any

import torch
from torch import Tensor

from vlops.export.graphs import Graph, ragged_mask
from vlops.modeling.model import Model
from vlops.modeling.pairs import Pairs
from vlops.modeling.stack import Stream


class _Generating(Graph):
    kind = "decoder"

    def __init__(self, model: Model) -> None:
        super().__init__(model, [])

    @property
    def network(self) -> Any:
        return self.model.network

    def cache(self, name: str) -> list[str]:
        """A name for each layer's keys and for its values."""
        return [f"{name}_{number}" for number in range(2 * self.architecture.text.layers)]


class MemoryGraph(_Generating):
    name = "memory"
    inputs = {"image_states": ("images",)}

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.outputs = self.cache("memory")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network.remember(*tensors))

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        return (torch.randn(rows, self.network.tokens, self.network.width),)


class StepGraph(_Generating):
    name = "step"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.inputs = {
            "tokens": ("rows", "beams", "length"),
            "mask": ("rows", "slots"),
            **dict.fromkeys(self.cache("past"), ("rows", "beams", "", "earlier")),
            **dict.fromkeys([] if self.architecture.draws else self.cache("memory"), ("rows",)),
        }
        self.outputs = ["log_chances", "writable", "attention", *self.cache("present")]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        (tokens, mask, *caches), count = tensors, len(self.cache("past"))
        states, attention, present = self.network.step(tokens, mask, caches[:count], caches[count:])
        log_chances = self.network.logits(states).log_softmax(dim=-1)
        return log_chances, self.network.writable.clone(), attention, *present

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        network, count = self.network, len(self.cache("past"))
        # One text at a time reads a whole prompt, and beams go on a token at a time.
        beams, length = (1, length) if rows == 1 else (2, 1 if rows > 16 else length)
        heads, earlier = network.decoder.blocks[0].attention.layer.heads, 4
        tables = network.words, network.segments
        tokens = [torch.randint(len(one.weight), (rows, beams, length)) for one in tables]
        mask = ragged_mask(rows, earlier + length).flip(1)
        mask[:, -length:] = True
        past = torch.randn(count, rows, beams, heads, earlier, network.width // heads)
        memory = torch.randn(count, rows, heads, network.tokens, network.width // heads)
        caches = (one.clone() for one in (*past, *memory))
        return (torch.stack(tokens, dim=-1), mask, *caches)[: len(self.inputs)]


class RefineGraph(_Generating):
    name = "refine"
    inputs = {"codes": ("rows",), "text_states": ("rows", "length"), "mask": ("rows", "length")}
    outputs = ("log_chances",)

    def forward(self, *tensors: Tensor) -> tuple[Tensor]:
        (codes, states, mask), network = tensors, self.network
        sight = network.sight(network.backbone.features_of(codes))
        images, own = network.encode_images(sight), torch.arange(codes.shape[0])
        pairs = Pairs(network, images, sight.boxes, Stream(states, mask), own)
        return (self.model.heads.drawing.predict(pairs),)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        network = self.network
        codes = torch.randint(network.backbone.count, (rows, network.tokens - 1))
        codes[:, ::2] = -1
        return codes, torch.randn(rows, length, network.width), ragged_mask(rows, length)


class RenderGraph(_Generating):
    name = "render"
    inputs = {"codes": ("rows",)}
    outputs = ("picture",)

    def forward(self, *tensors: Tensor) -> tuple[Tensor]:
        return (self.network.backbone.render(*tensors),)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        return (torch.randint(self.network.backbone.count, (rows, self.network.tokens - 1)),)
