"""The record: one labelled example."""

from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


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
