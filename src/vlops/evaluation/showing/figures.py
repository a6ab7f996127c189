"""Scores in the wording that the terminal and the report share."""

from collections.abc import Iterator

from vlops.tasks import TASKS

HEADER = ("task", "metric", "score", "images shuffled", "examples")
# Papers give these times 100, though they are not shares of anything.
POINTS = ("cider", "bleu", "rouge")


def figure(metric: str, value: float) -> str:
    return f"{100 * value:.1f}" if any(name in metric for name in POINTS) else f"{value:.1%}"


def score_rows(scores: dict[str, dict[str, dict[str, float]]]) -> Iterator[tuple[str, ...]]:
    """Rows under HEADER. A task of text alone has no images to shuffle."""
    for task, metrics in scores.items():
        for metric, row in metrics.items():
            value, blind = (figure(metric, row[key]) for key in ("value", "blind"))
            # A filter may keep no example, and then there is no figure.
            figures = (
                (value, blind if TASKS[task].images_each else "") if row["count"] else ("", "")
            )
            yield task, metric, *figures, str(row["count"])
