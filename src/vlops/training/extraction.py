"""Storing features: decoding, encoding and writing go on side by side.

A shard is a folder in the store with `rows.npy`, and `images.json` to say whose each row is. The
texts of a frozen CLIP or SigLIP checkpoint are stored the same way, under their digests.
"""

import logging
import math
import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlops.core.files import digest_of, require_space, write_json
from vlops.core.preprocessing import Wording, to_pixels
from vlops.core.progress import progress
from vlops.data.shards import ImageStore
from vlops.training.ahead import map_ahead
from vlops.training.device import best_device
from vlops.training.feature_store import Features, text_digest
from vlops.training.features import Encoder

log = logging.getLogger(__name__)

SHARD_ROWS = 1024
BATCH_ROWS = {"cpu": 4, "cuda": 128}
# The most batches that a CPU encodes at once.
SIDE_BY_SIDE = 4
# Each holds a batch of decoded images, or a shard's rows.
READERS, WRITERS = min(os.cpu_count() or 1, 12), 3

Shard = tuple[Sequence[str], list[NDArray]]


def extract_features(encoder: Encoder, images: set[str], texts: Iterable[Wording] = ()) -> Features:
    """Encode what the store has no features for, a shard at a time."""
    files, size = ImageStore(encoder.project), encoder.vision.image_size

    def read_images(digests: Sequence[str]) -> NDArray:
        return np.stack([to_pixels(files.read(one), size) for one in digests])

    _extract(encoder, "images", images, read_images, encoder.encode_pixels)
    if encoder.stores_texts:
        known = {text_digest(text): text for text in texts}
        _extract(
            encoder, "texts", known, lambda some: [*map(known.get, some)], encoder.encode_texts
        )
    return Features(encoder.project, encoder.key)


def _extract(
    encoder: Encoder,
    kind: str,
    digests: Collection[str],
    read: Callable[[Sequence[str]], Any],
    encode: Callable[[Any], NDArray],
) -> None:
    project, size = encoder.project, BATCH_ROWS[best_device().type]
    stored = Features(project, encoder.key)
    if not (missing := sorted(digest for digest in digests if digest not in stored)):
        return
    log.info("Extracting features of %d new %s, of %d in all", len(missing), kind, len(digests))
    shards = list(batched(missing, SHARD_ROWS))
    inputs = map_ahead(read, (some for shard in shards for some in batched(shard, size)), READERS)
    outputs = _encode_all(encode, inputs)

    def encoded() -> Iterator[Shard]:
        for shard in shards:
            rows: list[NDArray] = []
            for some in batched(shard, size):
                rows.append(next(outputs))
                if some[0] == missing[0]:
                    # Twice over, since the default remote is on this disk too.
                    needed = 2 * rows[0][0].nbytes * len(missing)
                    require_space(project.root, needed, "Extracting features")
                advance(len(some))
            yield shard, rows

    def write(shard: Shard) -> None:
        names, rows = shard
        with project.store.writing(f"features/{encoder.key}/{digest_of(names)}") as draft:
            draft.mkdir()
            np.save(draft / "rows.npy", np.ascontiguousarray(np.concatenate(rows)))
            write_json(draft / "images.json", names)

    with closing(outputs), progress("Extracting", len(missing)) as advance:
        list(map_ahead(write, encoded(), WRITERS))


def _encode_all(encode: Callable[[Any], NDArray], batches: Iterator[Any]) -> Generator[NDArray]:
    """Cores that share one batch wait for each other at every layer, so batches get their own."""
    yield encode(next(batches))  # Alone, since it loads the encoder.
    cores = torch.get_num_threads()
    if best_device().type != "cpu" or (at_once := math.gcd(cores, SIDE_BY_SIDE)) == 1:
        yield from map(encode, batches)
        return
    torch.set_num_threads(cores // at_once)
    try:
        yield from map_ahead(encode, batches, at_once)
    finally:
        torch.set_num_threads(cores)
