"""Finding the copies of a photo: renamed, re-encoded, resized or squashed."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Hashes this close agree, but for at most one bit, in one of their four 16-bit quarters.
MAX_BITS = 7
# A search for one photo compares every hash, so it can afford to look further.
SEARCH_BITS = 12
# In a crowd of alike hashes (a fixed camera), an image meets only its nearest on either side.
NEIGHBOURS = 128
# How far the thumbnails of copies may differ, in levels out of 255: on average and anywhere.
MEAN_DIFFERENCE, LARGEST_DIFFERENCE = 7, 48
PAIRS_AT_ONCE = 8192

Rows = NDArray[np.int64]
# From images' digests to their thumbnails, a row each.
Thumbnails = Callable[[Sequence[str]], NDArray[np.uint8]]


def find_copies(some: pa.Table, others: pa.Table, thumbnails: Thumbnails) -> list[tuple[str, str]]:
    """Pairs of different files with the same picture, one from each table of facts."""
    found = [np.empty((2, 0), np.int64), *_alike_hashes(some, others)]
    left, right = np.unique(np.hstack(found), axis=1)
    digests = some["sha256"].take(left).to_pylist(), others["sha256"].take(right).to_pylist()
    pairs = [(one, other) for one, other in zip(*digests, strict=True) if one != other]
    distinct, rows = np.unique(pairs, return_inverse=True)
    pixels, copies = thumbnails(distinct.tolist()), []
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        ones, twos = rows[start : start + PAIRS_AT_ONCE].T
        copies += [pairs[start + n] for n in np.flatnonzero(look_alike(pixels[ones], pixels[twos]))]
    return copies


def look_alike(ones: NDArray[np.uint8], others: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Whether thumbnails show the same picture, row by row."""
    difference = np.abs(ones.astype(np.int16) - others)
    # Faint pictures all lie close together, so they have to agree more closely.
    contrast = np.minimum(np.ptp(ones, axis=1), np.ptp(others, axis=1))
    largest = np.clip(contrast / 4, 3, LARGEST_DIFFERENCE)
    return (difference.mean(axis=1) <= MEAN_DIFFERENCE) & (difference.max(axis=1) <= largest)


def hashes(facts: pa.Table) -> NDArray[np.uint64]:
    # `to_numpy` would import pandas, which takes longer than a search.
    return np.from_dlpack(facts["phash"].combine_chunks()).view(np.uint64)


def _alike_hashes(some: pa.Table, others: pa.Table) -> Iterator[Rows]:
    """Row numbers of close hashes, by multi-index hashing, in time linear in the tables' sizes."""
    ours, theirs = hashes(some), hashes(others)
    for quarter in range(4):
        queries, keys = _sort_keys(some, quarter), _sort_keys(others, quarter)
        query_rows, key_rows = np.argsort(queries), np.argsort(keys)
        queries, keys = queries[query_rows], keys[key_rows]
        for flip in (0, *(1 << bit for bit in range(48, 64))):
            for query, key in _neighbours(queries ^ np.uint64(flip), keys):
                left, right = query_rows[query], key_rows[key]
                close = np.bitwise_count(ours[left] ^ theirs[right]) <= MAX_BITS
                yield np.stack([left[close], right[close]])


def _sort_keys(facts: pa.Table, quarter: int) -> NDArray[np.uint64]:
    """Hashes turned so that one quarter leads, with the brightness last to order equal ones."""
    turned = hashes(facts) << 16 * quarter | hashes(facts) >> 64 - 16 * quarter
    return turned >> 8 << 8 | facts["brightness"].to_numpy().astype(np.uint64)


def _neighbours(
    queries: NDArray[np.uint64], keys: NDArray[np.uint64]
) -> Iterator[tuple[Rows, ...]]:
    """Walk outwards from each query's place in the sorted keys, while the leading quarter lasts."""
    middle = np.searchsorted(keys, queries)
    for step, start in ((1, middle), (-1, middle - 1)):
        query, key = np.arange(len(queries)), start
        for _ in range(NEIGHBOURS):
            going = (key >= 0) & (key < len(keys))
            going[going] = (queries[query[going]] ^ keys[key[going]]) >> 48 == 0
            if not going.any():
                break
            query, key = query[going], key[going]
            yield query, key
            key = key + step
