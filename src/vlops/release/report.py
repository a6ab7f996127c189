"""A verdict as a page that needs no network, and as lines for a terminal."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from vlops.release.rules import Check

if TYPE_CHECKING:
    from vlops.release.gate import Verdict

HEADER = ("outcome", "rule", "metric", "score", "against", "interval", "needs", "records")


def cells(check: Check) -> tuple[str, ...]:
    """A check as one row under HEADER."""
    metric = " ".join(filter(None, (check.task, check.metric, check.slice and f"[{check.slice}]")))
    if check.value is None:
        return check.outcome, check.rule, metric, "", check.against or "", check.note, "", ""
    style = "+.3f" if check.against else ".3f"
    return (
        *(check.outcome, check.rule, metric, f"{check.value:.3f}"),
        f"{check.against} {check.baseline:.3f}" if check.against else "",
        f"{check.low:{style}} to {check.high:{style}}",
        f"> {check.threshold:g}",
        f"{check.examples}" + (f" (+{check.more_examples})" if check.more_examples else ""),
    )


def lines(checks: Iterable[Check]) -> Iterator[str]:
    """The checks under their metrics, for a terminal, where the table would not fit."""
    groups: dict[str, list[tuple[str, ...]]] = {}
    for check in checks:
        outcome, rule, metric, score, against, interval, needs, _ = cells(check)
        title = f"{metric}: {score} on {check.examples:,} records" if score else metric
        row = outcome, rule, against, f"{interval}, needs {needs}" if score else interval
        groups.setdefault(title or "the bundle", []).append(row)
    rows = [row for group in groups.values() for row in group]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for title, group in groups.items():
        yield title
        yield from (
            f"  {'  '.join(map(str.ljust, row, widths, strict=True))}".rstrip() for row in group
        )


def write_report(verdict: Verdict, path: Path) -> None:
    changes = {
        (check.task, check.metric, check.slice): (check.value - check.baseline, check)
        for check in verdict.checks
        if check.against == verdict.live and check.value is not None and check.baseline is not None
    }
    ordered = sorted(changes.values(), key=lambda change: -abs(change[0]))
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        verdict=verdict,
        header=HEADER,
        cells=cells,
        changes={
            "Worse": [(change, check) for change, check in ordered if change < 0],
            "Better": [(change, check) for change, check in ordered if change > 0],
        },
    )
    path.write_text(page, "utf-8")
