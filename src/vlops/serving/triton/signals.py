"""Numbers that describe a request and its result, in which drift shows. None reveals content."""

import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from vlops.core.preprocessing import to_pixels

BINS = 5
THUMBNAIL = 32
# Answers and embeddings are hashed to a number below this.
HASHES = 64


class Bins(TypedDict):
    """How a signal is spread over held-out records."""

    edges: list[float]
    shares: list[float]


# By task, then signal.
Reference = dict[str, dict[str, Bins]]


def predictions(result: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The items of a result that come with a confidence, such as its answers."""
    items = (item for value in result.values() if isinstance(value, list) for item in value)
    return [item for item in items if isinstance(item, dict) and "confidence" in item]


def measure(
    images: Sequence[bytes], texts: Sequence[str], result: Mapping[str, Any]
) -> dict[str, float]:
    """The signals of a request's first image, text and prediction."""
    signals: dict[str, float] = {}
    if images:
        pixels = to_pixels(images[0], THUMBNAIL)
        signals |= {"brightness": float(pixels.mean()), "contrast": float(pixels.std())}
    if texts:
        signals["text_length"] = len(texts[0])
    for prediction in predictions(result)[:1]:
        # Unrounded, the last digits of confidences near 1 would decide the bin.
        signals["confidence"] = round(prediction["confidence"], 3)
        if "answer" in prediction:
            signals["answer"] = zlib.crc32(prediction["answer"].encode()) % HASHES
    for kind in ("image_embedding", "text_embedding"):
        for embedding in result.get(f"{kind}s", [])[:1]:
            # Embeddings that lie close together tend to share their largest component.
            signals[kind] = int(np.argmax(embedding)) % HASHES
    return signals


def make_bins(values: Sequence[float]) -> Bins:
    """Bins that hold about as many of the values each."""
    # A common answer or length gets a bin to itself, or a change from it could go unseen.
    common = [
        v
        for v, n in Counter(values).most_common(2)
        if isinstance(v, int) and n > len(values) / BINS
    ]
    quantiles = np.quantile(values, np.arange(1, BINS) / BINS)
    edges = np.unique([*quantiles, *common, *(value - 0.5 for value in common)]).tolist()
    counts = Counter(bisect_left(edges, value) for value in values)
    return Bins(edges=edges, shares=[counts[n] / len(values) for n in range(len(edges) + 1)])
