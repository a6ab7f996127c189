"""Records as plain values and as Parquet."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlops.core.records import Record, Region

TEXT, TEXTS = pa.string(), pa.list_(pa.string())
REGION = pa.struct(
    {
        "box": pa.list_(pa.float64()),
        "label": TEXT,
        "spans": pa.list_(pa.list_(pa.int32())),
        "mask": TEXT,
        "crowd": pa.bool_(),
        "attributes": TEXTS,
    }
)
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
        "choices": TEXTS,
        "right_choice": pa.int32(),
        "text": TEXT,
        "context": TEXT,
        "label": TEXT,
        "translation": TEXT,
        "explanations": TEXTS,
        "regions": pa.list_(REGION),
        "size": pa.list_(pa.int32()),
    }
)
BATCH = 20_000


def to_plain(item: Record | Region) -> dict[str, Any]:
    """The fields that are set. A field added later therefore changes no existing digest."""
    plain: dict[str, Any] = {
        name: value
        for name in item.__slots__
        if (value := getattr(item, name)) or type(value) is int
    }
    if "regions" in plain:
        plain["regions"] = [to_plain(region) for region in plain["regions"]]
    return plain


def records_digest(records: Iterable[Record]) -> str:
    digest, encoder = hashlib.sha256(), json.JSONEncoder(sort_keys=True)
    for record in records:
        digest.update(encoder.encode(to_plain(record)).encode())
    return digest.hexdigest()


def write_records(path: Path, records: Sequence[Record]) -> None:
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        for start in range(0, len(records), BATCH):
            rows = [to_plain(record) for record in records[start : start + BATCH]]
            writer.write_table(pa.Table.from_pylist(rows, SCHEMA))


def read_records(path: Path, fields: Sequence[str] = ()) -> Iterator[Record]:
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(BATCH, columns=list(fields) or None):
            yield from map(
                Record,
                *(_column(batch, field) for field in dataclasses.fields(Record)),
                strict=False,
            )


def _column(batch: pa.RecordBatch, field: dataclasses.Field) -> Iterable[Any]:
    if field.name not in batch.column_names or batch[field.name].null_count == len(batch):
        return repeat(field.default)
    values = batch[field.name].to_pylist()
    if not pa.types.is_list(batch[field.name].type):
        return values
    frozen = _regions if field.name == "regions" else tuple
    return (frozen(value) if value else field.default for value in values)


def _regions(rows: list[dict[str, Any]]) -> tuple[Region, ...]:
    return tuple(
        Region(
            tuple(row["box"]),
            row["label"],
            tuple(map(tuple, row["spans"] or ())),
            row["mask"],
            bool(row["crowd"]),
            tuple(row.get("attributes") or ()),
        )
        for row in rows
    )
