"""What a task is, and what it may ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from vlops.core.files import digest_of
from vlops.core.preprocessing import Wording
from vlops.core.records import Record
from vlops.core.script import Cue, Writing

Result = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Encoded:
    """One image or text, encoded once however many pairs it joins."""

    # If the model has no encoder for its kind, its pixels or its tokens' ids.
    states: NDArray[Any]
    embedding: NDArray[np.float32]
    # Of each of an image's states, if the model points at regions.
    boxes: NDArray[np.float32] | None = None
    # Where each of a text's tokens starts and ends, in the characters of the tidied text.
    offsets: Sequence[tuple[int, int]] = ()
    # Whether the text was longer than the model reads.
    truncated: bool = False


# The other half of a pair, in a task that has only images or only texts.
NOTHING = Encoded(np.zeros(0, np.int64), np.zeros(0, np.float32))


@dataclass(frozen=True)
class Query:
    """The encoded images and texts of one request."""

    images: Sequence[Encoded]
    texts: Sequence[Encoded]
    # The texts as they were sent, and each image's width and height.
    typed: Sequence[str] = ()
    sizes: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Score:
    """One example's part in a metric, which is the mean of these parts."""

    metric: str
    # Empty for a metric such as BLEU, which has no parts and is one figure for `count` examples.
    example: str
    # The image that the example is about. Examples that share one are not independent.
    image: str
    tags: tuple[str, ...]
    value: float
    # The value when the example is given another example's image.
    blind: float
    count: int = 1


class Model(Protocol):
    @property
    def labels(self) -> Mapping[str, Sequence[str]]:
        """By task, the name of each of its head's outputs."""

    @property
    def embedding_scale(self) -> float:
        """What turns the cosine of two embeddings into a logit."""

    def encode_texts(self, texts: Sequence[Wording]) -> list[Encoded]: ...

    def fuse(self, head: str, pairs: Sequence[tuple[Encoded, Encoded]]) -> NDArray[np.float32]:
        """A head's outputs for each (image, text)."""

    def write(self, cue: Cue, pairs: Sequence[tuple[Encoded, Encoded]]) -> list[Writing]:
        """What the model writes after each (image, text)."""

    def draw(self, texts: Sequence[Encoded]) -> list[tuple[NDArray[np.uint8], float]]:
        """A picture for each text, and the mean chance of its codes."""


# From images' digests to their encodings.
EncodeImages = Callable[[Sequence[str]], list[Encoded]]
# It is told how many more requests have been answered.
Advance = Callable[[int], None]


def ignore(count: int) -> None:
    pass


class Task(ABC):
    name: ClassVar[str]
    # The objective whose predictions answer requests.
    head: ClassVar[str]
    # Whether that head chooses among labels that the training data gives.
    labelled: ClassVar[bool] = False
    # The other tasks whose records train that head too.
    also_learns_from: ClassVar[tuple[str, ...]] = ()
    # Whether the texts of several records about one image can be trained on as one text.
    joins_texts: ClassVar[bool] = False
    # What a request holds, in words; the texts of an example; and how many images a record has.
    takes: ClassVar[str]
    example: ClassVar[tuple[str, ...]]
    images_each: ClassVar[int] = 1
    # The metrics that a gate judges by default. For every metric, higher is better.
    headline_metrics: ClassVar[tuple[str, ...]]

    @property
    def images_asked(self) -> int:
        """How many of a record's images its request holds."""
        return self.images_each

    def images_of(self, record: Record) -> tuple[str, ...]:
        return record.images[: self.images_asked]

    @abstractmethod
    def request(self, record: Record) -> list[str]:
        """The texts that ask about a record."""

    def has_labels(self, record: Record) -> bool:
        return bool(self.request(record))

    def requests(self, records: Sequence[Record]) -> list[list[str]]:
        """Those that a client would send for each, when these records are all that there is."""
        return list(map(self.request, records))

    def wordings(self, texts: Sequence[str]) -> list[Wording]:
        """What the model reads for a request's texts."""
        return list(texts)

    def is_taught_by(self, task: str, objectives: Container[str]) -> bool:
        """Whether its head is trained by taking these objectives on that task's records."""
        return task in (self.name, *self.also_learns_from) and self.head in objectives

    def select(self, records: Iterable[Record]) -> list[Record]:
        return [r for r in records if len(r.images) == self.images_each and self.has_labels(r)]

    def merge(self, records: Sequence[Record]) -> list[Record]:
        """From selected records to the examples that are scored, each of one record or more."""
        return list(records)

    def varied(self, record: Record, labels: Sequence[str], random: np.random.Generator) -> Record:
        """A record as one step of training meets it."""
        return record

    def texts(self, records: Iterable[Record]) -> list[str]:
        """All that the model reads or writes as it learns from these."""
        return [text for record in self.select(records) for text in self.request(record)]

    def credits(self, record: Record) -> dict[str, float]:
        """What each label earns on this record, if the task is `labelled`."""
        return {}

    def target(self, record: Record, columns: Mapping[str, int]) -> Sequence[float]:
        """What the head should learn from a record. `columns` places each label, by its key."""
        row = [0.0] * len(columns)
        for label, credit in self.credits(record).items():
            if (column := columns.get(label_key(label))) is not None:
                row[column] = credit
        return row

    @abstractmethod
    def accepts(self, images: int, texts: int) -> bool:
        """Whether a request may hold this many of each."""

    def check(self, texts: Sequence[str]) -> None:  # noqa: B027
        """Refuse a request whose texts do not fit one another."""

    @abstractmethod
    def answer(self, model: Model, queries: Sequence[Query]) -> list[Result]: ...

    @abstractmethod
    def score(
        self,
        model: Model,
        records: Sequence[Record],
        encode_images: EncodeImages,
        advance: Advance = ignore,
    ) -> Iterator[Score]: ...


def label_key(label: str) -> str:
    """Labels that differ only in letter case or spacing are one label."""
    return " ".join(label.casefold().split())


def subject(record: Record) -> str:
    """The digest of the image that a record is about, or one of its own if it has none."""
    return record.images[0] if record.images else digest_of(record.id)


def group_by_image(records: Sequence[Record], size: int) -> list[dict[str, list[Record]]]:
    """Records by image, in even groups of `size` images or more (but under twice that)."""
    by_image: dict[str, list[Record]] = {}
    for record in records:
        by_image.setdefault(subject(record), []).append(record)
    # Sorting digests shuffles the images, and the same way whatever the order of the records.
    images = sorted(by_image)
    count = max(1, len(images) // size)
    return [{image: by_image[image] for image in images[start::count]} for start in range(count)]
