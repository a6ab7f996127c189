"""A version's index: one SQLite file, named by the digest of the bundle that fills it.

It has an embedding for each distinct image and caption, and the places where those were found.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlops.core.errors import VlopsError
from vlops.core.files import atomic
from vlops.core.project import Project
from vlops.data.facts import Facts
from vlops.data.fingerprints import erased_copies
from vlops.ledger.versions import Version

FORMAT = 1
ROWS_AT_ONCE = 1024
LOCK_WAIT_SECONDS = 600
# Large pages waste little room around an embedding. The facts are there so that a takedown can
# recognise a photo's copies, and lie apart so that a search need not read them.
SCHEMA = f"""
    PRAGMA page_size = 32768;
    PRAGMA user_version = {FORMAT};
    CREATE TABLE sources (source TEXT PRIMARY KEY, ref TEXT, finished TEXT);
    CREATE TABLE images (key TEXT PRIMARY KEY, embedding BLOB);
    CREATE TABLE captions (key TEXT PRIMARY KEY, embedding BLOB);
    CREATE TABLE facts ({", ".join(Facts._fields)}, PRIMARY KEY (sha256));
    CREATE TABLE places (
        source TEXT, image TEXT, stamp TEXT, record TEXT, caption TEXT, sha256 TEXT
    );
    CREATE INDEX by_source ON places (source, image);
    CREATE INDEX by_caption ON places (caption);
    CREATE INDEX by_sha256 ON places (sha256);
"""

# An image's key is the SHA-256 of its file, and a caption's is its text.
Kind = Literal["images", "captions"]
PLACED_BY: dict[Kind, str] = {"images": "sha256", "captions": "caption"}
Vector = NDArray[np.float32]


class DamagedIndexError(VlopsError):
    pass


class Place(NamedTuple):
    """A folder's file, or an image of a dataset's record."""

    source: str
    # What the source knows the image by, and what changes whenever its bytes may have.
    image: str
    stamp: str = ""
    record: str | None = None
    caption: str | None = None


class Index:
    """Changes last once they are committed, or when the index is closed without an error."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._run = connection.execute
        self.commit = connection.commit

    def sources(self) -> list[tuple[str, str, str | None]]:
        """Each source's key, its version or folder, and when its indexing finished, if it did."""
        return self._run("SELECT * FROM sources ORDER BY source").fetchall()

    def keys(self, kind: Kind) -> set[str]:
        return {key for (key,) in self._run(f"SELECT key FROM {kind}")}

    def count(self, kind: Kind) -> int:
        return int(self._run(f"SELECT count(*) FROM {kind}").fetchone()[0])

    def embeddings(self, kind: Kind) -> Iterator[tuple[Sequence[str], Vector]]:
        """Keys and their embeddings, some rows at a time."""
        cursor = self._run(f"SELECT key, embedding FROM {kind}")
        while rows := cursor.fetchmany(ROWS_AT_ONCE):
            keys, blobs = zip(*rows, strict=True)
            yield keys, np.frombuffer(b"".join(blobs), "<f4").reshape(len(keys), -1)

    def places_in(self, source: str) -> set[Place]:
        rows = self._run("SELECT * FROM places WHERE source = ?", [source])
        return {Place(*row[:-1]) for row in rows}

    def places_of(self, kind: Kind, key: str) -> dict[Place, str]:
        """Where an image or caption was found, and the digest of the image there."""
        query = f"SELECT * FROM places WHERE {PLACED_BY[kind]} = ? ORDER BY source, record, image"
        return {Place(*row[:-1]): row[-1] for row in self._run(query, [key])}

    def new_captions(self) -> list[str]:
        query = "SELECT caption FROM places WHERE caption NOT NULL EXCEPT SELECT key FROM captions"
        return [caption for (caption,) in self._run(query)]

    def is_taken_down(self, image: str, tombstones: Mapping[str, Any]) -> bool:
        rows = self._run("SELECT * FROM facts WHERE sha256 = ?", [image])
        return image in tombstones or any(erased_copies(tombstones, Facts(*row)) for row in rows)

    def taken_down(self, tombstones: Mapping[str, Any]) -> list[str]:
        """The images that show any of these photos."""
        rows = self._run("SELECT * FROM facts") if tombstones else ()
        return [row[0] for row in rows if erased_copies(tombstones, Facts(*row))]

    def set_source(self, source: str, ref: str, finished: str | None) -> None:
        self._run("REPLACE INTO sources VALUES (?, ?, ?)", [source, ref, finished])

    def add_embedding(self, kind: Kind, key: str, embedding: Vector) -> None:
        self._run(f"REPLACE INTO {kind} VALUES (?, ?)", [key, embedding.astype("<f4").tobytes()])

    def add_image(self, facts: Facts, embedding: Vector) -> None:
        self._run(f"REPLACE INTO facts VALUES ({', '.join('?' * len(facts))})", facts)
        self.add_embedding("images", facts.sha256, embedding)

    def add_places(self, places: Iterable[Place], image: str) -> None:
        rows = ((*place, image) for place in places)
        self._connection.executemany("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?)", rows)

    def drop_places(self, places: Iterable[Place]) -> None:
        same = " AND ".join(f"{field} IS ?" for field in Place._fields)
        self._connection.executemany(
            f"DELETE FROM places INDEXED BY by_source WHERE {same}", places
        )

    def drop_source(self, source: str) -> None:
        for table in ("places", "sources"):
            self._run(f"DELETE FROM {table} WHERE source = ?", [source])

    def sweep(self) -> int:
        """Drop the images and captions that are nowhere any more, and count them."""
        self._run("DELETE FROM facts WHERE sha256 NOT IN (SELECT sha256 FROM places)")
        return self._sweep("images") + self._sweep("captions")

    def erase(self, tombstones: Mapping[str, Any]) -> None:
        """Leave no byte of these photos or their copies, nor of captions that only they have."""
        if not (images := [(image,) for image in self.taken_down(tombstones)]):
            return
        for table, column in (("places", "sha256"), ("facts", "sha256"), ("images", "key")):
            self._connection.executemany(f"DELETE FROM {table} WHERE {column} = ?", images)
        self._sweep("captions")
        self.commit()
        # Rows that were moved between pages may have left copies in the gaps.
        self._run("VACUUM")

    def freeze(self) -> None:
        """From here on, read the index as it is now. Writers wait."""
        self._run("BEGIN")

    def _sweep(self, kind: Kind) -> int:
        placed = f"SELECT 1 FROM places WHERE {PLACED_BY[kind]} = key"
        return self._run(f"DELETE FROM {kind} WHERE NOT EXISTS ({placed})").rowcount


