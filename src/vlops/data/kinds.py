"""Which tasks a record has labels for. Each name is also that of a contract."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from vlops.core.records import SPLITS, Record

HAS_LABELS: dict[str, Callable[[Record], object]] = {
    "retrieval": lambda record: record.caption,
    "vqa": lambda record: record.answers,
    "choice": lambda record: record.choices,
    "classification": lambda record: record.label,
    "explanation": lambda record: record.explanations,
    "translation": lambda record: record.translation,
    "grounding": lambda record: any(region.spans for region in record.regions),
    "detection": lambda record: record.size and not record.wording,
}


def tasks_of(record: Record) -> list[str]:
    return [task for task, has_labels in HAS_LABELS.items() if has_labels(record)]


def given(record: Record) -> tuple[object, ...]:
    """What a model is shown beside the images. Choices are the same in any order."""
    return record.question, record.text, record.context, tuple(sorted(record.choices))


def count(records: Sequence[Record]) -> dict[str, Any]:
    """Records and images, in all and by split, and records by task."""
    sizes: Counter[object] = Counter()
    images: dict[object, set[str]] = {split: set() for split in SPLITS}
    for record in records:
        sizes[record.split] += 1
        images[record.split].update(record.images)
    tasks = {task: sum(map(bool, map(has, records))) for task, has in HAS_LABELS.items()}
    return {
        "records": sizes.total(),
        "images": len(set().union(*images.values())),
        **{split: {"records": sizes[split], "images": len(images[split])} for split in SPLITS},
        "tasks": {task: size for task, size in tasks.items() if size},
    }
