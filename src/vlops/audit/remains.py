"""Searching all that is stored for some images: files, thumbnails, features and embeddings."""

import json
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlops.audit.images import stored_records
from vlops.audit.places import Place, current_outputs, with_contents
from vlops.core.project import Project
from vlops.core.records import Record
from vlops.data import tracking
from vlops.data.datasets import Dataset
from vlops.data.holdings import splits_holding
from vlops.data.shards import shard_folder, shard_indexes
from vlops.search.index import DamagedIndexError, index_files, open_index
from vlops.search.sources import is_folder
from vlops.tasks import TASKS
from vlops.training.feature_store import text_digest
from vlops.training.records import wordings_in

# Of a tar file's first header, and of Parquet.
TAR_MAGIC, TAR_MAGIC_AT, PARQUET_MAGIC = b"ustar", 257, b"PAR1"


@dataclass(frozen=True)
class ShardFile:
    place: Place
    path: str
    images: set[str]


@dataclass(frozen=True)
class SearchIndex:
    path: Path
    # The user's own files that the embeddings are of. None if the index is damaged.
    files: set[Path] | None


def shards_with(project: Project, images: Set[str]) -> list[Path]:
    """The indexes of the checkout's shards that hold any of the images."""
    indexes = shard_indexes(project)
    tracking.fetch(project, indexes)
    return [index for index in indexes if not images.isdisjoint(_indexed(index))]


def shard_files_with(
    project: Project, places: Sequence[Place], images: Set[str]
) -> Iterator[ShardFile]:
    """Every archive and index with any of the images, in the checkout, the cache or the remote.

    They are known by content, so this finds those of other branches and of broken imports too.
    """
    guilty = {index.with_suffix("") for index in shards_with(project, images)}
    indexes = {index.with_suffix("") for index in shard_indexes(project)}

    def is_cleared(path: Path) -> bool:
        is_shard = path.parent == shard_folder(project)
        return not is_shard or path.with_suffix("") in indexes - guilty

    outputs = with_contents(places, current_outputs(project))
    cleared = {name for path, name in outputs.items() if is_cleared(Path(path))}
    suspects = [(p, p.object_path(name)) for p in places for name in p.objects().keys() - cleared]
    files = shard_folder(project).glob("shard-*")
    suspects += [(places[0], str(file)) for file in files if not is_cleared(file)]
    for place, path in suspects:
        if not images.isdisjoint(inside := _images_in(place, path)):
            yield ShardFile(place, path, inside)


def feature_owners(
    places: Sequence[Place], datasets: Sequence[Dataset], images: Set[str]
) -> set[str]:
    """The digests that the images' features are stored under, and those of their own texts.

    A frozen CLIP or SigLIP stores features of texts. One that another record has too is kept.
    """
    holding = (dataset for dataset in datasets if splits_holding(dataset, images))
    texts = set(_text_digests(r for r in _records(holding) if not images.isdisjoint(r.images)))
    # Reading every other record is slow, and most projects store no texts.
    if not features_with(places, texts):
        return set(images)
    others = (record for record in _records(datasets) if images.isdisjoint(record.images))
    return texts.difference(_text_digests(others)).union(images)


def features_with(places: Sequence[Place], digests: Set[str]) -> list[str]:
    """The keys of the feature shards that have a row for any of the digests, or might have."""
    found = set()
    for place in places:
        for key in place.keys("features", 3):
            try:
                owners = json.loads(place.fs.cat_file(f"{place.store}/{key}/images.json"))
            except FileNotFoundError, ValueError:  # Rows whose owners cannot be told.
                owners = digests
            if not digests.isdisjoint(owners):
                found.add(key)
    return sorted(found)


def scores_with(project: Project, images: Set[str]) -> list[str]:
    """The keys of the stored scores that have an example on any of the images."""
    keys = (f"scores/{name}" for name in project.store.names("scores"))
    return [key for key in keys if _may_score(project.store.fetch(key), images)]


def search_indexes_with(project: Project, marks: Mapping[str, Any]) -> Iterator[SearchIndex]:
    """Those that have an embedding of any of the fingerprinted photos, or might have."""
    for path in index_files(project):
        try:
            with open_index(path) as index:
                images = index.taken_down(marks)
                places = [place for one in images for place in index.places_of("images", one)]
        except DamagedIndexError:
            yield SearchIndex(path, None)
            continue
        if images:
            files = {project.root / p.source / p.image for p in places if is_folder(p.source)}
            yield SearchIndex(path, files)


def _records(datasets: Iterable[Dataset]) -> Iterator[Record]:
    return (record for dataset in datasets for record in stored_records(dataset))


def _text_digests(records: Iterable[Record]) -> Iterator[str]:
    return map(text_digest, wordings_in(records, TASKS))


def _may_score(scores: Path, images: Set[str]) -> bool:
    try:
        return not images.isdisjoint(pq.read_table(scores)["image"].to_pylist())
    except OSError, pa.ArrowInvalid:
        return True


def _indexed(index: object) -> list[str]:
    file = pq.ParquetFile(index)
    is_index = {"sha256", "thumbnail"} <= set(file.schema_arrow.names)
    return file.read(["sha256"])["sha256"].to_pylist() if is_index else []


def _images_in(place: Place, path: str) -> set[str]:
    images = set()
    with place.fs.open(path, "rb") as file, suppress(tarfile.TarError, pa.ArrowInvalid):
        start = place.fs.cat_file(path, start=0, end=tarfile.BLOCKSIZE)
        if start.startswith(PARQUET_MAGIC):
            images.update(_indexed(file))
        elif start.startswith(TAR_MAGIC, TAR_MAGIC_AT):
            with tarfile.open(fileobj=file, mode="r:") as archive:
                # One at a time, since an archive that was cut short still holds its first files.
                for member in archive:
                    images.add(member.name)
    return images
