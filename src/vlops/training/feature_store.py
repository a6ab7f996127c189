"""Finding and reading stored features, with 40 bytes of memory for each.

Rows are read from their files and not mapped, since a mapping holds a file open, and a large
dataset has more shards than a process may have open files.
"""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.preprocessing import Wording
from vlops.core.project import Project

DIGEST = np.dtype("S32")


@dataclass(frozen=True)
class _Shard:
    file: Path
    # Where the first row starts, and each row's shape and type.
    offset: int
    row: np.dtype


class Features:
    """Those that the store has of an encoder when this is made. Only their listings are fetched."""

    def __init__(self, project: Project, encoder: str) -> None:
        self._store, prefix = project.store, f"features/{encoder}"
        self._keys = [f"{prefix}/{name}" for name in self._store.names(prefix)]
        with ThreadPoolExecutor() as pool:
            listings = list(pool.map(self._listing, self._keys))
        self._starts = np.cumsum([0, *map(len, listings)])
        self._digests = np.concatenate([np.empty(0, DIGEST), *listings])
        # Stable, so that of two shards with the same image, the first is always the one read.
        self._order = self._digests.argsort(kind="stable")
        self._shards: dict[int, _Shard] = {}

    def __contains__(self, digest: str) -> bool:
        return self._place(digest) is not None

    def download(self, digests: Iterable[str]) -> None:
        """Fetch the shards that hold these now, and not when they are first read."""
        for digest in digests:
            self._locate(digest)

    def read(self, digests: Iterable[str]) -> NDArray:
        places = list(map(self._locate, digests))
        rows = np.empty(len(places), places[0][0].row)
        for number, (shard, row) in enumerate(places):
            with shard.file.open("rb", buffering=0) as file:
                file.seek(shard.offset + row * shard.row.itemsize)
                if file.readinto(rows[number].data) != shard.row.itemsize:
                    raise VlopsError(f"{shard.file} is cut short. Delete its folder, and rerun.")
        return rows

    def _listing(self, key: str) -> NDArray:
        if (path := self._store.folder / key / "images.json").exists():
            text = path.read_bytes()
        else:
            remote, address = self._store.remote(f"{key}/images.json")
            text = remote.cat_file(address)
        return np.frombuffer(bytes.fromhex("".join(json.loads(text))), DIGEST)

    def _place(self, digest: str) -> int | None:
        """The digest's row, counted through all the shards."""
        sought = np.frombuffer(bytes.fromhex(digest), DIGEST)[0]
        found = self._digests.searchsorted(sought, sorter=self._order)
        is_there = found < len(self._order) and self._digests[self._order[found]] == sought
        return int(self._order[found]) if is_there else None

    def _locate(self, digest: str) -> tuple[_Shard, int]:
        if (place := self._place(digest)) is None:
            raise KeyError(digest)
        number = int(self._starts.searchsorted(place, "right")) - 1
        if number not in self._shards:
            file = self._store.fetch(self._keys[number]) / "rows.npy"
            rows = np.load(file, mmap_mode="r")
            assert rows.flags.c_contiguous
            self._shards[number] = _Shard(file, rows.offset, np.dtype((rows.dtype, rows.shape[1:])))
        return self._shards[number], place - int(self._starts[number])


def text_digest(text: Wording) -> str:
    """What a text's features are stored under."""
    return digest_of({"text": text})
