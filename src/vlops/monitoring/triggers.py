"""Reasons to retrain: enough new data, sustained drift, or worse scores on new labels."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.project import Project
from vlops.core.records import Record, Split
from vlops.core.settings import split_ref
from vlops.data.datasets import Dataset, open_dataset
from vlops.evaluation.scores import score_bundle
from vlops.ledger.versions import Version
from vlops.release.environments import Deployment
from vlops.release.intervals import resample
from vlops.release.prometheus import firing_alerts
from vlops.release.rules import Column
from vlops.release.settings import Gate
from vlops.serving.bundle import Manifest
from vlops.tasks import TASKS
from vlops.tasks.base import subject

log = logging.getLogger(__name__)

MOST_IMAGES_SCORED = 1000


@dataclass(frozen=True)
class _Selection(Dataset):
    """Some of a dataset's records, to be scored whatever split they are in."""

    chosen: Sequence[Record] = field(default=())

    def records(self, split: Split | None = None) -> list[Record]:
        return list(self.chosen)


def training_data(project: Project, version: Version) -> list[tuple[Dataset, Dataset]]:
    """Each dataset as the version was trained on it, and as it is now."""
    return [
        (open_dataset(project, r), open_dataset(project, split_ref(r)[0]))
        for r in version.trained_on
    ]


def added_records(then: Dataset, now: Dataset, split: Split | None = None) -> list[Record]:
    if then.digest == now.digest:
        return []
    known = set(then.records(split))
    return [record for record in now.records(split) if record not in known]


def drifted_signals(deployment: Deployment, live: Version) -> list[str]:
    """The signals whose alert is firing. Prometheus fires it only once the drift has lasted."""
    wanted = {"alertname": "VlopsDrift", "model": live.model, "version": str(live.number)}
    try:
        alerts = firing_alerts(deployment) if deployment.prometheus else []
    except VlopsError as error:
        log.warning("Drift is unknown. %s", error)
        return []
    return sorted({alert["signal"] for alert in alerts if wanted.items() <= alert.items()})


def decayed_metrics(project: Project, live: Version, gate: Gate) -> Iterator[str]:
    """Where the version scores clearly worse on records that came after it than on its test set."""
    bundle = project.store.fetch(live.bundle_key)
    tested_on = [open_dataset(project, ref) for ref in live.datasets["evaluate"]]
    tasks = [TASKS[name] for name in Manifest.read(bundle).tasks]

    def labelled(records: Sequence[Record]) -> list[Record]:
        return [record for record in records if any(task.select([record]) for task in tasks)]

    def scores(records: Sequence[Record], count: int) -> dict[tuple[str, str], Column]:
        images = set(sorted(set(map(subject, records)))[:count])
        chosen = [record for record in records if subject(record) in images]
        digest = digest_of([asdict(record) for record in chosen])
        selection = _Selection(project, "selection", 0, digest, "", None, {}, chosen)
        return Column.all_of(score_bundle(project, bundle, [selection]))

    for then, now in training_data(project, live):
        if not (added := added_records(then, now)):
            continue
        seen = then.images("train")
        new = labelled([record for record in added if seen.isdisjoint(record.images)])
        old = labelled([record for dataset in tested_on for record in dataset.records("test")])
        # Retrieval gets harder with more images, so both sides get the same number.
        count = min(MOST_IMAGES_SCORED, *(len(set(map(subject, some))) for some in (old, new)))
        if count < gate.min_images:
            continue
        before, after = scores(old, count), scores(new, count)
        for task, metric in sorted(before.keys() & after.keys()):
            columns = before[task, metric], after[task, metric]
            was, is_now = (resample(one.values, one.images, gate.confidence) for one in columns)
            if metric in TASKS[task].headline_metrics and is_now.high < was.low - gate.margin:
                yield f"{task} {metric} is {is_now.mean:.3f} on new labels, from {was.mean:.3f}"
