"""Scoring a bundle from encoded bytes to answers, example by example."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from vlops.tasks.base import Encoded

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


def _score(project: Project, bundle: Path, datasets: Sequence[Dataset], split: Split) -> pa.Table:
    tasks = Manifest.read(bundle).tasks
    selections = examples_of(tasks, datasets, split)
    if not selections:
        raise RefusedError(
            f"The {split} split of {', '.join(dataset.ref for dataset in datasets)} has no labels "
            f"for {' or '.join(tasks)}. Add some with `vlops data add`."
        )
    runtime, images = Runtime(bundle), ImageStore(project)
    total = sum(len({one for r in chosen for one in r.images}) for chosen in selections.values())
    with progress("Scoring", total) as advance:

        def encode_images(graphs: Graphs, digests: Sequence[str]) -> list[Encoded]:
            encoded: list[Encoded] = []
            for start in range(0, len(digests), MAX_BATCH["image"]):
                files = map(images.read, digests[start : start + MAX_BATCH["image"]])
                pixels = [to_pixels(file, runtime.manifest.image_size) for file in files]
                encoded += graphs.encode_pixels(pixels)
                advance(len(pixels))
            return encoded

        rows = [
            {"task": name, **vars(score)}
            for name, chosen in selections.items()
            for graphs in [runtime.graphs.serving(name)]
            for score in TASKS[name].score(graphs, chosen, partial(encode_images, graphs))
        ]
    return pa.Table.from_pylist(rows, SCORES)
