"""Referring expressions: the box of the thing that a text describes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vlops.core.records import Record, Region
from vlops.tasks.answers import Answered, pairs_of
from vlops.tasks.base import Model, Query, Result
from vlops.tasks.boxes import LEAST_IOU, iou, region_at


class Referring(Answered):
    name = "referring"
    head = "referring"
    takes = "one image and one or more expressions"
    example = ("the red circle",)

    def select(self, records: Iterable[Record]) -> list[Record]:
        return super().select(one for record in records for one in _expressions(record))

    def request(self, record: Record) -> list[str]:
        named = record.wording and any(region.spans for region in record.regions)
        return [str(record.wording)] if named else []

    def target(self, record: Record, columns: Mapping[str, int]) -> Sequence[float]:
        assert record.size
        return (np.array(record.regions[0].box) / np.tile(record.size, 2)).tolist()

    def accepts(self, images: int, texts: int) -> bool:
        return images == 1 and texts > 0

    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]:
        rows = iter(model.fuse(self.head, pairs_of(queries)))
        return [
            {"regions": [self.region(next(rows), text, *query.sizes) for text in query.typed]}
            for query in queries
        ]

    def region(self, row: np.ndarray, words: str, size: tuple[int, int]) -> Result:
        return region_at(row, row[4], size) | {"words": words}

    def judge(self, record: Record, result: Result) -> float:
        box = result["regions"][0]["box"]
        return float(any(iou(box, region.box) >= LEAST_IOU for region in record.regions))


def _expressions(record: Record) -> Iterator[Record]:
    """A record for each thing that is named, with only its regions.

    Where there is one thing, the whole text describes it: RefCOCO's spans mark only the noun.
    """
    things = defaultdict(list)
    for region in record.regions:
        if region.spans and not region.crowd:
            things[region.spans].append(region)
    if len(things) == 1:
        yield replace(record, regions=tuple(*things.values()))
        return
    phrases: dict[tuple[int, int], list[Region]] = defaultdict(list)
    for spans, regions in things.items():
        for span in spans:
            phrases[span] += regions
    for (start, end), regions in phrases.items():
        own = tuple(replace(region, spans=((0, end - start),)) for region in regions)
        text = str(record.wording)[start:end]
        yield replace(record, id=f"{record.id}:{start}-{end}", caption=text, regions=own)
