"""What the `vlops data` commands print."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from vlops.cli.common import table
from vlops.core.records import SPLITS

if TYPE_CHECKING:
    from vlops.data.importing import Review

EXAMPLES = 3
CHANGES = 20

Plain = dict[str, Any]


def result(review: Review) -> Plain:
    delivery = review.delivery
    return {
        **{status.replace(" ", "_"): size for status, size in delivery.counts().items()},
        "left_out": [
            {"file": item.file, "place": item.place, "status": item.status, "reason": item.reason}
            for item in delivery.with_status("rejected", "set aside")
        ],
        "leaks": [text for text, _ in review.merged.leaks],
        "notes": dict(sorted(delivery.notes.items())),
        "counts": review.counts,
        "checks": review.checks,
    }


def describe(review: Review) -> Iterator[RenderableType]:
    delivery = review.delivery
    fates = (f"{size:,} {status}" for status, size in reversed(delivery.counts().items()) if size)
    yield f"Read {len(delivery.items):,} records: {', '.join(fates)}."
    for item in delivery.with_status("set aside")[:EXAMPLES]:
        yield f"Set aside: {item.where}: {item.reason}."
    yield from (f"Note: {note} ({size:,}x)." for note, size in sorted(delivery.notes.items()))
    yield from describe_counts(review.counts)
    yield from describe_checks(review.checks)


def describe_counts(counts: Plain) -> Iterator[RenderableType]:
    parts = {split: counts[split] for split in SPLITS} | {"all": counts}
    rows = ((name, f"{part['records']:,}", f"{part['images']:,}") for name, part in parts.items())
    yield table(("split", "records", "images"), rows)
    if tasks := counts["tasks"]:
        yield "Labels for: " + ", ".join(f"{task} ({size:,})" for task, size in tasks.items())


def describe_checks(checks: list[Plain]) -> Iterator[str]:
    for check in (check for check in checks if not check["passed"]):
        level = "Stops the pipeline" if check["severity"] == "critical" else "Warning"
        yield f'{level}: "{check["expectation"]}" fails for {check["failing"]:,} ({check["suite"]})'
        yield from (f"  {example}" for example in check["examples"][:EXAMPLES])


def describe_changes(
    added: list[Plain], corrected: list[dict[str, Plain]], removed: list[Plain], unchanged: int
) -> Iterator[str]:
    yield (
        f"{len(added):,} added, {len(corrected):,} corrected, {len(removed):,} removed, "
        f"{unchanged:,} unchanged."
    )
    yield from (f"+ {_difference({}, record)}" for record in added[:CHANGES])
    yield from (f"~ {_difference(**pair)}" for pair in corrected[:CHANGES])
    yield from (f"- {_difference({}, record)}" for record in removed[:CHANGES])
    if max(map(len, (added, corrected, removed))) > CHANGES:
        yield f"These are the first {CHANGES} of each kind. --json lists them all."


def _difference(before: Plain, after: Plain) -> str:
    parts = [after["id"]]
    for key in before | after:
        if key not in ("id", "images") and before.get(key) != after.get(key):
            old = f"{before.get(key)!r:.80} -> " if before else ""
            parts.append(f"{key}: {old}{after.get(key)!r:.80}")
    return "  ".join(parts)
