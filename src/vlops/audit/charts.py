"""Where the marks of the report's drawings lie."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from vlops.audit.history import Period

# The size of a graph's box, and the distances between boxes.
BOX, COLUMN, ROW = (168, 46), 212, 62


def graph(facts: dict[str, Any]) -> dict[str, Any]:
    """Boxes in columns, from the data to the environments, and the lines between them."""
    trained = [stage for stage in ("pretrain", "finetune") if facts["stages"][stage].get("steps")]
    chain = [*trained, facts["version"]]
    sources = {ref: ", ".join(data["used_to"]) for ref, data in facts["datasets"].items()}
    sources |= {name: f"public, at {at[:12]}" for name, at in facts["pretrained"].items()}
    sources |= dict.fromkeys(list(facts["parents"])[:1], "parent")
    ends = {period["environment"]: period["end"] for period in facts["served"]}
    columns = [
        sources,
        *({stage: f"{facts['stages'][stage]['steps']:,} steps"} for stage in trained),
        {facts["version"]: f"bundle {facts['bundle'][:12]}"},
        {name: f"until {end[:10]}" if end else "serving now" for name, end in ends.items()},
    ]
    # A later stage lies lower, so that the lines to it pass clear of the earlier ones.
    boxes = [
        {
            title: {"x": 1 + COLUMN * column, "y": 1 + ROW * row, "title": title, "note": note}
            for row, (title, note) in enumerate(titles.items(), min(column, len(chain)))
        }
        for column, titles in enumerate(columns)
    ]
    steps = {title: box for column in boxes[1:-1] for title, box in column.items()}
    lines = [*pairwise(steps.values()), *((steps[chain[-1]], box) for box in boxes[-1].values())]
    for title, box in boxes[0].items():
        uses = facts["datasets"][title]["used_to"] if title in facts["datasets"] else chain[:1]
        lines += [(box, steps.get(use, steps[chain[-1]])) for use in uses]
    every = [box for column in boxes for box in column.values()]
    width, height = (max(box[axis] for box in every) + BOX[n] + 1 for n, axis in enumerate("xy"))
    return {"boxes": every, "lines": lines, "box": BOX, "width": width, "height": height}


def timeline(periods: Sequence[Period]) -> dict[str, Any] | None:
    """A lane for each version in each environment, with its periods in per cent of the whole."""
    if not periods:
        return None
    first, now = datetime.fromisoformat(periods[0].start), datetime.now(UTC)

    def share(time: str | None) -> float:
        return 100 * (datetime.fromisoformat(time) - first) / (now - first) if time else 100

    lanes: dict[str, list[dict[str, Any]]] = {}
    for period in sorted(periods, key=lambda period: period.environment):
        left = share(period.start)
        bar = {"left": left, "width": share(period.end) - left, "period": period}
        lanes.setdefault(f"{period.environment}: {period.version}", []).append(bar)
    return {"lanes": lanes, "start": f"{first:%F %R}", "end": f"{now:%F %R}"}


def curve(points: Sequence[dict[str, float]]) -> dict[str, Any]:
    """A line for each loss, with both axes running from 0 to 1."""
    last = points[-1]["step"]
    names = dict.fromkeys(name for point in points for name in point if name != "step")
    top = max(point[name] for point in points for name in names if name in point) or 1
    lines = {
        name: [(point["step"] / last, point[name] / top) for point in points if name in point]
        for name in names
    }
    return {"lines": lines, "steps": last, "top": top}
