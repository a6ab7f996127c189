"""The tables of measured facts that contracts judge. docs/data.md describes every column."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import truediv
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vlops.core.records import SPLITS, Record
from vlops.data.changes import compare
from vlops.data.copies import find_copies
from vlops.data.datasets import Dataset
from vlops.data.kinds import HAS_LABELS, given
from vlops.data.shards import ImageStore
from vlops.tasks.vqa import normalize_answer

# Where BERT's tokenizer cuts a text before it looks at its vocabulary, which can only cut further.
TOKEN = r"[^\s\pP\pS\p{Han}]+|\S"


@dataclass(frozen=True)
class Subject:
    """Records to be judged, and what is known around them."""

    records: Sequence[Record]
    store: ImageStore
    copies: Sequence[tuple[str, str]]
    previous: Dataset | None
    # By digest, the names of a delivery's files.
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        store = ImageStore(dataset.project)
        facts = store.facts_of(dataset.images())
        copies = find_copies(facts, facts, store.thumbnails)
        return cls(dataset.records(), store, copies, dataset.previous)

    def table(self, name: str) -> pd.DataFrame:
        """The table for a contract. One with a name of its own gets that of all records."""
        if name in ("images", "regions", "dataset"):
            return getattr(self, name)
        if name not in HAS_LABELS:
            return self.texts
        rows = [n for n, record in enumerate(self.records) if HAS_LABELS[name](record)]
        records, table = [self.records[n] for n in rows], self.texts.iloc[rows]
        if not rows or name in ("retrieval", "grounding"):
            return table
        if name == "explanation":
            return table.assign(
                words=[min(len(e.split()) for e in r.explanations) for r in records]
            )
        if name == "translation":
            lengths = [len(record.translation or "") for record in records]
            return table.assign(length_ratio=lengths / table.characters)
        labels = [_label(name, record) for record in records]
        facts = _choice_facts(records) if name == "choice" else _label_facts(records, labels)
        return table.assign(conflicts=self._conflicts(records, labels), **facts)

    @cached_property
    def images(self) -> pd.DataFrame:
        facts = self.store.facts_of({image for record in self.records for image in record.images})
        table = facts.drop_columns(["shard", "offset", "phash"]).sort_by("sha256").to_pandas()
        sides, names = table[["width", "height"]], [self.names.get(i, ()) for i in table.sha256]
        return table.assign(
            name=[new[0] if new else old for new, old in zip(names, table.name, strict=True)],
            short_side=sides.min(axis=1),
            aspect=sides.max(axis=1) / sides.min(axis=1),
            exact_copies=[max(len(same) - 1, 0) for same in names],
            near_copies=[len(self.twins.get(image, ())) for image in table.sha256],
        )

    @cached_property
    def image_names(self) -> dict[str, str]:
        return dict(zip(self.images.sha256, self.images.name, strict=True))

    @cached_property
    def twins(self) -> dict[str, set[str]]:
        """By image, the other images of these records that show the same picture."""
        own = {image for record in self.records for image in record.images}
        twins = defaultdict(set)
        for one, other in self.copies:
            if one in own and other in own:
                twins[one].add(other)
                twins[other].add(one)
        return dict(twins)

    @cached_property
    def texts(self) -> pd.DataFrame:
        """A row for each record, whose position is its index."""
        text = pa.array([record.wording or "" for record in self.records], pa.large_string())
        splits = pa.array([record.split for record in self.records], pa.string())
        return pa.table(
            {
                "split": splits,
                "text": text,
                "characters": pc.utf8_length(text),
                "tokens": pc.count_substring_regex(text, TOKEN),
                "images": pa.array([len(record.images) for record in self.records], pa.int32()),
                "regions": pa.array([len(record.regions) for record in self.records], pa.int32()),
            }
        ).to_pandas()

    @cached_property
    def regions(self) -> pd.DataFrame:
        """A row for each region, indexed by the position of its record."""
        rows = [
            (
                number,
                record.split,
                region.label,
                *map(truediv, region.box, (record.size or ()) * 2, strict=False),
                min(region.box[2] - region.box[0], region.box[3] - region.box[1]),
                any(_cuts_word(record.wording or "", at) for span in region.spans for at in span),
                region.crowd,
            )
            for number, record in enumerate(self.records)
            for region in record.regions
        ]
        columns = "record split label left top right bottom short_side cuts_word crowd".split()
        table = pd.DataFrame(rows, columns=columns).set_index("record")
        trained = table.label[table.split == "train"]
        return table.assign(in_train=table.label.isin(trained) | table.label.isna() | trained.empty)

    @cached_property
    def dataset(self) -> pd.DataFrame:
        """One row, about the whole and how it differs from the previous version."""
        sizes = Counter(record.split for record in self.records)
        shares = {f"{split}_share": sizes[split] / len(self.records) for split in SPLITS}
        row = {"records": len(self.records), **shares}
        row |= dict.fromkeys(("removed_share", "corrected_share", "label_shift"), 0.0)
        if self.previous:
            changes = compare(self.previous.records(), self.records)
            before = self.previous.counts["records"]
            row["removed_share"] = len(changes.removed) / before
            row["corrected_share"] = len(changes.corrected) / before
            old_labels = label_counts(self.previous.records())
            row["label_shift"] = _distance(old_labels, label_counts(self.records))
        return pd.DataFrame([row])

    def _conflicts(self, records: Sequence[Record], labels: Sequence[object]) -> list[int]:
        """For each record, how many other labels its pictures and input are given."""
        inputs = [
            hash((*(min([i, *self.twins.get(i, ())]) for i in record.images), given(record)))
            for record in records
        ]
        variety = Counter(key for key, _ in set(zip(inputs, labels, strict=True)))
        return [variety[key] - 1 for key in inputs]


def label_counts(records: Iterable[Record]) -> Counter[str]:
    """Labels, commonest answers and the labels of regions."""
    counts: Counter[str] = Counter()
    for record in records:
        if record.label or record.answers:
            counts[record.label or _label("vqa", record)] += 1
        for region in record.regions:
            counts.update([region.label] if region.label else ())
    return counts


def _label(task: str, record: Record) -> str:
    match task:
        case "vqa":
            return normalize_answer(max(record.answers, key=record.answers.count))
        case "choice":
            return record.choices[record.right_choice or 0]
        case "detection":
            return repr(sorted(region.label or "" for region in record.regions))
    return record.label or ""


def _label_facts(records: Sequence[Record], labels: Sequence[str]) -> dict[str, object]:
    counts = Counter(labels)
    spellings = Counter(label.casefold() for label in counts)
    pairs = zip(records, labels, strict=True)
    trained = {label for record, label in pairs if record.split == "train"} or set(labels)
    own = np.array([counts[label] for label in labels])
    return {
        "label": labels,
        "in_train": [label in trained for label in labels],
        "spellings": [spellings[label.casefold()] for label in labels],
        "label_share": own / len(labels),
        "imbalance": own.max() / own,
    }


def _choice_facts(records: Sequence[Record]) -> dict[str, object]:
    sizes = np.array([len(record.choices) for record in records])
    right = np.array([record.right_choice for record in records])
    bias = np.zeros(len(records))
    for position in np.unique(right):
        chance, here = (sizes > position) / sizes, right == position
        bias[here] = (here.sum() - chance.sum()) / np.sqrt((chance * (1 - chance)).sum())
    return {
        "choices": sizes,
        "repeated_choices": sizes - [len(set(record.choices)) for record in records],
        "right_choice": right,
        "position_bias": bias,
    }


def _cuts_word(text: str, at: int) -> bool:
    # Scripts from U+0E00 on, such as Thai, Chinese and Korean, do not set all words apart.
    return 0 < at < len(text) and all(c.isalnum() and c < "\u0e00" for c in text[at - 1 : at + 1])


def _distance(one: Counter[str], other: Counter[str]) -> float:
    """The total variation distance between two sets of counts, if there are both."""
    totals = one.total(), other.total()
    if not all(totals):
        return 0.0
    return sum(abs(one[key] / totals[0] - other[key] / totals[1]) for key in one | other) / 2
