"""What a task is, and what it may ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from vlops.core.records import Record

Result = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Encoded:
    """One image or text, encoded once however many pairs it joins."""

    states: NDArray[np.float32]
    embedding: NDArray[np.float32]


@dataclass(frozen=True)
class Query:
    """The encoded images and texts of one request."""

    images: Sequence[Encoded]
    texts: Sequence[Encoded]


@dataclass(frozen=True)
class Score:
    """One example's part in a metric, which is the mean of these parts."""

    metric: str
    example: str
    # The image that the example is about. Examples that share one are not independent.
    image: str
    tags: tuple[str, ...]
    value: float
    # The value when the example is given another example's image.
    blind: float


class Model(Protocol):
    @property
    def labels(self) -> Mapping[str, Sequence[str]]:
        """By task, the name of each of its head's outputs."""

    def encode_texts(self, texts: Sequence[str]) -> list[Encoded]: ...

    def fuse(self, head: str, pairs: Sequence[tuple[Encoded, Encoded]]) -> NDArray[np.float32]:
        """A head's logits for each (image, text)."""


# From images' digests to their encodings.
EncodeImages = Callable[[Sequence[str]], list[Encoded]]


class Task(ABC):
    name: ClassVar[str]
    # The objective whose predictions answer requests.
    head: ClassVar[str]
    # What a request holds, in words.
    takes: ClassVar[str]
    # The metrics that a gate judges by default. For every metric, higher is better.
    headline_metrics: ClassVar[tuple[str, ...]]

    @abstractmethod
    def text(self, record: Record) -> str | None:
        """What the model reads, or None if the record has no labels for this task."""

    def select(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if self.text(record) is not None]

    def texts(self, records: Sequence[Record]) -> list[str]:
        return [text for record in records if (text := self.text(record)) is not None]

    def targets(self, record: Record) -> dict[str, float]:
        """The credit that each label earns on this record, for tasks that choose among labels."""
        return {}

    @abstractmethod
    def accepts(self, images: int, texts: int) -> bool:
        """Whether a request may hold this many of each."""

    @abstractmethod
    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]: ...

    @abstractmethod
    def score(
        self, model: Model, records: Sequence[Record], encode_images: EncodeImages
    ) -> Iterator[Score]: ...


def label_key(label: str) -> str:
    """Labels that differ only in letter case or spacing are one label."""
    return " ".join(label.casefold().split())


def group_by_image(records: Sequence[Record], size: int) -> list[dict[str, list[Record]]]:
    """Records by image, in even groups of `size` images or more (but under twice that)."""
    by_image: dict[str, list[Record]] = {}
    for record in records:
        by_image.setdefault(record.images[0], []).append(record)
    # Sorting digests shuffles the images, and the same way whatever the order of the records.
    images = sorted(by_image)
    count = max(1, len(images) // size)
    return [{image: by_image[image] for image in images[start::count]} for start in range(count)]
