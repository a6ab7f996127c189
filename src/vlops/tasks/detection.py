"""Detection: of the classes that a model was trained with, or of those that a request names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from vlops.core.records import Record, Region
from vlops.tasks.answers import Asked, pairs_of, part, whole
from vlops.tasks.base import (
    NOTHING,
    Advance,
    EncodeImages,
    Model,
    Query,
    Result,
    Score,
    ignore,
    label_key,
)
from vlops.tasks.boxes import LEAST_IOU, iou, region_at
from vlops.tasks.precision import average_precision

# Among a model's labels, it sets attributes apart from classes.
ATTRIBUTE = "attribute: "
LEAST_CONFIDENCE = 0.05
MOST_REGIONS = 100
# Of the texts that open detection trains on, the share that name something in the image.
PRESENT_SHARE = 0.6


class Detection(Asked):
    """The head gives a row for each query: its box, then its chance of each label."""

    name = "detection"
    head = "detecting"
    labelled = True
    takes = "one image"
    example: ClassVar[tuple[str, ...]] = ()
    headline_metrics = ("image_ap",)

    def has_labels(self, record: Record) -> bool:
        return bool(record.size and not record.wording)

    def request(self, record: Record) -> list[str]:
        return []

    def credits(self, record: Record) -> dict[str, float]:
        things = [region for region in record.regions if not region.crowd]
        return dict(Counter(label for region in things for label in labels_of(region)))

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and not texts

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        labels = np.array(model.labels[self.name], object)
        is_class = np.array([not label.startswith(ATTRIBUTE) for label in labels])

        def regions(rows: NDArray, size: tuple[int, int]) -> Iterator[Result]:
            for row in rows:
                best = (row[4:] * is_class).argmax()
                region = region_at(row, row[4 + best], size) | {"words": labels[best]}
                if not is_class.all():
                    names = labels[~is_class & (row[4:] > 0.5)]
                    region["attributes"] = [name.removeprefix(ATTRIBUTE) for name in names]
                yield region

        found = model.fuse(self.head, [(query.images[0], NOTHING) for query in queries])
        return [_best(regions(rows, *q.sizes)) for q, rows in zip(queries, found, strict=True)]

    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]:
        asked, *results = zip(*self.replies(model, records, encode_images, advance), strict=True)
        own, blind = (average_precision(asked, some, class_of) for some in results)
        for record, *values in zip(asked, own.by_image, blind.by_image, strict=True):
            yield part("image_ap", record, *values)
        yield whole("map", own.mean, blind.mean, len(asked))
        yield whole("ap50", own.at_half, blind.at_half, len(asked))
        if self.head == Detection.head:
            for record, *both in zip(asked, *results, strict=True):
                if things := [region for region in record.regions if region.attributes]:
                    shares = (fmean(_described(t, one) for t in things) for one in both)
                    yield part("attributes", record, *shares)


class OpenDetection(Detection):
    """Each name is grounded as a text of its own, so a few examples can teach a new class."""

    name = "open_detection"
    head = "grounding"
    takes = "one image, and the names of the classes to find"
    example = ("circle", "square")

    def request(self, record: Record) -> list[str]:
        return [record.text] if record.text else list(self.credits(record))

    def requests(self, records: Sequence[Record]) -> list[list[str]]:
        names = {label_key(name): name for record in records for name in self.credits(record)}
        return [sorted(names.values()) or [class_of(Region(()))]] * len(records)

    def credits(self, record: Record) -> dict[str, float]:
        return dict(Counter(map(class_of, record.regions)))

    def varied(self, record: Record, labels: Sequence[str], random: np.random.Generator) -> Record:
        present = list(self.credits(record))
        names = present if present and random.random() < PRESENT_SHARE else labels
        name = names[int(random.integers(len(names)))]
        regions = tuple(
            replace(region, spans=((0, len(name)),))
            for region in record.regions
            if label_key(class_of(region)) == label_key(name)
        )
        return replace(record, text=name, regions=regions)

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and texts > 0

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        # An image at a time, as a test set's images with all of its classes would fill the memory.
        return [
            _best(
                region_at(row, min(1, confidence), *query.sizes) | {"words": name}
                for name, rows in zip(
                    query.typed, model.fuse(self.head, pairs_of([query])), strict=True
                )
                for row, confidence in zip(rows, rows[:, 4:].sum(axis=1), strict=True)
                if confidence >= LEAST_CONFIDENCE
            )
            for query in queries
        ]


def class_of(region: Region) -> str:
    return region.label or "object"


def labels_of(region: Region) -> list[str]:
    return [class_of(region), *(ATTRIBUTE + name for name in region.attributes)]


def _best(regions: Iterable[Result]) -> Result:
    likely = (region for region in regions if region["confidence"] >= LEAST_CONFIDENCE)
    return {"regions": sorted(likely, key=lambda region: -region["confidence"])[:MOST_REGIONS]}


def _described(thing: Region, result: Result) -> float:
    """How far the attributes of the likeliest box on a thing are its own: 0 if there is none."""
    for region in result["regions"]:
        if iou(region["box"], thing.box) >= LEAST_IOU:
            found = set(map(label_key, region.get("attributes", ())))
            wanted = set(map(label_key, thing.attributes))
            return len(found & wanted) / len(found | wanted)
    return 0
