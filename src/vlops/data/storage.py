"""Records as plain values and as Parquet."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlops.core.records import Record

TEXT, TEXTS = pa.string(), pa.list_(pa.string())
SCHEMA = pa.schema(
    {
        "id": TEXT,
        "images": TEXTS,
        "caption": TEXT,
        "question": TEXT,
        "answers": TEXTS,
        "tags": TEXTS,
        "split": TEXT,
        "group": TEXT,
    }
)
BATCH = 50_000


def to_plain(record: Record) -> dict[str, Any]:
    """The fields that are set. A field added later therefore changes no existing digest."""
    values = ((name, getattr(record, name)) for name in Record.__slots__)
    return {name: value for name, value in values if value is not None and value != ()}


def records_digest(records: Iterable[Record]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(to_plain(record), sort_keys=True).encode())
    return digest.hexdigest()


def write_records(path: Path, records: Sequence[Record]) -> None:
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        for start in range(0, len(records), BATCH):
            rows = [to_plain(record) for record in records[start : start + BATCH]]
            writer.write_table(pa.Table.from_pylist(rows, SCHEMA))


def read_records(path: Path) -> Iterator[Record]:
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(BATCH):
            for row in batch.to_pylist():
                yield Record(**{k: _frozen(v) for k, v in row.items() if v is not None})


def _frozen(value: Any) -> Any:
    return tuple(map(sys.intern, value)) if isinstance(value, list) else value
