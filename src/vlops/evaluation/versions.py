"""Scoring a registered version."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vlops.core.errors import RefusedError
from vlops.core.project import Project
from vlops.core.records import Split
from vlops.core.settings import listed
from vlops.data.datasets import Dataset, open_dataset
from vlops.data.splits import overlap
from vlops.evaluation.scores import score_bundle, summarize
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, ancestry, find_version
from vlops.serving.bundle import verify_bundle


@dataclass(frozen=True)
class Evaluation:
    version: str
    datasets: list[str]
    scores: dict[str, dict[str, dict[str, float]]]


def evaluate_version(
    project: Project, ref: str, data: Sequence[str], split: Split = "test"
) -> Evaluation:
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    datasets = [open_dataset(project, name) for name in listed(data)]
    if split != "train":
        for ancestor in ancestry(ledger, version):
            refuse_overlap(project, datasets, split, ancestor.trained_on, ancestor.ref)
    scores = score_bundle(project, fetch_bundle(project, version), datasets, split)
    return Evaluation(version.ref, [dataset.ref for dataset in datasets], summarize(scores))


def refuse_overlap(
    project: Project, datasets: Sequence[Dataset], split: Split, trained_on: Sequence[str], by: str
) -> None:
    """A score on images that a model has trained on, or on copies of them, proves nothing."""
    held_out = {image for dataset in datasets for image in dataset.images(split)}
    for ref in trained_on:
        if shared := overlap(project, held_out, open_dataset(project, ref).images("train")):
            raise RefusedError(
                f"{len(shared)} of the {split} images, or copies of them, are in the train split "
                f"of {ref}, which {by} learns from. One is {min(shared)}. "
                "Score on other data, or train without them."
            )


def fetch_bundle(project: Project, version: Version) -> Path:
    folder = project.store.fetch(version.bundle_key)
    verify_bundle(folder, version.bundle)
    return folder
