"""The retrieval-based attack: does a model say the same for inputs that are merely alike?

Its score is a similarity, though the paper calls it a distance. Lower is less biased.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from vlops.evaluation.explanations.encoder import TextEncoder

KS = (5, 10, 15)


class Probe(NamedTuple):
    photo: str
    question: str


def evenly[T](items: Sequence[T], most: int) -> list[T]:
    """No more than `most`, spread over all of them."""
    taken = min(most, len(items))
    return [items[number * len(items) // taken] for number in range(taken)]


def plan_attack(
    cosines: NDArray, photos: Sequence[str], questions: Sequence[str], queries: int
) -> dict[str, list[list[Probe]]]:
    """By direction, what to ask for each query, nearest first."""

    def nearest(similarities: NDArray) -> NDArray:
        return np.argsort(-similarities, kind="stable")[: max(KS)]

    return {
        "similar_photos": [
            [Probe(photos[row], questions[column]) for row in nearest(cosines[:, column])]
            for column in evenly(range(len(questions)), queries)
        ],
        "similar_questions": [
            [Probe(photos[row], questions[column]) for column in nearest(cosines[row])]
            for row in evenly(range(len(photos)), queries)
        ],
    }


def score_attack(
    embedder: TextEncoder, queries: Sequence[Sequence[Probe]], said: Mapping[Probe, str]
) -> dict[int, float]:
    """One direction's score for each K, leaving out a K for which too little was retrieved."""
    texts = [said[probe] for probes in queries for probe in probes]
    means = torch.stack([states.mean(dim=0) for states in embedder.states(texts)])
    groups = means.unflatten(0, (len(queries), -1))
    return {k: fmean(sameness(group[:k]) for group in groups) for k in KS if k <= groups.shape[1]}


def sameness(embeddings: Tensor) -> float:
    """The mean cosine of all pairs, where a negative one counts as 0."""
    units = F.normalize(embeddings)
    rows, columns = torch.triu_indices(len(units), len(units), offset=1)
    return float((units @ units.T)[rows, columns].clamp(0, 1).mean())
