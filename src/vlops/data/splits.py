"""Splits that do not leak: the copies of a photo, and the records of a group, stay together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Self

from vlops.core.files import digest_of
from vlops.core.project import Project
from vlops.core.records import SPLITS, Record, Split
from vlops.data.copies import find_copies
from vlops.data.datasets import Dataset, dataset_names, versions
from vlops.data.shards import ImageStore

# New families are dealt out in this order, so that even three photos fill every split.
DEAL: tuple[Split, ...] = ("train", "test", "val", *(SPLITS[0],) * 7)

# What belongs together and lies apart. Each is a tie, its split, and the dataset that holds it
# there, which is empty if it is the files that say so.
Leak = list[tuple[str, Split, str]]


def overlap(project: Project, held_out: set[str], trained_on: set[str]) -> set[str]:
    """The held-out images that are, or are copies of, an image that was trained on."""
    store = ImageStore(project)
    pairs = find_copies(store.facts_of(held_out), store.facts_of(trained_on), store.thumbnails)
    return (held_out & trained_on) | {image for image, _ in pairs}


def ties(record: Record) -> tuple[str, ...]:
    """What binds a record to others: its images, or else its text, and its group."""
    context = f" after {record.context!r}" if record.context else ""
    own = record.images or (f"the text {record.wording!r}{context}",)
    return own if record.group is None else (*own, f"the group {record.group!r}")


@dataclass
class History:
    """Where a project's images and groups already lie."""

    # By tie, its split and the dataset that holds it there.
    held: dict[str, tuple[Split, str]] = field(default_factory=dict)
    # From versions that were replaced. These splits are kept unless the files say otherwise.
    former: dict[str, tuple[Split, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, project: Project, replacing: str | None = None) -> Self:
        history = cls()
        for name in dataset_names(project):
            every = versions(project, name)
            extended = {dataset.parent for dataset in every}
            for dataset in (d for d in every if d.number not in extended):
                if dataset is every[-1] and name != replacing:
                    history.held.update(_places(dataset))
                # A version that lacked a split is replaced in order to be split afresh.
                elif all(dataset.counts[split]["records"] for split in SPLITS):
                    history.former.update(_places(dataset))
        return history

    def split_of(self, record: Record) -> Split | None:
        """The split in which all of a record's ties already lie, if there is one."""
        splits = {self.held[tie][0] if tie in self.held else None for tie in ties(record)}
        return splits.pop() if len(splits) == 1 else None


def _places(dataset: Dataset) -> Iterator[tuple[str, tuple[Split, str]]]:
    places = {split: (split, dataset.ref) for split in SPLITS}
    for record in dataset.stream("id", "images", "question", "text", "context", "group", "split"):
        yield from ((tie, places[record.split or "train"]) for tie in ties(record))


def assign_splits(
    records: Sequence[Record],
    copies: Sequence[tuple[str, str]],
    history: History,
    make_val: bool = False,
) -> tuple[list[Split | None], list[Leak]]:
    """One split for each family of records. Nothing that the project holds ever moves.

    A record that would join two settled splits gets None. A record's own split is overruled only
    where it leaks, or with `make_val` to turn a share of train into val.
    """
    # Held-out splits that the files give are left as they are: other records do not join them.
    deal = _dealer({record.split for record in records}, len(history.held))
    deal_val = _dealer({"test"}, len(history.held))
    allowed = {("train", "val")} if make_val else set()
    splits: list[Split | None] = [None] * len(records)
    leaks = []
    for family, numbers in _families(records, copies, history):
        held = [(tie, *history.held[tie]) for tie in family if tie in history.held]
        settled = {split for _, split, _ in held}
        stated = _majority(Counter(filter(None, (records[n].split for n in numbers))))
        former = next((history.former[tie][0] for tie in family if tie in history.former), None)
        if make_val and stated == "train" and not settled:
            stated = former if former in ("train", "val") else next(deal_val)
        chosen = next(iter(settled), None) or stated or former or next(deal)
        for n in numbers:
            splits[n] = history.split_of(records[n]) if len(settled) > 1 else chosen
        moves = {(records[n].split, splits[n]) for n in numbers} - allowed
        if any(old and new and old != new for old, new in moves):
            claims = {(t, s) for n in numbers if (s := records[n].split) for t in ties(records[n])}
            leaks.append([*held, *((tie, split, "") for tie, split in sorted(claims))])
    return splits, leaks


def _families(
    records: Sequence[Record], copies: Sequence[tuple[str, str]], history: History
) -> list[tuple[list[str], list[int]]]:
    """Ties that belong together and their records' numbers, in an order that hashing shuffles.

    Records that by themselves bridge two splits are in none, and so bind no others.
    """
    twins = defaultdict(list)
    for one, other in copies:
        twins[one].append(other)
    parents: dict[str, str] = {}

    def root(tie: str) -> str:
        while (parent := parents.setdefault(tie, tie)) != tie:
            parents[tie] = parents[parent]
            tie = parents[tie]
        return tie

    firsts = {}
    for number, record in enumerate(records):
        linked = [tie for own in ties(record) for tie in (own, *twins.get(own, ()))]
        settled = {history.held[tie][0] for tie in linked if tie in history.held}
        if len(settled) < 2 or history.split_of(record):
            firsts[number] = linked[0]
            for tie in linked:
                parents[root(tie)] = root(linked[0])
    families: dict[str, tuple[list[str], list[int]]] = defaultdict(lambda: ([], []))
    for tie in sorted(parents):
        families[root(tie)][0].append(tie)
    for number, tie in firsts.items():
        families[root(tie)][1].append(number)
    return sorted(families.values(), key=lambda family: digest_of(family[0][0]))


def _dealer(closed: Set[object], start: int) -> Iterator[Split]:
    order = ["train" if split in closed else split for split in DEAL]
    return islice(cycle(order), start % len(DEAL), None)


def _majority(votes: Counter[Split]) -> Split | None:
    """In a tie, the split that is held out longest."""
    commonest = max(reversed(SPLITS), key=votes.__getitem__)
    return commonest if votes else None
