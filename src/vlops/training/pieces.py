"""A batch computed in pieces, with the loss and gradients that it has when whole.

Every rank holds the whole batch. The costly calls are split by rows and their results gathered, so
negatives, masks and means are those of the whole batch, and no objective knows of the split.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.checkpoint import checkpoint

from vlops.core.files import digest_of
from vlops.modeling.stack import Stream
from vlops.modeling.towers import Towers
from vlops.training.ranks import rank, world_size


class InPieces:
    """Stands in for the towers during one step.

    With a `size`, a rank takes that many rows at a time, and keeps no activations: the backward
    pass computes each piece again and accumulates its gradients.
    """

    def __init__(self, towers: Towers, size: int | None) -> None:
        self._towers, self._size, self._calls = towers, size, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._towers, name)

    def encode_images(self, features: Tensor) -> Stream:
        encode = self._towers.encode_images
        if has_batch_norm(self._towers):
            return encode(features)
        return Stream(self._by_rows(features, lambda rows: encode(features[rows]).states))

    def encode_texts(self, ids: Tensor, mask: Tensor) -> Stream:
        encode = self._towers.encode_texts
        return Stream(self._by_rows(ids, lambda rows: encode(ids[rows], mask[rows]).states), mask)

    def compare(self, texts: Stream, images: Stream, image_index: Tensor | None) -> list[Tensor]:
        def compute(rows: Tensor) -> Tensor:
            index = None if image_index is None else image_index[rows]
            return torch.stack(self._towers.compare(texts.select(rows), images, index), dim=-1)

        return list(self._by_rows(texts.states, compute).unbind(dim=-1))

    def fuse(self, texts: Stream, images: Stream, image_index: Tensor) -> Stream:
        def compute(rows: Tensor) -> Tensor:
            used, index = image_index[rows].unique(return_inverse=True)
            return self._towers.fuse(texts.select(rows), images.select(used), index).states

        return Stream(self._by_rows(image_index, compute), texts.mask)

    def _by_rows(self, whole: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        count, device = len(whole), whole.device
        share = math.ceil(count / world_size())
        # The last row is repeated to make the shares equal, and its repeats are dropped again.
        rows = (torch.arange(share, device=device) + rank() * share).clamp(max=count - 1)
        self._calls += 1
        seed = digest_of([torch.initial_seed(), self._calls, rank()])
        # Dropout differs from rank to rank, and what is drawn outside these calls must not.
        with torch.random.fork_rng([device] if whole.is_cuda else []):
            torch.manual_seed(int(seed[:15], 16))
            if self._size:
                pieces = rows.split(self._size)
                own = torch.cat([checkpoint(compute, one, use_reentrant=False) for one in pieces])
            else:
                own = compute(rows)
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
