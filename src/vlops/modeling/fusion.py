"""The wirings' ways of joining texts and images."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vlops.core.architecture import Architecture
from vlops.modeling.stack import (
    Attention,
    Memory,
    Packing,
    Residual,
    Shape,
    Stack,
    Stream,
    feed_forward,
)


@dataclass(frozen=True)
class Fused:
    """Each pair's states, once the two have met. In the towers wiring the image reads nothing."""

    texts: Stream
    images: Stream | None
    # A decoder's, as (pairs, layers, queries, width).
    queries: Tensor | None = None


class Fusion(Stack):
    """Its `blocks` are those that text passes through, and can start from BERT's."""

    def join(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        raise NotImplementedError


class TextReadsImage(Fusion):
    def __init__(self, shape: Shape, layers: int) -> None:
        super().__init__(shape, layers, cross_attention=True)

    def join(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        return Fused(self(texts, Memory(images, image_index)), None)


class Joint(Fusion):
    def join(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        images, length = images.select(image_index), texts.states.shape[1]
        states = self.together(texts.followed_by(images), length).states
        return Fused(
            Stream(states[:, :length], texts.mask), Stream(states[:, length:], images.mask)
        )

    def together(self, both: Stream, text_length: int) -> Stream:
        return self(both)

    def alone(self, stream: Stream, is_image: bool) -> Stream:
        return self(stream)


class Experts(Joint):
    """Attention is shared, and a token's modality picks its feed-forward layer and that norm."""

    def __init__(self, shape: Shape, layers: int, joint_layers: int) -> None:
        super().__init__(shape, layers)
        self.image_experts = nn.ModuleList(feed_forward(shape) for _ in range(layers))
        self.joint_experts = nn.ModuleList(feed_forward(shape) for _ in range(joint_layers))

    def together(self, both: Stream, text_length: int) -> Stream:
        packing, first_joint = Packing(both.mask), len(self.blocks) - len(self.joint_experts)
        states = packing.pack(both.states)
        for layer, (attention, for_text, for_image) in enumerate(self._layers()):
            states = attention(states, packing)
            if layer >= first_joint:
                states = self.joint_experts[layer - first_joint](states)
            else:
                padded = packing.unpack(states)
                parts = for_text(padded[:, :text_length]), for_image(padded[:, text_length:])
                states = packing.pack(torch.cat(parts, dim=1))
        return Stream(packing.unpack(self.norm(states)), both.mask)

    def alone(self, stream: Stream, is_image: bool) -> Stream:
        packing = Packing(stream.mask)
        states = packing.pack(stream.states)
        for attention, for_text, for_image in self._layers():
            states = (for_image if is_image else for_text)(attention(states, packing))
        return Stream(packing.unpack(self.norm(states)), stream.mask)

    def _layers(self) -> list[tuple[nn.Module, nn.Module, nn.Module]]:
        return [
            (block.get_submodule("attention"), block.get_submodule("feed_forward"), for_image)
            for block, for_image in zip(self.blocks, self.image_experts, strict=True)
        ]


class CoAttention(Fusion):
    """In a layer each side reads the other's previous states, and then has a block of its own."""

    def __init__(self, shape: Shape, layers: int, shared: bool) -> None:
        super().__init__(shape, layers)
        self.image_side = Stack(shape, layers)
        self.text_reads, self.image_reads = (
            nn.ModuleList(Residual(Attention(shape), shape) for _ in range(count))
            for count in (layers, 0 if shared else layers)
        )

    def join(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        sides = texts, images.select(image_index)
        for_texts, for_images = (Packing(side.mask) for side in sides)
        words, regions = for_texts.pack(sides[0].states), for_images.pack(sides[1].states)
        image_reads = self.image_reads or self.text_reads
        for layer, block in enumerate(self.blocks):
            seen = Memory(Stream(for_images.unpack(regions), for_images.mask))
            said = Memory(Stream(for_texts.unpack(words), for_texts.mask))
            words = block(self.text_reads[layer](words, for_texts, seen), for_texts, None)
            regions = image_reads[layer](regions, for_images, said)
            regions = self.image_side.blocks[layer](regions, for_images, None)
        return Fused(
            Stream(for_texts.unpack(self.norm(words)), for_texts.mask),
            Stream(for_images.unpack(self.image_side.norm(regions)), for_images.mask),
        )


def make_fusion(architecture: Architecture, shape: Shape) -> Fusion:
    layers = architecture.fusion_layers
    if architecture.wiring == "towers":
        return TextReadsImage(shape, layers)
    if architecture.wiring == "co-attention":
        return CoAttention(shape, layers, architecture.shared_attention)
    if architecture.joint_expert_layers is None:
        return Joint(shape, layers)
    return Experts(shape, layers, architecture.joint_expert_layers)
