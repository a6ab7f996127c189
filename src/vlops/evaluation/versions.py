"""Scoring a registered version."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlops.core.errors import RefusedError
from vlops.core.project import Project
from vlops.core.records import Split
from vlops.core.settings import listed
from vlops.data.datasets import Dataset, open_dataset
from vlops.data.shards import ImageStore
from vlops.data.splits import overlap, ties
from vlops.evaluation.scores import examples_of, score_bundle, summarize
from vlops.evaluation.showing.captions import check_predictions, write_predictions
from vlops.evaluation.showing.report import write_report
from vlops.evaluation.showing.targets import check_target
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, ancestry, find_version
from vlops.serving.bundle import Manifest, verify_bundle
from vlops.serving.runtime import Runtime


@dataclass(frozen=True)
class Evaluation:
    version: str
    datasets: list[str]
    scores: dict[str, dict[str, dict[str, float]]]
    # The report and the predictions, if they were asked for.
    files: list[Path] = field(default_factory=list)


def evaluate_version(
    project: Project,
    ref: str,
    data: Sequence[str],
    split: Split = "test",
    report: Path | str | None = None,
    predictions: Path | str | None = None,
) -> Evaluation:
    """`report` is a page to write, and `predictions` a folder for the texts in COCO's formats."""
    if report is not None:
        check_target(Path(report), (".html", ".htm"))
    version, datasets = open_held_out(project, ref, data, split)
    bundle, refs = fetch_bundle(project, version), [dataset.ref for dataset in datasets]
    is_shown = report is not None or predictions is not None
    examples = examples_of(Manifest.read(bundle).tasks, datasets, split) if is_shown else {}
    if predictions is not None:
        check_predictions(Path(predictions), examples)
    scores, files = score_bundle(project, bundle, datasets, split), []
    if is_shown:
        runtime, images = Runtime(bundle), ImageStore(project)
    if report is not None:
        title = f"{version.ref} on the {split} split of {', '.join(refs)}"
        write_report(Path(report), title, scores, examples, runtime, images)
        files.append(Path(report))
    if predictions is not None:
        files += write_predictions(Path(predictions), examples, runtime, images)
    return Evaluation(version.ref, refs, summarize(scores), files)


def open_held_out(
    project: Project, ref: str, data: Sequence[str], split: Split
) -> tuple[Version, list[Dataset]]:
    """A version, and datasets of which it has not trained on this split."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    datasets = [open_dataset(project, name) for name in listed(data)]
    if split != "train":
        for ancestor in ancestry(ledger, version):
            refuse_overlap(project, datasets, split, ancestor.trained_on, ancestor.ref)
    return version, datasets


def refuse_overlap(
    project: Project, datasets: Sequence[Dataset], split: Split, trained_on: Sequence[str], by: str
) -> None:
    """A score on what a model has trained on, or on copies of it, proves nothing."""
    images, texts = _contents(datasets, split)
    for ref in trained_on:
        trained_images, trained_texts = _contents([open_dataset(project, ref)], "train")
        if shared := texts & trained_texts:
            raise RefusedError(
                f"{len(shared)} of the {split} texts are in the train split of {ref}, which {by} "
                f"learns from. One is {min(shared)}. Score on other data, or train without them."
            )
        if shared := overlap(project, images, trained_images):
            raise RefusedError(
                f"{len(shared)} of the {split} images, or copies of them, are in the train split "
                f"of {ref}, which {by} learns from. One is {min(shared)}. "
                "Score on other data, or train without them."
            )


def _contents(datasets: Sequence[Dataset], split: Split) -> tuple[set[str], set[str]]:
    """A split's images, and its texts that have none."""
    images, texts = set[str](), set[str]()
    for dataset in datasets:
        for record in dataset.stream("question", "text", "context", "split"):
            if record.split == split:
                images.update(record.images)
                texts.update(() if record.images else ties(record)[:1])
    return images, texts


def fetch_bundle(project: Project, version: Version) -> Path:
    folder = project.store.fetch(version.bundle_key)
    verify_bundle(folder, version.bundle)
    return folder
