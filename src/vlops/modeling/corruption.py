"""Corruptions hide or swap a part of the input, and say what was there."""

from dataclasses import dataclass

import torch
from torch import Tensor

MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Vocabulary:
    size: int
    mask_id: int


def mask_tokens(ids: Tensor, words: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """BERT's masking of the positions where `words` is true: the new ids, and which were chosen."""
    draws = torch.rand(ids.shape, device=ids.device).masked_fill(~words, 1)
    lowest = draws.amin(dim=1, keepdim=True)  # So that every text has one.
    chosen = ((draws < MASKED_SHARE) | (draws == lowest)) & words
    fate = torch.rand(ids.shape, device=ids.device)
    replacements = torch.where(
        fate < 0.8, vocabulary.mask_id, torch.randint_like(ids, vocabulary.size)
    )
    return torch.where(chosen & (fate < 0.9), replacements, ids), chosen


def hard_negatives(logits: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """For each row that has one, a column that is not positive, drawn by the softmax of logits."""
    rows = (~positive).any(dim=1).nonzero()[:, 0]
    chances = logits[rows].float().masked_fill(positive[rows], -torch.inf).softmax(dim=1)
    return rows, torch.multinomial(chances, 1)[:, 0]
