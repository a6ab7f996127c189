"""From records to batches, in an order that depends only on the seed and the step."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from vlops.core.preprocessing import pad, to_tokens
from vlops.core.recipes import Augmentation, Draw, Phase
from vlops.core.records import Record
from vlops.modeling.model import Model
from vlops.modeling.querying import FINDERS
from vlops.modeling.reading import Batch
from vlops.tasks.base import Task, label_key
from vlops.training.ahead import map_ahead
from vlops.training.augmentation import joined, reframed
from vlops.training.feature_store import Features, text_digest
from vlops.training.records import RecordFile, selected
from vlops.training.scripts import Scripts
from vlops.training.things import things_of, with_spans_checked

log = logging.getLogger(__name__)


class Examples:
    """The records that have labels for one task."""

    def __init__(
        self, task: Task, records: Iterable[Record], model: Model, features: Features, scratch: Path
    ) -> None:
        self._task, self._features, self._model = task, features, model
        self._architecture = model.description.architecture
        self._labels = model.description.labels.get(task.name, [])
        self._columns = {label_key(label): column for column, label in enumerate(self._labels)}
        self._finds = bool(self._architecture.queries) and task.head in FINDERS
        self._scripts = Scripts(model) if self._architecture.writer else None
        # The concepts that a writer reads are those that it finds at this point of its training.
        self.ask_the_model = bool(self._architecture.writer and self._architecture.writer.concepts)
        chosen = selected(task, records)
        if self._finds:
            chosen = with_spans_checked(chosen, model.tokenizer)
        self._records = RecordFile(chosen, scratch)

    def __len__(self) -> int:
        return len(self._records)

    def batch(
        self, rows: Sequence[int] | NDArray, augment: Augmentation | None = None, seed: int = 0
    ) -> Batch:
        task = self._task
        records, features = self._vary(rows, augment or Augmentation(), seed)
        pairs = [
            (image, wording)
            for record in records
            for wording in task.wordings(task.request(record)) or [""]
            for image in record.images or [""]
        ]
        has_texts = any(wording for _, wording in pairs)
        tokens = to_tokens(self._model.tokenizer, [wording for _, wording in pairs])
        ids, mask = pad([np.array(text.ids if has_texts else [], np.int64) for text in tokens])
        words, _ = pad([np.array([-1 if n is None else n for n in t.word_ids]) for t in tokens])
        images, image_index = np.unique([image for image, _ in pairs], return_inverse=True)

        texts, text_index = np.unique([str(text.ids) for text in tokens], return_inverse=True)
        written_for = np.zeros((len(texts), len(images)), bool)
        written_for[text_index, image_index] = True

        digests = [(image or "0", text_digest(wording)) for image, wording in pairs]
        targets, offered = pad([np.array(task.target(r, self._columns), "f4") for r in records])
        arrays = {
            "features": features,
            "image_index": image_index,
            "ids": ids,
            "mask": mask,
            "words": np.where(mask, words, -1) if has_texts else ids,
            "positive": written_for[text_index],
            "owners": np.array([[int(one[:15], 16) for one in both] for both in digests]),
            "targets": targets,
            "offered": offered,
        }
        if self._architecture.stores_texts:
            arrays["text_features"] = self._features.read(text for _, text in digests)
        if self._scripts:
            arrays |= self._scripts.of(task, records, tokens, features, image_index)
        things = things_of(task, records, tokens, self._columns) if self._finds else None
        return Batch(things=things, **{name: torch.from_numpy(one) for name, one in arrays.items()})

    def _vary(
        self, rows: Sequence[int] | NDArray, augment: Augmentation, seed: int
    ) -> tuple[list[Record], NDArray]:
        """The records as this step meets them, and the features of their images, in order."""
        task, random = self._task, np.random.default_rng([seed, *rows])
        records = [task.varied(self._records[row], self._labels, random) for row in rows]
        if augment.join > 1 and task.joins_texts:
            for number, row in enumerate(rows):
                others = random.permutation(self._records.about_same_image(row)).tolist()
                more = (self._records[other] for other in others[: random.integers(augment.join)])
                records[number] = joined(records[number], more, self._model.tokenizer)
        images = sorted({image for record in records for image in record.images})
        features = self._features.read(images) if images else np.zeros(0, "f4")
        if (augment.flip or augment.crop) and task.head in FINDERS:
            for number, image in enumerate(images):
                own = [n for n, record in enumerate(records) if record.images[0] == image]
                before = [records[n] for n in own]
                after, features[number] = reframed(before, features[number], augment, random)
                for n, record in zip(own, after, strict=True):
                    records[n] = record
        return records, features


class Mixer:
    """Weighted draws from a phase's mix. Nothing in it needs saving for a run to resume."""

    def __init__(self, phase: Phase, examples: Mapping[str, Examples], seed: int) -> None:
        self._examples, self._batch_size, self._seed = examples, phase.batch_size, seed
        self._augment = phase.augment
        self.draws: list[Draw] = list(phase.mix.values())
        tasks = {draw.task for draw in self.draws}
        self.epoch = sum(math.ceil(len(examples[task]) / phase.batch_size) for task in tasks)
        self.steps = min(phase.steps, math.ceil(phase.max_epochs * self.epoch))
        if self.steps < phase.steps:
            log.info("max_epochs ends this phase after %d of %d steps", self.steps, phase.steps)

    def batches(self, start: int) -> Iterator[tuple[Draw, Batch]]:
        """What to train on at each step from `start` on, in pinned memory if there is a GPU."""

        def make(step: tuple[int, Draw, NDArray[np.int64]]) -> tuple[Draw, Batch]:
            number, draw, rows = step
            batch = self._examples[draw.task].batch(rows, self._augment, number)
            return draw, batch.pinned() if torch.cuda.is_available() else batch

        # A batch is made during the step before it, unless that step can change what it holds.
        if any(examples.ask_the_model for examples in self._examples.values()):
            return map(make, self._steps(start))
        return map_ahead(make, self._steps(start), threads=1)

    def _steps(self, start: int) -> Iterator[tuple[int, Draw, NDArray[np.int64]]]:
        weights = np.array([draw.weight for draw in self.draws])
        owed = np.zeros(len(weights))
        taken: Counter[str] = Counter()
        orders: dict[str, list[NDArray[np.int64]]] = {}
        for step in range(self.steps):
            # The draw that is furthest behind its share goes next, so even a short run has all.
            owed += weights / weights.sum()
            draw = self.draws[choice := int(owed.argmax())]
            owed[choice] -= 1
            if step >= start:
                examples = self._examples[draw.task]
                epoch, turn = divmod(taken[draw.task], math.ceil(len(examples) / self._batch_size))
                if not turn or draw.task not in orders:
                    size, seed = self._batch_size, self._seed
                    orders[draw.task] = shuffled_batches(len(examples), size, seed, epoch)
                yield step, draw, orders[draw.task][turn]
            taken[draw.task] += 1


def shuffled_batches(count: int, size: int, *seeds: int) -> list[NDArray[np.int64]]:
    """Every row once, in batches of at most `size` that differ by at most one row."""
    return np.array_split(np.random.default_rng(seeds).permutation(count), math.ceil(count / size))
