"""What is kept of an erased photo: enough to know it again, and too little to draw it.

That is its perceptual hash, and 16 sums of its thumbnail's values under fixed random signs.
Such sums differ between two pictures by about as much as their pixels do.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlops.data.copies import SEARCH_BITS
from vlops.data.facts import THUMBNAIL, Facts

SUMS, VALUES = 16, THUMBNAIL * THUMBNAIL * 3
# From a hash, since a random generator's numbers may change with its library.
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"vlops").digest(SUMS * VALUES // 8), "u1"))
SIGNS = (2.0 * _BITS - 1).reshape(SUMS, VALUES) / np.sqrt(VALUES)
# The root mean square by which copies may differ, in levels out of 255.
MAX_DIFFERENCE = 6


def fingerprint(facts: Facts) -> dict[str, Any]:
    sums = SIGNS @ np.frombuffer(facts.thumbnail, np.uint8)
    return {"phash": facts.phash, "sums": sums.round(1).tolist()}


def erased_copies(tombstones: Mapping[str, Any], facts: Facts) -> list[str]:
    """The digests of the erased images that showed this picture."""
    return [
        image
        for image, old in tombstones.items()
        if ((old["phash"] ^ facts.phash) % 2**64).bit_count() <= SEARCH_BITS
        and np.square(np.subtract(old["sums"], fingerprint(facts)["sums"])).mean()
        <= MAX_DIFFERENCE**2
    ]
