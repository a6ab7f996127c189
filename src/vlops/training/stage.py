"""Pretraining and fine-tuning are the same thing: phases, run over the model so far."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path

import torch
from tokenizers import Tokenizer

from vlops.core.errors import RefusedError
from vlops.core.preprocessing import Wording, to_tokens
from vlops.core.project import Project
from vlops.core.recipes import Draw, Phase
from vlops.core.records import Record, Split
from vlops.core.script import BECAUSE, END
from vlops.modeling.encoders.aligned import aligned_tokenizer
from vlops.modeling.heads import OBJECTIVES, missing_foundation
from vlops.modeling.model import Description, Model, describe
from vlops.modeling.querying import FINDERS
from vlops.modeling.tokenizer import (
    TEXTS_CHECKED,
    check_coverage,
    learn_tokenizer,
    learn_writers_tokenizer,
    pretrained_tokenizer,
    writers_tokenizer,
)
from vlops.serving.bundle import TOKENIZER
from vlops.tasks import TASKS
from vlops.tasks.base import Task, label_key
from vlops.training.batches import Examples, Mixer
from vlops.training.extraction import extract_features
from vlops.training.feature_store import Features, text_digest
from vlops.training.features import Encoder
from vlops.training.loop import train_phase, validation_losses
from vlops.training.ranks import one_first
from vlops.training.records import Streamed, examples_in, selected, wordings_in
from vlops.training.resume import Curve

log = logging.getLogger(__name__)

SPLITS: tuple[Split, ...] = ("train", "val")


@dataclass
class Trained:
    model: Model
    curve: Curve = field(default_factory=list)
    validation_losses: dict[str, float] = field(default_factory=dict)


def images_needed(project: Project, data: Sequence[str], tasks: Sequence[str]) -> set[str]:
    """Test images are not among them: only the bundle ever sees those."""
    chosen = examples_in(Streamed(project, data, SPLITS), tasks)
    return {image for _, record in chosen for image in record.images}


def texts_needed(project: Project, data: Sequence[str], tasks: Sequence[str]) -> Iterator[Wording]:
    return wordings_in(Streamed(project, data, SPLITS), tasks)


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
    phases = list(_with_labels(project, phases, title))
    if not phases:
        return None
    log.info("%s on %s", title, ", ".join(sorted({task for one in phases for task in _tasks(one)})))
    records = Streamed(project, [ref for phase in phases for ref in phase.data or ()], ["train"])
    draws = [draw for phase in phases for draw in phase.mix.values()]
    model = _starting_model(project, description, records, draws, start, seed)
    trained = Trained(model)
    encoder = Encoder.of(project, description.architecture, description.revisions)
    for number, phase in enumerate(phases):
        data, tasks = phase.data or (), _tasks(phase)
        features = _features(encoder, data, tasks)
        splits = {split: Streamed(project, data, [split]) for split in SPLITS}
        examples = {
            split: {t: Examples(TASKS[t], some, model, features, project.state) for t in tasks}
            for split, some in splits.items()
        }
        curve = train_phase(
            model,
            phase,
            Mixer(phase, examples["train"], seed + number),
            seed=seed + number,
            store=project.store,
            run=f"{run}/{number}",
            title=title,
        )
        done = trained.curve[-1]["step"] if trained.curve else 0
        trained.curve += [point | {"step": done + point["step"]} for point in curve]
        trained.validation_losses |= validation_losses(model, phase, examples["val"])
    return trained


def untrained(project: Project, description: Description) -> Model:
    """A CLIP or SigLIP checkpoint as it is, which needs no training to be of use."""
    served = Draw(task="retrieval", objectives={"contrastive": 1, "matching": 1})
    return _starting_model(project, description, [], [served], None, 0)


def _tasks(phase: Phase) -> list[str]:
    return sorted({draw.task for draw in phase.mix.values()})


def _with_labels(project: Project, phases: Sequence[Phase], title: str) -> Iterator[Phase]:
    """The phases, cut down to the draws that their data has labels for."""
    for phase in phases:
        records = Streamed(project, phase.data or (), ["train"])
        taught = [task for task in _tasks(phase) if _teaches(TASKS[task], records)]
        if rest := ", ".join(task for task in _tasks(phase) if task not in taught):
            data = ", ".join(phase.data or ())
            log.info("%s leaves out %s: no labels in the train split of %s", title, rest, data)
        if mix := {name: draw for name, draw in phase.mix.items() if draw.task in taught}:
            yield phase.model_copy(update={"mix": mix})


def _teaches(task: Task, records: Iterable[Record]) -> bool:
    """Photos with nothing to find teach something only beside those that have something."""
    return any(record.regions or task.head not in FINDERS for record in selected(task, records))


def _features(encoder: Encoder, data: Sequence[str], tasks: Sequence[str]) -> Features:
    project = encoder.project
    images = images_needed(project, data, tasks)
    with one_first():
        features = extract_features(encoder, images, texts_needed(project, data, tasks))
        features.download(images)
        if encoder.stores_texts:
            features.download(map(text_digest, texts_needed(project, data, tasks)))
    return features


def _spread(texts: Iterable[Wording], most: int) -> list[Wording]:
    """An even sample of fewer than `most`, from one pass."""
    kept: list[Wording] = []
    stride = 1
    for number, text in enumerate(texts):
        if number % stride == 0:
            kept.append(text)
        if len(kept) >= most:
            kept, stride = kept[::2], 2 * stride
    return kept


def _starting_model(
    project: Project,
    description: Description,
    records: Iterable[Record],
    draws: Sequence[Draw],
    start: Path | None,
    seed: int,
) -> Model:
    # Only what this stage trains is served: earlier heads no longer fit the weights below them.
    taught = (t for t in TASKS.values() if any(t.is_taught_by(d.task, d.objectives) for d in draws))
    tasks = sorted(task.name for task in taught)
    heads = {OBJECTIVES[name][0] for draw in draws for name in draw.objectives}
    heads |= set(describe(start).heads if start else ())
    labels = dict(describe(start).labels) if start else {}
    for name in (name for name in tasks if TASKS[name].labelled):
        labels[name] = _choose_labels(TASKS[name], records, description.architecture.max_labels)

    # The plan had the draw that another builds on, but its data may have had no labels for it.
    if fault := missing_foundation(description.architecture, heads):
        raise RefusedError(fault)

    tokenizer = _tokenizer(project, description, records, start)
    for name in sorted({draw.task for draw in draws}):
        texts = (_texts if description.architecture.writer else wordings_in)(records, [name])
        check_coverage(tokenizer, _spread(texts, TEXTS_CHECKED))

    facts: dict[str, object] = {"tasks": tasks, "labels": labels, "heads": sorted(heads)}
    if (writer := description.architecture.writer) and writer.vocabulary == "seen":
        known = describe(start).vocabulary if start else []
        facts["vocabulary"] = sorted({*known, *_tokens_seen(tokenizer, records, tasks)})

    torch.manual_seed(seed)
    model = Model(description.model_copy(update=facts), tokenizer, project.root)
    if start:
        model.inherit(start)
    return model


def _tokenizer(
    project: Project, description: Description, records: Iterable[Record], start: Path | None
) -> Tokenizer:
    text, writer = description.architecture.text, description.architecture.writer
    if text.backbone:
        load = writers_tokenizer if writer else pretrained_tokenizer
        load = aligned_tokenizer if description.architecture.aligned else load
        return load(description.folder(text.backbone, project.root), text.max_tokens)
    if start:
        return Tokenizer.from_file(str(start / TOKENIZER))
    learn = learn_writers_tokenizer if writer else learn_tokenizer
    return learn(_texts(records, list(TASKS)), text.max_tokens)


def _texts(records: Iterable[Record], tasks: Sequence[str]) -> Iterator[str]:
    for record in records:
        yield from dict.fromkeys(text for task in tasks for text in TASKS[task].texts([record]))


def _tokens_seen(tokenizer: Tokenizer, records: Iterable[Record], tasks: Sequence[str]) -> set[int]:
    texts, seen = chain([BECAUSE], _texts(records, tasks)), {tokenizer.get_vocab()[END]}
    for some in batched(texts, TEXTS_CHECKED):
        seen.update(token for text in to_tokens(tokenizer, some) for token in text.ids)
    return seen


def _choose_labels(task: Task, records: Iterable[Record], limit: int) -> list[str]:
    """The labels that earn the most credit, each as it is most often spelled."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for record in selected(task, records):
        for label, credit in task.credits(record).items():
            spellings[label_key(label)].update({label: credit})
    commonest = sorted(spellings, key=lambda key: (-spellings[key].total(), key))[:limit]
    return [spellings[key].most_common(1)[0][0] for key in sorted(commonest)]
