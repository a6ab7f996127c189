"""Which splits of a dataset hold an image, without reading its records.

Each version has a sorted index on this machine, of 8 bytes an image: the first 62 bits of its
digest, and then its split. One that is missing is made again.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vlops.core.files import atomic
from vlops.core.records import SPLITS, Split
from vlops.data import tracking
from vlops.data.datasets import Dataset


def splits_holding(dataset: Dataset, images: Iterable[str]) -> list[Split]:
    """Records that a takedown hides count too."""
    index = np.load(index_file(dataset), mmap_mode="r")
    keys = _keys(images, np.arange(len(SPLITS))[:, None])
    found = np.searchsorted(index, keys, "right") > np.searchsorted(index, keys)
    return [split for split, row in zip(SPLITS, found, strict=True) if row.any()]


def index_file(dataset: Dataset) -> Path:
    path = index_path(dataset)
    if not path.exists():
        tracking.fetch(dataset.project, [dataset.path])
        with atomic(path) as draft:
            np.save(draft, _make_index(dataset.path))
    return path


def index_path(dataset: Dataset) -> Path:
    return dataset.project.state / "holdings" / f"{dataset.digest}.npy"


def index_is_right(dataset: Dataset) -> bool:
    try:
        return np.array_equal(np.load(index_file(dataset)), _make_index(dataset.path))
    except ValueError, EOFError:
        return False


def _make_index(records: Path) -> NDArray[np.uint64]:
    parts = [np.empty(0, np.uint64)]
    for batch in pq.ParquetFile(records).iter_batches(columns=["images", "split"]):
        images, splits = batch["images"], [SPLITS.index(s) for s in batch["split"].to_pylist()]
        sizes = [size or 0 for size in images.value_lengths().to_pylist()]
        parts.append(_keys(images.flatten().to_pylist(), np.repeat(splits, sizes)))
    return np.unique(np.concatenate(parts))


def _keys(images: Iterable[str], splits: NDArray) -> NDArray[np.uint64]:
    starts = np.frombuffer(bytes.fromhex("".join(image[:16] for image in images)), ">u8")
    return starts >> 2 << 2 | splits.astype(np.uint64)
