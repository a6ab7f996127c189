"""Searching an index: shortlist by embedding, then re-rank by match score."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from vlops.core.errors import RefusedError, UsageError
from vlops.core.images import check_file_size
from vlops.core.preprocessing import to_pixels
from vlops.core.project import Project
from vlops.data.datasets import version_numbers
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import tombstones
from vlops.ledger.versions import find_version
from vlops.search.index import Index, Kind, Place, Vector, index_path, open_index
from vlops.search.sources import Reader, is_folder, source_name
from vlops.search.versions import find_indexed, load
from vlops.serving.runtime import Runtime, check_texts
from vlops.tasks.base import Encoded
from vlops.tasks.retrieval import SHORTLIST, match_scores, rerank

MAX_TOP = 1000


@dataclass(frozen=True)
class Hit:
    # The match score, from 0 to 1. Two images have none, so theirs is the similarity.
    score: float
    # The cosine of the two embeddings.
    similarity: float
    # An image's digest, or else a caption.
    sha256: str | None
    caption: str | None
    # Everywhere that it is: paths, and records as NAME@N/ID.
    files: list[str]
    records: list[str]
    # What the image's file was called when a dataset imported it.
    name: str | None = None


@dataclass(frozen=True)
class Results:
    version: str
    # When each dataset or folder was indexed, or None if that has not finished.
    sources: dict[str, str | None]
    hits: list[Hit]
    # Files that would have been shortlisted, but have changed or gone since they were indexed.
    stale: list[str]
    notes: list[str]


def search(
    project: Project,
    ref: str,
    text: str | None = None,
    image: Path | str | None = None,
    top: int = 10,
    similar: bool = False,
) -> Results:
    """A text finds images. An image finds captions, or images if `similar` or there are none."""
    if (text is None) == (image is None) or (similar and image is None):
        raise UsageError("Give either --text or --image. --similar goes with --image.")
    if not 1 <= top <= MAX_TOP:
        raise UsageError(f"--top takes 1 to {MAX_TOP}. For more, export the index.")
    ledger = Ledger.of(project)
    version = find_indexed(project, ledger, ref)
    runtime, newest = load(project, ledger, version), find_version(ledger, ref).ref
    notes = []
    if newest != version.ref:
        notes.append(f"{newest} has no index, so {version.ref} was used. Index with it to move on.")
    query = _encode_image(runtime, Path(image)) if image else _encode_text(runtime, text or "")
    if query.truncated:
        notes.append("The text was longer than the model reads, and its end was cut.")

    with open_index(index_path(project, version)) as index:
        index.freeze()
        sources = index.sources()
        notes += _check_sources(project, version.ref, sources)
        kind: Kind = "captions" if image and not similar and index.count("captions") else "images"
        reader = Reader(project, {source: ref for source, ref, _ in sources})
        stale: list[str] = []
        nearest = _nearest(index, kind, query.embedding, reader, tombstones(ledger), stale)
        hits: list[Hit] = []
        if image and kind == "images":
            hits += (hit for hit, _ in islice(nearest, top))
        # One shortlist after another, so that the first is evaluation's whatever `top` is.
        while len(hits) < top and (shortlist := list(islice(nearest, SHORTLIST))):
            hits += _rerank(runtime, query, kind, shortlist)
    times = {source_name(project, ref): finished for _, ref, finished in sources}
    hits = hits[:top]
    names = reader.imported_names(hit.sha256 for hit in hits if hit.sha256 and hit.records)
    hits = [replace(hit, name=names.get(hit.sha256 or "")) for hit in hits]
    return Results(version.ref, times, hits, stale, notes)


def _encode_image(runtime: Runtime, file: Path) -> Encoded:
    try:
        check_file_size(file.stat().st_size)
        pixels = to_pixels(file.read_bytes(), runtime.manifest.image_size)
    except RefusedError as error:
        raise RefusedError(f"{file}: {error}.") from None
    return runtime.graphs.encode_pixels([pixels])[0]


def _encode_text(runtime: Runtime, text: str) -> Encoded:
    check_texts([text])
    return runtime.graphs.encode_texts([text])[0]


def _check_sources(
    project: Project, version: str, sources: Sequence[tuple[str, str, str | None]]
) -> Iterator[str]:
    for source, ref, finished in sources:
        name = source_name(project, ref)
        if not finished:
            yield f"Only a part of {name} is indexed. `vlops index` finishes it."
        if is_folder(source):
            if not Path(name).is_dir():
                raise RefusedError(
                    f"The index of {version} covers {name}, which is not there. Bring it back, or "
                    "`vlops index` the folder where it is now, and then --remove this one."
                )
        elif (numbers := version_numbers(project, source)) and ref != f"{source}@{numbers[-1]}":
            yield f"The index has {ref}, and the newest is {source}@{numbers[-1]}."


def _nearest(
    index: Index,
    kind: Kind,
    query: Vector,
    reader: Reader,
    erased: Mapping[str, Any],
    stale: list[str],
) -> Iterator[tuple[Hit, bytes]]:
    """What is still as it was indexed, most similar first, and each image's file."""
    keys: list[str] = []
    parts = [np.empty(0, np.float32)]
    for some, embeddings in index.embeddings(kind):
        keys += some
        parts.append(embeddings @ query)
    similarities = np.concatenate(parts)
    for row in np.argsort(-similarities, kind="stable"):
        key, similarity, data = keys[row], float(similarities[row]), b""
        places = index.places_of(kind, key)
        kept = [place for place, image in places.items() if not index.is_taken_down(image, erased)]
        if kind == "images":
            data, changed = _read_any(reader, kept, key)
            kept = [place for place in kept if place not in changed]
            stale += map(reader.name, changed)
        if kept:
            sha256, caption = (key, None) if kind == "images" else (None, key)
            names = reader.names(kept)
            yield (
                Hit(similarity, similarity, sha256, caption, names["files"], names["records"]),
                data,
            )


def _read_any(reader: Reader, places: Sequence[Place], image: str) -> tuple[bytes, list[Place]]:
    """An image's file, and the places that no longer have it."""
    found, changed = b"", []
    for place in places:
        if found and not is_folder(place.source):
            continue
        with suppress(RefusedError):
            if hashlib.sha256(data := reader.read(place)).hexdigest() == image:
                found = data
                continue
        changed.append(place)
    return found, changed


def _rerank(
    runtime: Runtime, query: Encoded, kind: Kind, shortlist: Sequence[tuple[Hit, bytes]]
) -> list[Hit]:
    """The index keeps no states, which are hundreds of times an embedding's size."""
    graphs, size = runtime.graphs, runtime.manifest.image_size
    if kind == "images":
        images = graphs.encode_pixels([to_pixels(data, size) for _, data in shortlist])
        _, [logits] = rerank(graphs, images, [query])
    else:
        texts = graphs.encode_texts([str(hit.caption) for hit, _ in shortlist])
        [logits], _ = rerank(graphs, [query], texts)
    scores = match_scores(logits)
    order = np.argsort(-logits, kind="stable")
    return [replace(shortlist[row][0], score=scores[row]) for row in order]
