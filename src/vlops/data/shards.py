"""The project's images, each stored once whatever datasets use it.

`datasets/_images/` holds shards: `NAME.tar` has the files as they came, and `NAME.parquet` their
facts and offsets. Datasets name images by digest alone, so a shard can be rewritten without one
of its images and nothing else changes.
"""

import hashlib
import io
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.project import Project
from vlops.data import copies, tracking
from vlops.data.facts import SCHEMA, THUMBNAIL, Facts, measure
from vlops.ledger.chain import Ledger
from vlops.ledger.takedowns import tombstones

SHARD_BYTES = 256 * 2**20
SHARD_IMAGES = 20_000
INDEX = SCHEMA.append(pa.field("offset", pa.int64()))
SUMMARY = [name for name in INDEX.names if name != "thumbnail"]


class ImageStore:
    """A view of the shards that exist when it is made. With no project, it is empty."""

    def __init__(self, project: Project | None) -> None:
        self._project = project
        self._indexes = shard_indexes(project) if project else []
        self._lock = threading.Lock()

    def read(self, sha256: str) -> bytes:
        """An image's file. Threads may call this at once."""
        with self._lock:
            if sha256 not in self._places:
                raise VlopsError(f"The project stores no image with the digest {sha256}.")
            number, offset, size = self._places[sha256]
            shard = self._indexes[number].with_suffix(".tar")
            self._fetch([shard])
        with shard.open("rb", buffering=0) as file:
            file.seek(offset)
            data = file.read(size)
        if hashlib.sha256(data).hexdigest() != sha256:
            raise VlopsError(
                f"{shard} is damaged. Restore it with `dvc pull --force {tracking.pointer(shard)}`."
            )
        return data

    @cached_property
    def facts(self) -> pa.Table:
        """A row for each image: its facts but for the thumbnail, its `offset` and its `shard`."""
        return self._index

    def facts_of(self, images: Iterable[str]) -> pa.Table:
        return _rows_of(self.facts, images)

    def thumbnails(self, images: Sequence[str]) -> NDArray[np.uint8]:
        """A row of pixels for each image. Only the shards that hold them are opened."""
        found = self._thumbnails(images)
        return stack_thumbnails(found[image] for image in images)

    def copies_of(self, data: bytes) -> list[str]:
        """The digests of the stored images that are this file or show the same picture."""
        return sorted({facts.sha256 for facts in self.alike(measure(data))})

    def alike(self, sought: Facts) -> Iterator[Facts]:
        """The stored images with this picture. Of most shards, only the hashes are read."""
        self._fetch(self._indexes)
        for index in map(pq.ParquetFile, self._indexes):
            differences = copies.hashes(index.read(["phash"])) ^ np.uint64(sought.phash % 2**64)
            if near := np.flatnonzero(np.bitwise_count(differences) <= copies.SEARCH_BITS).tolist():
                table = index.read(Facts._fields)
                rows = [Facts(**table.slice(row, 1).to_pylist()[0]) for row in near]
                pixels = stack_thumbnails(facts.thumbnail for facts in rows)
                same = copies.look_alike(pixels, stack_thumbnails([sought.thumbnail]))
                yield from compress(rows, same)

    @cached_property
    def _index(self) -> pa.Table:
        self._fetch(self._indexes)
        tables = [pq.ParquetFile(index).read(SUMMARY) for index in self._indexes]
        shards = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        joined = pa.concat_tables([INDEX.empty_table().select(SUMMARY), *tables])
        return joined.append_column("shard", pa.array(shards))

    def _thumbnails(self, images: Sequence[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for shard in _rows_of(self._index, images)["shard"].unique().to_pylist():
            index = pq.ParquetFile(self._indexes[shard]).read(["sha256", "thumbnail"])
            found.update(zip(*_rows_of(index, images).to_pydict().values(), strict=True))
        return found

    @cached_property
    def _places(self) -> dict[str, tuple[int, int, int]]:
        digests, *place = self._index.select(["sha256", "shard", "offset", "file_size"]).columns
        places = zip(*(column.to_pylist() for column in place), strict=True)
        return dict(zip(digests.to_pylist(), places, strict=True))

    def _fetch(self, files: Sequence[Path]) -> None:
        if self._project:
            tracking.fetch(self._project, files)


class StagedStore(ImageStore):
    """The stored images, and those of an import that still lie in the user's files."""

    def __init__(self, project: Project | None) -> None:
        super().__init__(project)
        self._staged: dict[str, tuple[Facts, str]] = {}
        self._stored = set(self._index["sha256"].to_pylist())
        self.tombstones = tombstones(Ledger.of(project)) if project else {}

    def __contains__(self, sha256: str) -> bool:
        return sha256 in self._staged or sha256 in self._stored

    def stage(self, facts: Facts, file: Path) -> None:
        self._staged.setdefault(facts.sha256, (facts, str(file)))
        vars(self).pop("facts", None)

    def staged(self, images: Set[str]) -> list[Facts]:
        return [self._staged[image][0] for image in sorted(images & self._staged.keys())]

    def read(self, sha256: str) -> bytes:
        if sha256 not in self._staged:
            return super().read(sha256)
        file = Path(self._staged[sha256][1])
        if hashlib.sha256(data := file.read_bytes()).hexdigest() != sha256:
            raise VlopsError(f"{file} changed during the import. Run the command again.")
        return data

    @cached_property
    def facts(self) -> pa.Table:
        staged = facts_table([facts for facts, _ in self._staged.values()], SUMMARY[:-1])
        return pa.concat_tables([self._index, staged], promote_options="default")

    def _thumbnails(self, images: Sequence[str]) -> dict[str, bytes]:
        staged = {facts.sha256: facts.thumbnail for facts in self.staged(set(images))}
        return staged | super()._thumbnails(images)


def shard_folder(project: Project) -> Path:
    return project.root / "datasets" / "_images"


def shard_indexes(project: Project) -> list[Path]:
    """A shard counts from when its index has a pointer."""
    return [file.with_suffix("") for file in sorted(shard_folder(project).glob("*.parquet.dvc"))]


def read_facts(index: Path) -> list[Facts]:
    return [Facts(**row) for row in pq.ParquetFile(index).read(Facts._fields).to_pylist()]


def stack_thumbnails(thumbnails: Iterable[bytes]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL * THUMBNAIL * 3)


def facts_table(images: Sequence[Facts], columns: Sequence[str] = Facts._fields) -> pa.Table:
    fields = [SCHEMA.field(name) for name in columns]
    arrays = [pa.array([getattr(facts, f.name) for facts in images], f.type) for f in fields]
    return pa.table(arrays, pa.schema(fields))


def write_shards(folder: Path, images: Sequence[Facts], read: Callable[[str], bytes]) -> list[Path]:
    """Write images to new shards. Each archive comes before its index in the files returned."""
    files = []
    for batch in _batches(images):
        archive = folder / f"shard-{digest_of([facts.sha256 for facts in batch])[:16]}.tar"
        offsets = []
        with tarfile.open(archive, "w", format=tarfile.USTAR_FORMAT) as tar:
            for facts in batch:
                member = tarfile.TarInfo(facts.sha256)
                member.size = facts.file_size
                offsets.append(tar.offset + tarfile.BLOCKSIZE)
                tar.addfile(member, io.BytesIO(read(facts.sha256)))
        index = facts_table(batch).append_column("offset", pa.array(offsets, pa.int64()))
        pq.write_table(index, archive.with_suffix(".parquet"), use_dictionary=False)
        files += [archive, archive.with_suffix(".parquet")]
    return files


def _rows_of(table: pa.Table, images: Iterable[str]) -> pa.Table:
    return table.filter(pc.is_in(table["sha256"], pa.array(images, pa.string())))


def _batches(images: Sequence[Facts]) -> Iterator[Sequence[Facts]]:
    start = size = 0
    for end, facts in enumerate(images, 1):
        size += facts.file_size
        if size >= SHARD_BYTES or end - start == SHARD_IMAGES or end == len(images):
            yield images[start:end]
            start, size = end, 0
