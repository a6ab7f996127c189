"""The one transformer block, and stacks of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
}


@dataclass(frozen=True)
class Stream:
    """A batch of sequences: (rows, length, width) states, and a mask unless none is padded."""

    states: Tensor
    mask: Tensor | None = None

    def select(self, rows: Tensor) -> Stream:
        if self is ABSENT:
            return self
        mask = None if self.mask is None else self.mask[rows]
        return Stream(self.states.index_select(0, rows), mask)

    @property
    def real(self) -> Tensor:
        """The mask, whether or not anything is padded."""
        if self.mask is None:
            return torch.ones_like(self.states[..., 0], dtype=torch.bool)
        return self.mask

    def followed_by(self, other: Stream) -> Stream:
        states = torch.cat([self.states, other.states], dim=1)
        return Stream(states, torch.cat([self.real, other.real], dim=1))

    def mean(self) -> Tensor:
        if self.mask is None:
            return self.states.mean(1)
        weights = self.mask[..., None].to(self.states.dtype)
        return (self.states * weights).sum(1) / weights.sum(1)


# The side that a task does not have.
ABSENT = Stream(torch.empty(0, 0, 0))


@dataclass(frozen=True)
class Memory:
    """What cross-attention reads. If their rows differ, the reader's name theirs by `index`."""

    stream: Stream
    index: Tensor | None = None
    # Added to what keys are made from, and never to values.
    positions: Tensor | None = None


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    hidden_width: int
    dropout: float
    norm_first: bool = True
    norm_epsilon: float = 1e-5
    activation: str = "gelu"
    # Whether a token sees only those before it. Padding then has to come last.
    causal: bool = False


class Packing:
    """Drops padding, so that only attention, which is cheap on short texts, ever sees it."""

    def __init__(self, mask: Tensor | None) -> None:
        self.mask = mask
        self._real = None if mask is None else mask.flatten().nonzero()[:, 0]

    def pack(self, padded: Tensor) -> Tensor:
        return padded if self._real is None else padded.flatten(0, 1).index_select(0, self._real)

    def unpack(self, packed: Tensor) -> Tensor:
        if self._real is None or self.mask is None:
            return packed
        padded = packed.new_zeros(self.mask.numel(), packed.shape[-1])
        return padded.index_copy_(0, self._real, packed).unflatten(0, self.mask.shape)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.causal = shape.heads, shape.causal
        self.query, self.key, self.value, self.output = (
            nn.Linear(shape.width, shape.width) for _ in range(4)
        )

    def forward(
        self,
        states: Tensor,
        packing: Packing,
        memory: Memory | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        placed = states if positions is None else states + positions
        query, causal = packing.unpack(self.query(placed)), self.causal and memory is None
        if memory is None:
            key, value = packing.unpack(self.key(placed)), packing.unpack(self.value(states))
            mask = None if causal else packing.mask
        else:
            source, mask = memory.stream.states, memory.stream.mask
            placed = source if memory.positions is None else source + memory.positions
            key, value = self.key(placed), self.value(source)
        query, key, value = map(self.by_head, (query, key, value))
        if memory is not None and memory.index is not None:
            # Repeated last, so that all the above is done once per image, not once per pair.
            keys = Stream(key, mask).select(memory.index)
            key, value, mask = keys.states, value.index_select(0, memory.index), keys.mask
        visible = None if mask is None else mask[:, None, None, :]
        attend = partial(F.scaled_dot_product_attention, attn_mask=visible, is_causal=causal)
        if query.is_cpu and query.dtype == torch.bfloat16:
            # On a CPU, its backward pass is several times slower in bf16.
            with torch.autocast("cpu", enabled=False):
                mixed = attend(query.float(), key.float(), value.float())
        else:
            mixed = attend(query, key, value)
        return self.output(packing.pack(mixed.transpose(1, 2).flatten(2)))

    def by_head(self, states: Tensor) -> Tensor:
        """From (…, length, width) to (…, heads, length, a head's width)."""
        return states.unflatten(-1, (self.heads, -1)).transpose(-3, -2)


class Residual(nn.Module):
    """A sublayer with its skip connection, and a norm before or after."""

    def __init__(self, layer: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.layer = layer
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.dropout = nn.Dropout(shape.dropout)
        self.norm_first = shape.norm_first

    def forward(self, states: Tensor, *context: object, layer: Any = None) -> Tensor:
        """`layer` computes the sublayer in another way, such as from a cache."""
        layer = layer or self.layer
        if self.norm_first:
            return states + self.dropout(layer(self.norm(states), *context))
        return self.norm(states + self.dropout(layer(states, *context)))


class Block(nn.Module):
    def __init__(self, shape: Shape, cross_attention: bool = False) -> None:
        super().__init__()
        self.attention = Residual(Attention(shape), shape)
        self.cross_attention = Residual(Attention(shape), shape) if cross_attention else None
        self.feed_forward = feed_forward(shape)

    def forward(
        self,
        states: Tensor,
        packing: Packing,
        memory: Memory | None,
        positions: Tensor | None = None,
    ) -> Tensor:
        states = self.attention(states, packing, None, positions)
        if self.cross_attention is not None:
            states = self.cross_attention(states, packing, memory, positions)
        return self.feed_forward(states)


class Stack(nn.Module):
    def __init__(self, shape: Shape, layers: int, cross_attention: bool = False) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(shape, cross_attention) for _ in range(layers))
        self.norm = (
            nn.LayerNorm(shape.width, shape.norm_epsilon) if shape.norm_first else nn.Identity()
        )

    def forward(
        self, stream: Stream, memory: Memory | None = None, positions: Tensor | None = None
    ) -> Stream:
        """`positions` are added to what queries and keys are made from, at every layer."""
        packing = Packing(stream.mask)
        states = packing.pack(stream.states)
        if positions is not None:
            positions = packing.pack(positions.expand_as(stream.states))
        for block in self.blocks:
            states = block(states, packing, memory, positions)
        return Stream(packing.unpack(self.norm(states)), stream.mask)


def feed_forward(shape: Shape) -> Residual:
    return Residual(mlp(shape.width, shape.hidden_width, shape.width, shape.activation), shape)


def mlp(inputs: int, hidden: int, outputs: int, activation: str = "gelu") -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), ACTIVATIONS[activation](), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)


def freeze(module: nn.Module) -> None:
    module.requires_grad_(False)
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0
