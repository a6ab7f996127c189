"""The record: one labelled example."""

from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Region:
    """A part of a record's image, in pixels of the upright picture."""

    # Left, top, right and bottom.
    box: tuple[float, ...]
    label: str | None = None
    # The words of the record's wording that name it, as (start, end) in characters.
    spans: tuple[tuple[int, int], ...] = ()
    # The `counts` of COCO's compressed run-length encoding, at the record's size.
    mask: str | None = None
    crowd: bool = False
    # What the object is like, such as "red".
    attributes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    # The SHA-256 of each image file's bytes.
    images: tuple[str, ...] = ()
    caption: str | None = None
    question: str | None = None
    answers: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    split: Split | None = None
    # Records that name the same group, such as the views of one product, share a split.
    group: str | None = None
    choices: tuple[str, ...] = ()
    right_choice: int | None = None
    # A statement to classify or translate, and a passage to read with it or the question.
    text: str | None = None
    context: str | None = None
    label: str | None = None
    translation: str | None = None
    explanations: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    # The picture's width and height. Set whenever regions were sought, even if none was found.
    size: tuple[int, int] | None = None

    @property
    def wording(self) -> str | None:
        """The record's main text."""
        return self.caption or self.question or self.text
