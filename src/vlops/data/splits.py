"""Splits that do not leak: the copies of a photo, and the records of a group, stay together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from vlops.core.files import digest_of
from vlops.core.project import Project
from vlops.core.records import SPLITS, Record, Split
from vlops.data.copies import find_copies
from vlops.data.datasets import dataset_names, versions
from vlops.data.shards import ImageStore

# New families are dealt out in this order, so that even three photos fill every split.
DEAL: tuple[Split, ...] = ("train", "test", "val", *(SPLITS[0],) * 7)


def overlap(project: Project, held_out: set[str], trained_on: set[str]) -> set[str]:
    """The held-out images that are, or are copies of, an image that was trained on."""
    store = ImageStore(project)
    pairs = find_copies(store.facts_of(held_out), store.facts_of(trained_on), store.thumbnails)
    return (held_out & trained_on) | {image for image, _ in pairs}


def ties(record: Record) -> tuple[str, ...]:
    """What binds a record to others: its images, or else its text, and its group."""
    own = record.images or (f"text {record.caption or record.question}",)
    return own if record.group is None else (*own, f"group {record.group}")


@dataclass
class History:
    """Where a project's images and groups already lie."""

    # By tie, its split and the dataset that holds it there.
    held: dict[str, tuple[Split, str]] = field(default_factory=dict)
    # From versions that were replaced. These splits are kept unless the file says otherwise.
    former: dict[str, tuple[Split, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, project: Project, replacing: str | None) -> "History":
        history = cls()
        for name in dataset_names(project):
            every = versions(project, name)
            extended = {dataset.parent for dataset in every}
            for dataset in (d for d in every if d.number not in extended):
                current = dataset is every[-1] and name != replacing
                places = {split: (split, dataset.ref) for split in SPLITS}
                (history.held if current else history.former).update(
                    (tie, places[record.split or "train"])
                    for record in dataset.stream()
                    for tie in ties(record)
                )
        return history


@dataclass(frozen=True)
class Leak:
    """Images or groups that belong together, and the splits that they were put in."""

    # Each is a tie, a split, and the dataset that says so, or None for the file.
    places: list[tuple[str, Split, str | None]]


@dataclass
class Assignment:
    # For each record its split, or None if it would join two splits.
    splits: list[Split | None]
    leaks: list[Leak]


def assign_splits(
    records: Sequence[Record], copies: Iterable[tuple[str, str]], history: History
) -> Assignment:
    """Give each family of records one split. Nothing that the project holds ever moves."""
    families = _Families([*map(ties, records), *copies])
    members = defaultdict(list)
    for number, record in enumerate(records):
        members[families.root(ties(record)[0])].append(number)
    result, dealt = Assignment([None] * len(records), []), len(history.held)
    for family in sorted(families.all(), key=lambda family: digest_of(min(family))):
        numbers = members[families.root(family[0])]
        held = [(tie, *history.held[tie]) for tie in family if tie in history.held]
        settled = {split for _, split, _ in held}
        if len(settled) > 1:
            for n in numbers:
                own = {history.held[t][0] for t in ties(records[n]) if t in history.held}
                result.splits[n] = own.pop() if len(own) == 1 else None
            continue
        stated = [(ties(records[n])[0], split) for n in numbers if (split := records[n].split)]
        votes = Counter(split for _, split in stated)
        if len(settled | set(votes)) > 1:
            result.leaks.append(Leak([*held, *((*place, None) for place in sorted(set(stated)))]))
        former = (history.former[tie][0] for tie in sorted(family) if tie in history.former)
        if not (chosen := next(iter(settled), None) or _majority(votes) or next(former, None)):
            chosen, dealt = DEAL[dealt % len(DEAL)], dealt + bool(numbers)
        for n in numbers:
            result.splits[n] = chosen
    return result


def _majority(votes: Counter[Split]) -> Split | None:
    return max(SPLITS, key=votes.__getitem__) if votes else None


class _Families:
    """Disjoint sets of ties."""

    def __init__(self, links: Iterable[Sequence[str]]) -> None:
        self._parent: dict[str, str] = {}
        for first, *others in links:
            root = self.root(first)
            for other in others:
                self._parent[self.root(other)] = root

    def root(self, tie: str) -> str:
        while (parent := self._parent.setdefault(tie, tie)) != tie:
            self._parent[tie] = self._parent[parent]
            tie = self._parent[tie]
        return tie

    def all(self) -> Iterator[list[str]]:
        families = defaultdict(list)
        for tie in self._parent:
            families[self.root(tie)].append(tie)
        return iter(families.values())
