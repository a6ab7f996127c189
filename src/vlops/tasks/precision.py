"""Average precision of boxes, by pycocotools."""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlops.core.records import Record, Region
from vlops.tasks.base import Result, label_key

# In a photo with nothing to find, a box that is this sure is a mistake.
FALSE_ALARM = 0.5


@dataclass(frozen=True)
class Precision:
    # COCO's mAP, over IoUs from 0.5 to 0.95, and its AP50.
    mean: float
    at_half: float
    # Over the same IoUs, with one image's boxes of all classes in one ranking.
    by_image: list[float]


def average_precision(
    records: Sequence[Record], results: Sequence[Result], class_of: Callable[[Region], str]
) -> Precision:
    from pycocotools.cocoeval import COCOeval

    truth = [
        (image, class_of(region), region.box, {"iscrowd": int(region.crowd)})
        for image, record in enumerate(records)
        for region in record.regions
    ]
    found = [
        (image, region["words"], region["box"], {"score": region["confidence"]})
        for image, result in enumerate(results)
        for region in result["regions"]
    ]
    classes = {key: n for n, key in enumerate(sorted({label_key(x[1]) for x in truth + found}))}
    with redirect_stdout(io.StringIO()):
        judge = COCOeval(*(_coco(one, classes, len(records)) for one in (truth, found)), "bbox")
        judge.params.areaRng, judge.params.maxDets = [[0, np.inf]], [100]
        judge.evaluate()
        judge.accumulate()
    # A class with nothing to find has -1.
    precision = np.ma.masked_less(judge.eval["precision"], 0)
    by_image = defaultdict(list)
    for matches in filter(None, judge.evalImgs):
        by_image[matches["image_id"]].append(matches)
    mean, at_half = (
        float(some.mean()) if some.count() else 0 for some in (precision, precision[0])
    )
    return Precision(mean, at_half, [_of_image(by_image[n]) for n in range(len(records))])


def _coco(boxes: Sequence[Any], classes: dict[str, int], images: int) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": number} for number in classes.values()],
        # Ids start at 1, since pycocotools takes a match with id 0 for none.
        "annotations": [
            {"id": number, "image_id": image, "category_id": classes[label_key(name)], **rest}
            | {"bbox": [left, top, right - left, bottom - top], "area": 1}
            for number, (image, name, (left, top, right, bottom), rest) in enumerate(boxes, 1)
        ],
    }
    coco.createIndex()
    return coco


def _of_image(by_class: Sequence[dict[str, Any]]) -> float:
    if not by_class:
        return 1
    scores, hits, ignored, crowds = (
        np.concatenate([matches[key] for matches in by_class], axis=-1)
        for key in ("dtScores", "dtMatches", "dtIgnore", "gtIgnore")
    )
    order = np.argsort(-scores, kind="stable")
    counted = ignored[:, order] == 0
    if not (things := np.count_nonzero(crowds == 0)):
        return float(not (scores[order][counted[0]] >= FALSE_ALARM).any())
    hits = (hits[:, order] > 0) & counted
    precision = hits.cumsum(axis=1) / counted.cumsum(axis=1).clip(min=1)
    return float((precision * hits).sum(axis=1).mean() / things)
