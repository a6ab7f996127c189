"""Joining a delivery to what a dataset holds: splits, corrections and repeats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vlops.core.records import Record
from vlops.data.copies import find_copies
from vlops.data.datasets import Dataset
from vlops.data.delivery import Delivery, Item
from vlops.data.kinds import given, tasks_of
from vlops.data.splits import History, Leak, assign_splits

BRIDGE = "its photo or group would join two splits that are already settled"
ID_ADVICE = "To ignore the file's ids, add --set id= (or --replace, to keep only these files)"


@dataclass(frozen=True)
class Merged:
    # The version that would result, in the order of the ids.
    records: list[Record]
    # Each leak in words, and the images in it.
    leaks: list[tuple[str, list[str]]]
    # Pairs of images with the same picture, of which the first is in the delivery.
    copies: list[tuple[str, str]]


def merge(delivery: Delivery, base: Dataset | None, history: History, make_val: bool) -> Merged:
    """Settle the split and the status of each of the delivery's items."""
    kept = {record.id: record for record in base.records()} if base else {}
    _reject_id_clashes(delivery, kept)
    items = [item for item, _ in delivery.usable()]
    records = [record for _, record in delivery.usable()]
    store = delivery.store
    used = store.facts_of({image for record in records for image in record.images})
    copies = find_copies(used, store.facts, store.thumbnails)
    splits, leaks = assign_splits(records, copies, history, make_val)
    first_seen: dict[str, Item] = {}
    for item, split in zip(items, splits, strict=True):
        assert item.record
        if split is None:
            item.mark("set aside", BRIDGE)
            continue
        if item.record.split not in (None, split):
            item.reason = f"moved from {item.record.split} to {split}"
        record = item.record = replace(item.record, split=split)
        old = kept.get(record.id)
        if old and (first := first_seen.get(record.id)):
            item.mark("already present", f"repeats {first.where}")
            both = _unite_attributes(old, record)
            kept[record.id] = first.record = _inherit(both, old.tags + record.tags, record.group)
            continue
        if old:
            # Only an id of its own lets a record correct its tags.
            tags = (record.tags or old.tags) if item.has_id else old.tags + record.tags
            record = item.record = _inherit(record, tags, old.group)
        item.status = "accepted" if not old else "corrected" if old != record else "already present"
        kept[record.id], first_seen[record.id] = record, item
    described = [_describe(leak, delivery) for leak in leaks]
    return Merged([kept[key] for key in sorted(kept)], described, copies)


def _inherit(record: Record, tags: tuple[str, ...], group: str | None) -> Record:
    return replace(record, tags=tuple(dict.fromkeys(tags)), group=record.group or group)


def _unite_attributes(record: Record, repeat: Record) -> Record:
    regions = tuple(
        replace(one, attributes=tuple(dict.fromkeys(one.attributes + other.attributes)))
        for one, other in zip(record.regions, repeat.regions, strict=True)
    )
    return replace(record, regions=regions)


def _reject_id_clashes(delivery: Delivery, kept: dict[str, Record]) -> None:
    """An id may correct a record, but an id that was merely used again must not erase one."""
    first_seen: dict[str, Item] = {}
    # By file, a record which shows that its ids are not the dataset's.
    renumbered: dict[str, Item] = {}
    for item, record in delivery.usable():
        first, old = first_seen.setdefault(record.id, item), kept.get(record.id)
        if first is not item and first.record and _content(first.record) != _content(record):
            item.reject(f"the id {record.id!r} is also that of {first.where}. {ID_ADVICE}")
        elif old and (difference := _difference(old, record)):
            item.reject(f"the dataset's record {record.id!r} {difference}. {ID_ADVICE}")
            renumbered.setdefault(item.file, item)
    for item, record in delivery.usable():
        clash, old = renumbered.get(item.file), kept.get(record.id)
        if clash and old and item.has_id and _content(old) != _content(record):
            item.reject_like(clash)


def _difference(old: Record, new: Record) -> str | None:
    """What makes `new` another example, and not a correction of `old`."""
    if old.images != new.images:
        return "is of another image"
    if not _share(tasks_of(old), tasks_of(new)):
        return "is for another task"
    if given(old) != given(new) and not (old.images and _labels(old) == _labels(new)):
        return "has another question or text"
    return None


def _labels(record: Record) -> tuple[object, ...]:
    right = None if record.right_choice is None else record.choices[record.right_choice]
    return record.caption, record.answers, right, record.label, record.translation


def _content(record: Record) -> Record:
    regions = tuple(replace(region, attributes=()) for region in record.regions)
    return replace(record, split=None, tags=(), regions=regions)


def _share(old: Sequence[str], new: Iterable[str]) -> bool:
    return not old or not set(old).isdisjoint(new)


def _describe(leak: Leak, delivery: Delivery) -> tuple[str, list[str]]:
    images = [tie for tie in dict.fromkeys(tie for tie, _, _ in leak) if " " not in tie]
    names = {image: " = ".join(delivery.names.get(image, ())) for image in images}
    if elsewhere := [image for image, name in names.items() if not name]:
        stored = delivery.store.facts_of(elsewhere).to_pylist()
        names |= {facts["sha256"]: facts["name"] for facts in stored}
    places = (
        f"{names.get(tie, tie)} is " + (f"in {split} of {holder}" if holder else f"put in {split}")
        for tie, split, holder in leak
    )
    return "; ".join(places), images
