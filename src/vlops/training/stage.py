"""Pretraining and fine-tuning are the same thing: phases, run over the model so far."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tokenizers import Tokenizer

from vlops.core.project import Project
from vlops.core.recipes import Phase
from vlops.core.records import Record, Split
from vlops.data.datasets import open_dataset
from vlops.modeling.model import TOKENIZER, Description, Model, describe
from vlops.modeling.tokenizer import check_coverage, learn_tokenizer, pretrained_tokenizer
from vlops.tasks import TASKS
from vlops.tasks.base import Task, label_key
from vlops.training.batches import Examples, Mixer
from vlops.training.features import Encoder, extract_features
from vlops.training.loop import train_phase, validation_losses
from vlops.training.ranks import one_first
from vlops.training.resume import Curve

log = logging.getLogger(__name__)

SPLITS: tuple[Split, ...] = ("train", "val")


@dataclass
class Trained:
    model: Model
    curve: Curve = field(default_factory=list)
    validation_losses: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Job:
    """A phase, cut down to the draws that its data has labels for."""

    phase: Phase
    records: dict[Split, list[Record]]

    @property
    def tasks(self) -> list[str]:
        return sorted({draw.task for draw in self.phase.mix.values()})


def images_needed(project: Project, data: Sequence[str], tasks: Sequence[str]) -> set[str]:
    """Test images are not among them: only the bundle ever sees those."""
    return _images(_records(project, data), tasks)


def train(
    project: Project,
    description: Description,
    phases: Sequence[Phase],
    *,
    start: Path | None,
    seed: int,
    run: str,
    title: str,
) -> Trained | None:
    """Train the checkpoint at `start`, or a new model. None if the data has nothing to teach.

    `run` is a digest of all that decides the result. Snapshots are kept under it.
    """
    jobs = _jobs(project, phases)
    if not jobs:
        return None
    log.info("%s on %s", title, ", ".join(sorted({task for job in jobs for task in job.tasks})))
    model = _starting_model(project, description, jobs, start, seed)
    trained, vision = Trained(model), description.architecture.vision
    encoder = Encoder(project, vision, description.revisions.get(vision.backbone))
    for number, job in enumerate(jobs):
        with one_first():
            features = extract_features(encoder, _images(job.records, job.tasks))
        examples = {
            split: {task: Examples(TASKS[task], records, model, features) for task in job.tasks}
            for split, records in job.records.items()
        }
        curve = train_phase(
            model,
            job.phase,
            Mixer(job.phase, examples["train"], seed + number),
            seed=seed + number,
            store=project.store,
            run=f"{run}/{number}",
            title=title,
        )
        done = trained.curve[-1]["step"] if trained.curve else 0
        trained.curve += [point | {"step": done + point["step"]} for point in curve]
        trained.validation_losses |= validation_losses(model, job.phase, examples["val"])
    return trained


def _records(project: Project, data: Sequence[str]) -> dict[Split, list[Record]]:
    datasets = [open_dataset(project, ref) for ref in data]
    return {split: [r for dataset in datasets for r in dataset.records(split)] for split in SPLITS}


def _images(records: dict[Split, list[Record]], tasks: Sequence[str]) -> set[str]:
    chosen = (TASKS[task].select(some) for task in tasks for some in records.values())
    return {image for some in chosen for record in some for image in record.images}


def _jobs(project: Project, phases: Sequence[Phase]) -> list[_Job]:
    jobs = []
    for phase in phases:
        records = _records(project, phase.data or ())
        mix = {name: d for name, d in phase.mix.items() if TASKS[d.task].select(records["train"])}
        if mix:
            jobs.append(_Job(phase.model_copy(update={"mix": mix}), records))
    return jobs


def _starting_model(
    project: Project, description: Description, jobs: list[_Job], start: Path | None, seed: int
) -> Model:
    architecture = description.architecture
    records = [record for job in jobs for record in job.records["train"]]
    draws = [draw for job in jobs for draw in job.phase.mix.values()]
    # Only what this stage trains is served: earlier heads no longer fit the weights below them.
    tasks = sorted({draw.task for draw in draws if TASKS[draw.task].head in draw.objectives})
    labels = dict(describe(start).labels) if start else {}
    for task in tasks:
        if chosen := _choose_labels(TASKS[task], records, architecture.max_labels):
            labels[task] = chosen

    text = architecture.text
    if text.backbone:
        folder = description.folder(text.backbone, project.root)
        tokenizer = pretrained_tokenizer(folder, text.max_tokens)
    elif start:
        tokenizer = Tokenizer.from_file(str(start / TOKENIZER))
    else:
        texts = [one for task in TASKS.values() for one in task.texts(records)]
        tokenizer = learn_tokenizer(texts, text.max_tokens)
    for task in sorted({draw.task for draw in draws}):
        check_coverage(tokenizer, TASKS[task].texts(records))

    torch.manual_seed(seed)
    description = description.model_copy(update={"tasks": tasks, "labels": labels})
    model = Model(description, tokenizer, project.root)
    if start:
        model.inherit(start)
    return model


def _choose_labels(task: Task, records: Sequence[Record], limit: int) -> list[str]:
    """The labels that earn the most credit, each as it is most often spelled."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for record in task.select(records):
        for label, credit in task.targets(record).items():
            spellings[label_key(label)].update({label: credit})
    commonest = sorted(spellings, key=lambda key: (-spellings[key].total(), key))[:limit]
    return [spellings[key].most_common(1)[0][0] for key in sorted(commonest)]
