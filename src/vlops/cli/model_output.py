"""Scores and results, as people read them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from vlops.cli.common import table

Result = dict[str, Any]
# A detector lists its guesses too. Past this many regions, only confident ones are printed.
REGIONS = 10


def describe_evaluation(ref: str, provenance: dict[str, Any]) -> list[RenderableType]:
    plan = provenance["plan"]
    title = f"{ref} on the {plan['split']} split of {', '.join(plan['datasets'])}"
    return [title, scores_table(provenance["scores"])]


def scores_table(scores: dict[str, dict[str, dict[str, float]]]) -> Table:
    from vlops.evaluation.showing.figures import HEADER, score_rows

    return table(HEADER, score_rows(scores))


def describe_result(
    result: Result, images: Sequence[str], texts: Sequence[str], drawn: Path | None = None
) -> Iterator[RenderableType]:
    if "answers" in result:
        # A choice and a pair of sentences have one answer, which is to the first text.
        yield _table(
            result["answers"], "answer", *(("text", texts) if texts else ("image", images))
        )
    elif "classes" in result:
        yield _table(result["classes"], "answer", "image", images)
    elif "captions" in result:
        yield _table(result["captions"], "caption", "image", images)
    elif "translations" in result:
        yield _table(result["translations"], "translation", "text", texts)
    elif "concepts" in result:
        rows = [(one["answer"], _confidence(one)) for one in result["concepts"]]
        yield table(("concept", "confidence"), rows) if rows else "Nothing was found."
    elif "pictures" in result:
        rows = list(zip(texts, map(_confidence, result["pictures"]), strict=True))
        yield table(("picture of", "confidence"), rows)
        if not drawn:
            yield "To get the picture, add --draw out.png, or --json for it in base64."
    elif "regions" in result:
        yield from _describe_regions(result, texts)
    elif images and texts:
        matches = (
            (image, text, f"{match:.1%}")
            for image, row in zip(images, result["match"], strict=True)
            for text, match in zip(texts, row, strict=True)
        )
        yield table(("image", "text", "match"), matches)
    else:
        yield f"Embedded {len(images) + len(texts)}. --json prints the embeddings."
    if result.get("truncated"):
        yield "A text was longer than the model reads or writes, and its end was cut."
    yield f"Answered by {result['version']}" + (f", and drawn in {drawn}" if drawn else "")


def _table(items: Sequence[Result], kind: str, about: str, subjects: Sequence[str]) -> Table:
    """A row for each item, beside the image or the text that it is about."""
    reasons = ["explanation"] if "explanation" in items[0] else []
    rows = (
        (subject, one.get("answer", one.get("text")), *map(one.get, reasons), _confidence(one))
        for subject, one in zip(subjects, items, strict=False)
    )
    return table((about, kind, *reasons, "confidence"), rows)


def _describe_regions(result: Result, texts: Sequence[str]) -> Iterator[RenderableType]:
    from vlops.evaluation.showing.drawing import CONFIDENT, region_name, worded_regions

    regions = worded_regions(result, texts)
    rows = [
        (region_name(one), one["box"] or "none: its words were cut", _confidence(one))
        for number, one in enumerate(regions)
        if number < max(REGIONS, len(texts)) or one["confidence"] >= CONFIDENT
    ]
    header = ("words", "left, top, right, bottom", "confidence")
    yield table(header, rows) if rows else "Nothing was found."
    if more := len(regions) - len(rows):
        yield f"--json lists {more} more, with a confidence under {CONFIDENT:.0%}."
    if any("mask" in one for one in regions):
        yield "Each has a mask, which --draw shows and --json prints."


def _confidence(item: Result) -> str:
    return f"{item['confidence']:.1%}"
