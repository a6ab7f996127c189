"""Boxes and masks, from shares of an image to its pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlops.tasks.base import Result

LEAST_IOU = 0.5


def iou(box: Sequence[float], other: Sequence[float]) -> float:
    shared = _area([*map(max, box[:2], other[:2]), *map(min, box[2:], other[2:])])
    return shared and shared / (_area(box) + _area(other) - shared)


def region_at(row: NDArray, confidence: float, size: tuple[int, int]) -> Result:
    """`row` starts with the box's corners."""
    corners = np.sort(row[:4].clip(0, 1).reshape(2, 2), axis=0) * size
    return {
        "box": [round(one) for one in corners.ravel().tolist()],
        "confidence": float(confidence),
    }


def mask_at(logits: NDArray[np.float32], size: tuple[int, int]) -> Result:
    """In COCO's compressed run-length encoding. Triton's environment has no pycocotools."""
    inside = np.asarray(Image.fromarray(logits).resize(size, Image.Resampling.BILINEAR)) > 0
    changes = np.flatnonzero(np.diff(inside.ravel(order="F"), prepend=False))
    runs = np.diff(changes, prepend=0, append=inside.size).tolist()
    characters = []
    for number, run in enumerate(runs):
        rest, more = run - (runs[number - 2] if number > 2 else 0), True
        while more:
            rest, digit = divmod(rest, 32)
            more = rest != (-1 if digit >= 16 else 0)
            characters.append(chr(48 + digit + 32 * more))
    return {"size": list(inside.shape), "counts": "".join(characters)}


def _area(box: Sequence[float]) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])
