"""How sure a mean score is, when the examples about one image are not independent."""

from dataclasses import dataclass
from math import ceil
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Outcome = Literal["pass", "fail", "inconclusive"]

# The draws are made in rounds, to bound their memory.
DRAWS, ROUNDS = 4000, 40
# Plain resampling is certain of thirty equal results. So half an image with the worst score, and
# half a one with the best, join the real ones, as in Jeffreys's interval for a proportion.
PRIOR_IMAGES = 0.5


@dataclass(frozen=True)
class Interval:
    """A mean, and bounds that each hold with the confidence that was asked for."""

    mean: float
    low: float
    high: float
    examples: int
    images: int

    def judge(self, threshold: float, min_images: int) -> Outcome:
        """Whether the true mean is above the threshold."""
        if self.images < min_images:
            return "inconclusive"
        if self.low > threshold:
            return "pass"
        return "fail" if self.high < threshold else "inconclusive"

    def examples_to_settle(self, threshold: float, min_images: int) -> int | None:
        """About how many more examples would settle it, if the mean stays where it is."""
        gap = self.mean - threshold
        if gap == 0:
            return None
        reach = self.mean - self.low if gap > 0 else self.high - self.mean
        growth = max((reach / gap) ** 2, min_images / self.images)
        return max(1, ceil(self.examples * (growth - 1)))


def resample(
    values: NDArray[np.float64], images: ArrayLike, confidence: float, worst: float = 0
) -> Interval:
    """The Bayesian bootstrap of a mean, by image. For paired differences, `worst` is -1.

    Scores are taken to reach 1, or as far as any of these does, since CIDEr-D goes above it.
    """
    _, rows = np.unique(images, return_inverse=True)
    totals = np.column_stack([np.bincount(rows, values), np.bincount(rows)])
    # Images with the same totals can share one weight, which makes a large set as quick as a small.
    kinds, counts = np.unique(totals, axis=0, return_counts=True)
    size = len(values) / len(totals)
    best = size * max(1, np.abs(values).max())
    kinds = np.vstack([kinds, [worst * best, size], [best, size]])
    shapes = np.append(counts, [PRIOR_IMAGES, PRIOR_IMAGES])
    random = np.random.default_rng(0)
    weights = (random.standard_gamma(shapes, (DRAWS // ROUNDS, len(shapes))) for _ in range(ROUNDS))
    sums = np.vstack([some @ kinds for some in weights])
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [1 - confidence, confidence])
    return Interval(float(values.mean()), float(low), float(high), len(values), len(totals))
