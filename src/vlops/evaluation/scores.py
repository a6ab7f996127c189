"""Scoring a bundle from encoded bytes to answers, example by example."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from vlops.core.code import code_digest
from vlops.core.errors import RefusedError
from vlops.core.files import digest_of
from vlops.core.preprocessing import to_pixels
from vlops.core.progress import progress
from vlops.core.project import Project
from vlops.core.records import Record, Split
from vlops.data.datasets import Dataset
from vlops.data.shards import ImageStore
from vlops.serving.bundle import Manifest, bundle_digest
from vlops.serving.graphs import Graphs
from vlops.serving.runtime import Runtime
from vlops.serving.sessions import MAX_BATCH
from vlops.tasks import TASKS
from vlops.tasks.answers import Asked
from vlops.tasks.base import Advance, Encoded, EncodeImages, Result, Task, ignore

# A row for each example and metric. The columns after the first are those of a `Score`.
SCORES = pa.schema(
    {
        "task": pa.string(),
        "metric": pa.string(),
        "example": pa.string(),
        "image": pa.string(),
        "tags": pa.list_(pa.string()),
        "value": pa.float64(),
        "blind": pa.float64(),
        "count": pa.int64(),
    }
)
ROWS_AT_ONCE = 10_000


def score_bundle(
    project: Project, bundle: Path, datasets: Sequence[Dataset], split: Split = "test"
) -> pa.Table:
    """The bundle's scores on each of its tasks that the datasets have labels for.

    They are kept in the store, so asking again costs nothing.
    """
    inputs = [bundle_digest(bundle), [d.digest for d in datasets], split]
    key = f"scores/{digest_of([*inputs, code_digest('serving', 'evaluation')])}.parquet"
    if not project.store.find(key):
        with project.store.writing(key) as draft:
            pq.write_table(_score(project, bundle, datasets, split), draft)
    return pq.read_table(project.store.fetch(key))


def summarize(scores: pa.Table) -> dict[str, dict[str, dict[str, float]]]:
    """By task and metric: the `value`, its `blind` control, and the `count` of examples."""
    means = scores.group_by(["task", "metric"], use_threads=False).aggregate(
        [("value", "mean"), ("blind", "mean"), ("count", "sum")]
    )
    summary: dict[str, dict[str, dict[str, float]]] = {}
    for row in means.to_pylist():
        summary.setdefault(row["task"], {})[row["metric"]] = {
            "value": row["value_mean"],
            "blind": row["blind_mean"],
            "count": row["count_sum"],
        }
    return summary


def examples_of(
    tasks: Sequence[str], datasets: Sequence[Dataset], split: Split
) -> dict[str, list[Record]]:
    """By task, the records that are scored, under the ids that the scores give them."""
    records = [replace(r, id=f"{d.name}/{r.id}") for d in datasets for r in d.records(split)]
    merged = {name: TASKS[name].merge(TASKS[name].select(records)) for name in tasks}
    return {name: chosen for name, chosen in merged.items() if chosen}


def results_of(
    task: Asked, records: Sequence[Record], runtime: Runtime, images: ImageStore
) -> Iterator[tuple[Record, Result]]:
    """Each record with the result of its request."""
    graphs, encode = for_task(runtime, task.name, images)
    with progress(f"Asking for {task.name}", len(records)) as advance:
        yield from task.results(graphs, records, encode, advance)


def for_task(
    runtime: Runtime, task: str, images: ImageStore, advance: Advance = ignore
) -> tuple[Graphs, EncodeImages]:
    """The graphs as a task uses them, and its way from stored images to their encodings."""
    graphs, size = runtime.graphs.serving(task), runtime.manifest.image_size

    def encode(digests: Sequence[str]) -> list[Encoded]:
        encoded: list[Encoded] = []
        for some in batched(digests, MAX_BATCH["image"]):
            encoded += graphs.encode_pixels([to_pixels(images.read(one), size) for one in some])
            advance(len(some))
        return encoded

    return graphs, encode


def _score(project: Project, bundle: Path, datasets: Sequence[Dataset], split: Split) -> pa.Table:
    tasks = Manifest.read(bundle).tasks
    selections = examples_of(tasks, datasets, split)
    if not selections:
        raise RefusedError(
            f"The {split} split of {', '.join(dataset.ref for dataset in datasets)} has no labels "
            f"for {' or '.join(tasks)}. Add some with `vlops data add`."
        )
    runtime, images = Runtime(bundle), ImageStore(project)
    total = sum(_work(TASKS[name], chosen) for name, chosen in selections.items())
    tables = []
    with progress("Scoring", total) as advance:
        for name, chosen in selections.items():
            graphs, encode = for_task(runtime, name, images, advance)
            for some in batched(TASKS[name].score(graphs, chosen, encode, advance), ROWS_AT_ONCE):
                rows = [{"task": name, **vars(score)} for score in some]
                tables.append(pa.Table.from_pylist(rows, SCORES))
    return pa.concat_tables(tables)


def _work(task: Task, records: Sequence[Record]) -> int:
    """The images to encode, and the requests to answer. One with an image has a blind twin."""
    requests = isinstance(task, Asked) * len(records) * (2 if task.images_asked else 1)
    return len({image for record in records for image in record.images}) + requests
