"""A batch computed in pieces, with the loss and gradients that it has when whole.

Every rank holds the whole batch. The costly calls are split by rows and their results gathered, so
negatives, masks and means are those of the whole batch, and no objective knows of the split.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.checkpoint import checkpoint

from vlops.core.files import digest_of
from vlops.core.recipes import Phase
from vlops.modeling.embedders import Sight
from vlops.modeling.fusion import Fused
from vlops.modeling.network import Network
from vlops.modeling.reading import Lesson
from vlops.modeling.stack import Stream
from vlops.training.ranks import rank, world_size


def in_pieces(network: Network, phase: Phase, lesson: Lesson) -> Any:
    """A stand-in for the network during one pass, or None if the batch is computed whole."""
    return InPieces(network, phase.micro_batch_size, lesson.calls) if is_split(phase) else None


def is_split(phase: Phase) -> bool:
    return bool(phase.micro_batch_size) or world_size() > 1


class InPieces:
    """With a `size`, a rank takes that many rows at a time, and keeps no activations.

    The backward pass then computes each piece again, and accumulates its gradients.
    """

    def __init__(self, network: Network, size: int | None, calls: Iterator[int]) -> None:
        self._network, self._size, self._calls = network, size, calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def for_head(self, head: str) -> InPieces:
        return InPieces(self._network.for_head(head), self._size, self._calls)

    def look(self, stored: Tensor) -> Tensor:
        look = self._network.look
        if self._network.architecture.vision.frozen or has_batch_norm(self._network):
            return look(stored)
        return self.by_rows(stored, lambda rows: look(stored[rows]))

    def read(self, ids: Tensor, mask: Tensor) -> Tensor:
        read = self._network.read
        if not self._network.architecture.aligned:
            return read(ids, mask)
        return self.by_rows(ids, lambda rows: read(ids[rows], mask[rows]))

    def encode_images(self, sight: Sight) -> Stream:
        encode = self._network.encode_images
        return self.by_rows(sight.features, lambda rows: encode(sight.select(rows)))

    def encode_texts(self, words: Tensor, mask: Tensor) -> Stream:
        encode = self._network.encode_texts
        return self.by_rows(words, lambda rows: encode(words[rows], mask[rows]))

    def embed_images(self, images: Stream) -> Tensor:
        embed = self._network.embed_images
        return self.by_rows(images.states, lambda rows: embed(images.select(rows)))

    def embed_texts(self, texts: Stream) -> Tensor:
        embed = self._network.embed_texts
        return self.by_rows(texts.states, lambda rows: embed(texts.select(rows)))

    def align_words(self, texts: Stream, images: Stream, image_index: Tensor | None) -> Tensor:
        def compute(rows: Tensor) -> Tensor:
            index = None if image_index is None else image_index[rows]
            return self._network.align_words(texts.select(rows), images, index)

        return self.by_rows(texts.states, compute)

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Fused:
        def compute(rows: Tensor) -> Fused:
            used, index = image_index[rows].unique(return_inverse=True)
            return self._network.fuse(texts.select(rows), images.select(used), index)

        return self.by_rows(image_index, compute)

    def by_rows[T](self, whole: Tensor, compute: Callable[[Tensor], T]) -> T:
        count, device = len(whole), whole.device
        share = math.ceil(count / world_size())
        # The last row is repeated to make the shares equal, and its repeats are dropped again.
        rows = (torch.arange(share, device=device) + rank() * share).clamp(max=count - 1)
        seed = digest_of([torch.initial_seed(), next(self._calls), rank()])
        # Dropout differs from rank to rank, and what is drawn outside these calls must not.
        with torch.random.fork_rng([device] if whole.is_cuda else []):
            torch.manual_seed(int(seed[:15], 16))
            if self._size:
                own = [
                    checkpoint(compute, one, use_reentrant=False) for one in rows.split(self._size)
                ]
            else:
                own = [compute(rows)]
        return _joined(own, count)


def _joined(pieces: Sequence[Any], count: int) -> Any:
    """One result from this rank's pieces and all others'. It is a tensor, or a record of them."""
    if (first := pieces[0]) is None:
        return None
    if not isinstance(first, Tensor):
        fields = zip(*(vars(piece).values() for piece in pieces), strict=True)
        return type(first)(*(_joined(field, count) for field in fields))
    own = torch.cat(list(pieces))
    return _Gather.apply(own)[:count] if world_size() > 1 else own


def has_batch_norm(module: nn.Module) -> bool:
    """If so, a row's result depends on the others in its batch, which cannot be split."""
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())


class _Gather(torch.autograd.Function):
    """Every rank's rows. Their gradients are summed over ranks, which DDP's mean then undoes."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        whole = own.new_empty(world_size() * len(own), *own.shape[1:])
        distributed.all_gather(list(whole.chunk(world_size())), own.contiguous())
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        summed = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed)
        return summed.chunk(world_size())[rank()]
