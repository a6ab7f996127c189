"""Varying records that have boxes, so that their boxes, masks and words stay true."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle
from tokenizers import Tokenizer

from vlops.core.preprocessing import to_tokens
from vlops.core.recipes import Augmentation
from vlops.core.records import Record, Region
from vlops.training.things import mask_of

# A mirror or another frame could make these false.
PLACING = re.compile(
    r"\b(left|right|top|bottom|upper|lower|middle|cent(er|re)|corner|edge|side|o.clock"
    r"|(north|south)?(east|west)|(anti|counter)?clockwise)(s|most|wards?|ern|hand|handed)?\b",
    re.IGNORECASE,
)
# The most that a crop takes from each side.
MOST_CUT = 0.25


def joined(record: Record, others: Iterable[Record], tokenizer: Tokenizer) -> Record:
    """One text of as many sentences as fit. A box that several of them name is one thing."""
    for other in others:
        text = str(record.wording)
        text += " " if text.rstrip().endswith((".", "?", "!")) else ". "
        if to_tokens(tokenizer, [text + str(other.wording)])[0].overflowing:
            break
        things: dict[object, Region] = {}
        for shift, regions in ((0, record.regions), (len(text), other.regions)):
            for region in regions:
                same = things.get((region.box, region.crowd), replace(region, spans=()))
                spans = tuple((start + shift, end + shift) for start, end in region.spans)
                things[region.box, region.crowd] = replace(same, spans=same.spans + spans)
        record = replace(record, caption=text + str(other.wording), regions=tuple(things.values()))
    return record


def reframed(
    records: Sequence[Record],
    pixels: NDArray[np.uint8],
    augment: Augmentation,
    random: np.random.Generator,
) -> tuple[list[Record], NDArray[np.uint8]]:
    """One image and all the records about it, mirrored or cropped. Every box stays whole."""
    regions = [region for record in records for region in record.regions]
    names = (name for region in regions for name in (region.label, *region.attributes))
    texts = (*(record.wording for record in records), *names)
    if any(PLACING.search(text or "") for text in texts):
        return list(records), pixels
    size = np.array(records[0].size)
    boxes = np.array([region.box for region in regions]).reshape(-1, 4)
    room = np.vstack([np.hstack([boxes[:, :2], size - boxes[:, 2:]]), np.tile(MOST_CUT * size, 2)])
    cuts = (room.min(axis=0) * random.random(4) * augment.crop).astype(int)
    window = np.hstack([cuts[:2], size - cuts[2:]])
    mirrored = augment.flip and random.random() < 0.5

    scaled = window * len(pixels) / np.tile(size, 2)
    picture = Image.fromarray(pixels).resize(
        pixels.shape[:2], Image.Resampling.BICUBIC, tuple(scaled)
    )
    picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else picture
    return [_moved(one, window.tolist(), mirrored) for one in records], np.asarray(picture)


def _moved(record: Record, window: Sequence[int], mirrored: bool) -> Record:
    left, top, right, bottom = window
    regions = []
    for region in record.regions:
        x1, y1, x2, y2 = region.box
        x1, x2 = (right - x2, right - x1) if mirrored else (x1 - left, x2 - left)
        mask = None
        if region.mask:
            inside = mask_of(record, region)[top:bottom, left:right][:, :: -1 if mirrored else 1]
            mask = rle.encode(np.asfortranarray(inside))["counts"].decode()
        regions.append(replace(region, box=(x1, y1 - top, x2, y2 - top), mask=mask))
    return replace(record, regions=tuple(regions), size=(right - left, bottom - top))
