"""Referring segmentation: the pixels of what a text describes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from vlops.core.records import Record
from vlops.tasks.base import Result, Score
from vlops.tasks.boxes import mask_at
from vlops.tasks.referring import Referring

# Each mask is made at the size of the photo.
MOST_EXPRESSIONS = 16
THRESHOLDS = (0.5, 0.7, 0.9)


class Segmentation(Referring):
    """The head gives the best box and its chance, and then a square of logits."""

    name = "segmentation"
    head = "segmenting"
    takes = f"one image and 1 to {MOST_EXPRESSIONS} expressions"
    headline_metrics = ("mask_iou",)

    def has_labels(self, record: Record) -> bool:
        return super().has_labels(record) and all(region.mask for region in record.regions)

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and 0 < texts <= MOST_EXPRESSIONS

    def region(self, row: np.ndarray, words: str, size: tuple[int, int]) -> Result:
        logits = row[5:].reshape(math.isqrt(len(row) - 5), -1)
        return super().region(row, words, size) | {"mask": mask_at(logits, size)}

    def judge(self, record: Record, result: Result) -> float:
        from pycocotools import mask as rle

        found = result["regions"][0]["mask"]
        wanted = rle.merge([found | {"counts": region.mask} for region in record.regions])
        return float(rle.iou([found], [wanted], [False])[0, 0])

    def derive(self, judged: Sequence[tuple[Record, Score]]) -> Iterator[Score]:
        for least in THRESHOLDS:
            for _, score in judged:
                value, blind = float(score.value >= least), float(score.blind >= least)
                yield replace(
                    score, metric=f"precision_{100 * least:.0f}", value=value, blind=blind
                )
