"""Bringing an index up to date with a dataset or folder, a committed batch at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlops.core.errors import RefusedError, unknown
from vlops.core.files import require_space
from vlops.core.images import decode_with_orientation
from vlops.core.preprocessing import squash
from vlops.core.progress import batched_with_progress
from vlops.core.project import Project
from vlops.data.facts import Facts, measure_picture
from vlops.data.fingerprints import erased_copies
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import tombstones
from vlops.ledger.versions import find_version
from vlops.search.index import Index, Place, create_index, delete_index, index_path, open_index
from vlops.search.sources import Reader, ambiguous, folder_key, list_source, source_name
from vlops.search.versions import find_indexed, load
from vlops.serving.graphs import CORES
from vlops.serving.runtime import Runtime

# The most work that an interruption loses.
IMAGES_AT_ONCE, CAPTIONS_AT_ONCE = 64, 512
# About what an image takes with an embedding of 768 numbers.
BYTES_EACH = 5000


@dataclass(frozen=True)
class Indexing:
    version: str
    # All that the index covers now, and its distinct images and captions.
    sources: list[str]
    images: int
    captions: int
    # How many images and captions this run encoded, and dropped.
    encoded: int
    dropped: int
    # Why each file or record was left out, and the files whose names are not those of images.
    skipped: dict[str, str]
    ignored: list[str]


def update_index(project: Project, ref: str, data: Path | str) -> Indexing:
    """Add a dataset or folder to a version's index, or catch up with what has changed in it."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    runtime, path = load(project, ledger, version), index_path(project, version)
    listing = list_source(project, data)
    with ledger.exclusive(path.name):
        if not path.exists():
            create_index(path)
        with open_index(path) as index:
            before = index.places_in(listing.source)
            new = listing.places - before
            require_space(path.parent, BYTES_EACH * len(new), "The index")
            index.set_source(listing.source, listing.ref, None)
            # Their embeddings stay until the sweep, since a file may only have been renamed.
            index.drop_places(before - listing.places)
            index.commit()
            reader = Reader(project, {listing.source: listing.ref})
            encoded, skipped = _add_images(index, runtime, reader, new, tombstones(ledger))
            encoded += _add_captions(index, runtime)
            # A photo may have been taken down meanwhile, or in another clone.
            index.erase(tombstones(ledger))
            dropped, now = index.sweep(), datetime.now(UTC).isoformat(timespec="seconds")
            index.set_source(listing.source, listing.ref, now)
            sources = [source_name(project, ref) for _, ref, _ in index.sources()]
            sizes = index.count("images"), index.count("captions")
    skipped = dict(sorted((listing.skipped | skipped).items()))
    return Indexing(version.ref, sources, *sizes, encoded, dropped, skipped, listing.ignored)


def remove_index(project: Project, ref: str, data: Path | str | None = None) -> dict[str, Any]:
    """Take a dataset or folder out of a version's index, or with no `data` delete the index.

    Returns the `version`, and the `sources` that are left.
    """
    ledger = Ledger.of(project)
    # A bare name must not move on to an older index each time that this is repeated.
    version = find_indexed(project, ledger, find_version(ledger, ref).ref)
    path, left = index_path(project, version), []
    with ledger.exclusive(path.name):
        if data is not None:
            with open_index(path) as index:
                index.drop_source(_indexed_source(project, index, data))
                index.sweep()
                left = [source_name(project, ref) for _, ref, _ in index.sources()]
        if not left:
            delete_index(path)
    return {"version": version.ref, "sources": left}


def _indexed_source(project: Project, index: Index, data: Path | str) -> str:
    """This goes by the index alone, as the folder may be gone."""
    refs = {source: ref for source, ref, _ in index.sources()}
    folder = folder_key(project, data)
    found = [source for source, ref in refs.items() if source == folder or data in (source, ref)]
    if not found:
        names = (source_name(project, ref) for ref in refs.values())
        raise unknown("indexed dataset or folder", str(data), names)
    if len(found) > 1 and folder in found and "/" not in str(data):
        raise ambiguous(data, refs[found[-1]])
    return folder if folder in found else found[0]


def _add_images(
    index: Index, runtime: Runtime, reader: Reader, new: set[Place], erased: Mapping[str, Any]
) -> tuple[int, dict[str, str]]:
    """Returns how many were encoded, and why each of those that were skipped was."""
    by_image: dict[str, list[Place]] = defaultdict(list)
    for place in new:
        by_image[place.image].append(place)
    known = index.keys("images").difference(index.taken_down(erased))
    before, skipped = len(known), {}
    fresh: dict[str, tuple[Facts, NDArray[np.uint8]]] = {}

    def prepare(image: str) -> str | None:
        place = by_image[image][0]
        try:
            data = reader.read(place)
            if (digest := hashlib.sha256(data).hexdigest()) not in known:
                picture, orientation = decode_with_orientation(data)
                if erased_copies(erased, facts := measure_picture(data, picture, orientation)):
                    raise RefusedError("this photo was taken down")
                fresh[digest] = facts, squash(picture, runtime.manifest.image_size)
            return digest
        except RefusedError as error:
            skipped[reader.name(place)] = str(error)
            return None

    with ThreadPoolExecutor(CORES) as threads:
        for batch in batched_with_progress("Indexing images", sorted(by_image), IMAGES_AT_ONCE):
            digests = list(threads.map(prepare, batch))
            encoded = runtime.graphs.encode_pixels([pixels for _, pixels in fresh.values()])
            for (facts, _), one in zip(fresh.values(), encoded, strict=True):
                index.add_image(facts, one.embedding)
            for image, digest in zip(batch, digests, strict=True):
                if digest:
                    index.add_places(by_image[image], digest)
            index.commit()
            known.update(fresh)
            fresh.clear()
    return len(known) - before, skipped


def _add_captions(index: Index, runtime: Runtime) -> int:
    captions = index.new_captions()
    for batch in batched_with_progress("Indexing captions", captions, CAPTIONS_AT_ONCE):
        for caption, one in zip(batch, runtime.graphs.encode_texts(batch), strict=True):
            index.add_embedding("captions", caption, one.embedding)
        index.commit()
    return len(captions)
