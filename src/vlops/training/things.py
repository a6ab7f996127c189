"""From records' regions to what a decoder's queries should find."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle
from tokenizers import Encoding, Tokenizer

from vlops.core.errors import RefusedError
from vlops.core.preprocessing import to_tokens
from vlops.core.records import Record, Region
from vlops.modeling.objectives.segmenting import SIDE
from vlops.modeling.reading import Things
from vlops.tasks.base import Task, label_key
from vlops.tasks.detection import labels_of
from vlops.tasks.grounding import tidied, tokens_in


def things_of(
    task: Task, records: Sequence[Record], texts: Sequence[Encoding], columns: Mapping[str, int]
) -> Things:
    by_label, side = task.head == "detecting", SIDE * (task.head == "segmenting")
    most = max(1, *(len(record.regions) for record in records))
    width = len(columns) if by_label else max(map(len, texts))
    boxes, names, masks = (
        np.zeros((len(records), most, *shape), "f4") for shape in ([4], [width], [side, side])
    )
    for row, (record, text) in enumerate(zip(records, texts, strict=True)):
        assert record.size
        named = (
            (region, _columns(region, columns) if by_label else _tokens(record, region, text))
            for region in record.regions
            if not region.crowd
        )
        for number, (region, places) in enumerate(pair for pair in named if pair[1]):
            boxes[row, number] = np.array(region.box) / np.tile(record.size, 2)
            names[row, number, places] = 1 if by_label else 1 / len(places)
            if side:
                inside = Image.fromarray(mask_of(record, region).astype("f4"))
                masks[row, number] = inside.resize((side, side), Image.Resampling.BOX)
    return Things(*map(torch.from_numpy, (boxes, names, names.any(axis=-1), masks)))


def mask_of(record: Record, region: Region) -> NDArray[np.uint8]:
    assert record.size
    return rle.decode({"size": record.size[::-1], "counts": region.mask})


def with_spans_checked(records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Record]:
    """A box whose words the model cannot read would be learned as background."""
    for record in records:
        if record.wording:
            [text] = to_tokens(tokenizer, [record.wording])
            for span in (span for region in record.regions for span in region.spans):
                if not tokens_in(tidied(record.wording, span), text.offsets):
                    cause = "Raise text.max_tokens." if text.overflowing else "Mend its span."
                    raise RefusedError(
                        f"Record {record.id} has a box for characters {span[0]} to {span[1]} of "
                        f"its text, and the model reads no token there. {cause}"
                    )
        yield record


def _tokens(record: Record, region: Region, text: Encoding) -> list[int]:
    spans, offsets = (tidied(str(record.wording), span) for span in region.spans), text.offsets
    return sorted({token for span in spans for token in tokens_in(span, offsets)})


def _columns(region: Region, columns: Mapping[str, int]) -> list[int]:
    """None for a thing whose class `max_labels` has left out."""
    keys = list(map(label_key, labels_of(region)))
    return [columns[key] for key in keys if key in columns] if keys[0] in columns else []
