"""Objectives for pictures: learning the codebook, and the two ways of choosing its codes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.script import PICTURE
from vlops.modeling.network import Network
from vlops.modeling.objectives.base import Head, Outcome, transform
from vlops.modeling.pairs import Pairs
from vlops.modeling.reading import Reading

TEXT_SHARE = 1 / 8


class Reconstruction(Head):
    def __init__(self, network: Network) -> None:
        super().__init__()

    def loss(self, reading: Reading) -> Outcome:
        network, pixels = reading.network, reading.batch.features

        def errors(rows: Tensor) -> Tensor:
            drawn, wanted = network.backbone.reconstruct(pixels[rows]), pixels[rows] / 255
            each = F.smooth_l1_loss(drawn, wanted, reduction="none", beta=0.2)
            return each.flatten(1).mean(dim=1)

        return Outcome(network.by_rows(pixels, errors).mean())


class DrawingInOrder(Head):
    """One sequence holds the text and then the codes, row by row."""

    def __init__(self, network: Network) -> None:
        super().__init__()

    def loss(self, reading: Reading) -> Outcome:
        batch, network = reading.batch, reading.network
        assert batch.segments is not None
        codes = network.backbone.codes_of(reading.sight.features)[batch.image_index]
        is_code = batch.segments > PICTURE
        ids = batch.ids.masked_scatter(is_code, network.first_code + codes)
        states = reading.with_text(ids).fused.texts.states[:, :-1]
        before_codes = states[is_code[:, 1:]].unflatten(0, codes.shape)
        of_codes = _code_errors(network, network.logits, before_codes, codes).mean()
        is_word = (batch.mask & ~is_code)[:, 1:].nonzero(as_tuple=True)
        words = F.linear(states[is_word], network.words.weight[: network.first_code]).float()
        return Outcome(of_codes.lerp(F.cross_entropy(words, ids[:, 1:][is_word]), TEXT_SHARE))


class Refining(Head):
    """Predicts the codes of hidden cells from the text and the other cells."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        width, count = network.width, math.prod(network.architecture.codes.levels)
        self.head = nn.Sequential(transform(width, width), nn.Linear(width, count))

    def predict(self, pairs: Pairs) -> Tensor:
        return self.head(pairs.fused_images.states[:, 1:]).float().log_softmax(dim=-1)

    def loss(self, reading: Reading) -> Outcome:
        codebook = reading.network.backbone
        codes = codebook.codes_of(reading.sight.features)[reading.batch.image_index]
        hidden = reading.lesson.once("cells", lambda: _hide_a_share(codes))
        sight = reading.network.sight(codebook.features_of(codes.masked_fill(hidden, -1)))
        states = reading.with_image_for_each_text(sight).fused_images.states[:, 1:]
        errors = _code_errors(reading.network, self.head, states, codes)
        return Outcome((errors * hidden).sum() / hidden.sum())


def _code_errors(
    network: Network, logits_of: Callable[[Tensor], Tensor], states: Tensor, codes: Tensor
) -> Tensor:
    """Each cell's loss. A batch's logits may take gigabytes, so they are made by rows."""

    def errors(rows: Tensor) -> Tensor:
        logits, wanted = logits_of(states[rows]).float().flatten(0, 1), codes[rows]
        return F.cross_entropy(logits, wanted.flatten(), reduction="none").view_as(wanted)

    return network.by_rows(codes, errors)


def _hide_a_share(codes: Tensor) -> Tensor:
    """From one cell to all of them, with each count as likely."""
    ranks = torch.rand(codes.shape, device=codes.device).argsort(dim=1)
    return ranks <= torch.randint_like(codes[:, :1], codes.shape[1])
