"""How the audit's commands print."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal
from rich.tree import Tree

if TYPE_CHECKING:
    from vlops.audit.cleanup import Cleanup
    from vlops.audit.comparison import Changes, Comparison
    from vlops.audit.images import Trace, Use
    from vlops.audit.reproduction import Reproduction
    from vlops.audit.takedown import Takedown
    from vlops.audit.verification import Verification

ONLY_A_PLAN = "Nothing has been changed. To carry this out for good, add --apply."


def listing(title: str, lines: Iterable[str]) -> str:
    # Not a table, which would take a second for a thousand rows.
    return f"{title}:" + ("".join(f"\n  {line}" for line in lines) or " none")


def describe_event(event: Mapping[str, Any]) -> str:
    return f"{_when(event['time'])}  {event['actor']}  {event['summary']}"


def describe_period(period: Mapping[str, Any]) -> str:
    end = f"to {_when(period['end'])}" if period["end"] else "until now"
    return f"{period['role']} in {period['environment']} from {_when(period['start'])} {end}"


def describe_lineage(facts: dict[str, Any]) -> Tree:
    tree = Tree(facts["version"])
    worded = {
        **{name: [*map(describe_event, facts[name])] for name in ("barred_by", "decisions")},
        "served": [*map(describe_period, facts["served"])],
    }
    _grow(tree, facts | worded | {"version": None, "recipe": "--json prints all of it"})
    return tree


def describe_comparison(result: Comparison) -> Iterator[str]:
    weights = "the same" if result.same_weights else "different"
    yield f"{result.before} and {result.after} have {weights} weights."
    yield listing("What went in differently", _changes(result.causes))
    for stage, counts in result.records.items():
        known = ", ".join(f"{count:,} {name}" for name, count in (counts or {}).items())
        yield f"  records to {stage} on: {known or 'unknown, as this checkout lacks the data'}"
    yield listing("Changed scores", _changes(result.scores))
    if not result.same_test_data:
        yield "The scores are on different data. `vlops evaluate` scores both on the same."


def describe_trace(trace: Trace) -> Iterator[str]:
    copies = (
        f"{copy.sha256[:12]}  {'this file' if copy.exact else 'a copy'}, "
        + ("taken down" if copy.name is None else f"imported as {copy.name}")
        for copy in trace.copies
    )
    yield listing("Stored", copies)
    yield listing("Datasets", (f"{ref}: {', '.join(s)}" for ref, s in trace.datasets.items()))
    yield listing("Versions", (line for use in trace.versions for line in _use(use)))
    yield listing("Not known", trace.unknown)


def describe_verification(result: Verification) -> Iterator[str]:
    yield listing("Problems", (f"{problem.what}: {problem.fault}" for problem in result.problems))
    if result.absent:
        yield f"Not here until they are needed: {len(result.absent):,}, which --json lists."
    if not result.problems:
        yield f"Keep the ledger's head elsewhere, and give it to --head next time:\n{result.head}"


def describe_reproduction(result: Reproduction) -> Iterator[str]:
    yield f"{result.version} was trained again in {result.folder}."
    yield f"Checkpoint then: {result.expected}\nCheckpoint now:  {result.obtained}"
    if result.erased:
        yield listing("Taken down since, and left out", result.erased)
    if result.changed:
        yield listing("Not as it was", _changes(result.changed))
    if result.same:
        yield "The weights are the same."


def describe_takedown(result: Takedown) -> Iterator[str]:
    done = result.receipt is not None
    yield from describe_trace(result.trace)
    yield listing("Published without it" if done else "To publish again", result.datasets)
    yield listing("Erased" if done else "To erase", map(_brief, result.erased))
    yield listing("Barred" if done else "To bar from promotion", result.barred)
    if result.barred:
        yield "Their weights have learnt from the photo: retrain them with `vlops run`."
    for use in (use for use in result.trace.versions if use.version in result.barred):
        for period in (period for period in use.served if not period.end):
            yield f"{use.version} goes on answering in {period.environment} until it is replaced."
    yield listing("Out of reach", result.out_of_reach)
    yield f"Commit datasets/ to git. The receipt is {result.receipt}." if done else ONLY_A_PLAN


def describe_cleanup(result: Cleanup) -> Iterator[str]:
    yield listing("Kept", (f"{ref}: {why}" for ref, why in result.kept.items()))
    for job in result.jobs:
        yield f"A job on {job['model']} from {_when(job['started'])} is unfinished, and is spared."
    yield listing("Versions that lose their weights", result.versions)
    sizes: Counter[str] = Counter({"old stage results and leftovers": sum(result.files.values())})
    for key, size in result.keys.items():
        sizes[key.partition("/")[0]] += size
    lines = (f"{kind}: {decimal(size)}" for kind, size in sizes.most_common() if size)
    yield listing("Freed" if result.applied else "To free", lines)
    if sizes.total() and not result.applied:
        yield ONLY_A_PLAN


def _use(use: Use) -> Iterator[str]:
    purpose = "trained" if use.purpose == "training" else "only evaluated"
    through = f", through {use.through}" if use.through else ""
    yield f"{use.version}: {purpose} on it in {', '.join(use.datasets)}{through}"
    yield from (f"  {describe_period(vars(period))}" for period in use.served)


def _changes(changes: Changes) -> Iterator[str]:
    return (f"{path}: {_brief(old)} → {_brief(new)}" for path, (old, new) in changes.items())


def _grow(tree: Tree, facts: Mapping[Any, Any]) -> None:
    """A branch for each fact. Its plain values share its line, and the rest branch from it."""
    for name, value in facts.items():
        if value in (None, [], {}):
            continue
        if isinstance(value, list) and isinstance(value[0], dict):
            value = value[0] if len(value) == 1 else dict(enumerate(value, 1))
        if isinstance(value, dict):
            nested = {key: part for key, part in value.items() if isinstance(part, dict | list)}
            plain = _brief({key: part for key, part in value.items() if key not in nested})
            _grow(tree.add(f"{name}: {plain}" if plain else str(name)), nested)
        elif isinstance(value, list) and any(" " in str(line) for line in value):
            branch = tree.add(name)
            for line in value:
                branch.add(line)
        else:
            tree.add(f"{name}: {_brief(value)}")


def _brief(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{k} {_brief(v)}" for k, v in value.items() if v is not None)
    if isinstance(value, list):
        return ", ".join(map(_brief, value))
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,}\b", r"\1", text)


def _when(time: str) -> str:
    return f"{time[:19]}Z"