def index_folder(project: Project) -> Path:
    return project.state / "indexes"


def index_path(project: Project, version: Version) -> Path:
    return index_folder(project) / f"{version.ref}-{version.bundle}.db"


def index_files(project: Project) -> list[Path]:
    return sorted(index_folder(project).glob("*.db"))


def parts_of(path: Path) -> list[Path]:
    """An index, and the journal that a killed command may have left."""
    return [file for file in (path, path.with_name(f"{path.name}-journal")) if file.exists()]


def delete_index(path: Path) -> None:
    for file in parts_of(path):
        file.unlink()


def create_index(path: Path) -> None:
    # SQLite would play a deleted index's journal into the new one.
    delete_index(path)
    with atomic(path) as draft, closing(sqlite3.connect(draft)) as connection:
        connection.executescript(SCHEMA)


@contextmanager
def open_index(path: Path) -> Iterator[Index]:
    address = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, timeout=LOCK_WAIT_SECONDS, uri=True)) as connection:
            [format] = connection.execute("PRAGMA user_version").fetchone()
            if format > FORMAT:
                raise VlopsError(f"The index {path} is from a newer vlops. Upgrade vlops.")
            if not format:
                raise sqlite3.DatabaseError("it is empty")
            connection.execute("PRAGMA secure_delete = ON")
            yield Index(connection)
            connection.commit()
    except sqlite3.OperationalError as error:
        raise VlopsError(f"The index {path} cannot be used: {error}.") from None
    except sqlite3.DatabaseError as error:
        raise DamagedIndexError(
            f"The index {path} is damaged: {error}. Delete it, and run `vlops index` again."
        ) from None
