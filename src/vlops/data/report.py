"""The HTML report: one file, with no scripts and nothing to download."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from vlops.core.files import atomic
from vlops.core.images import decode_image
from vlops.core.records import Record, Region
from vlops.data.delivery import Delivery
from vlops.data.kinds import count, tasks_of
from vlops.data.regions import decode_mask
from vlops.data.tables import Subject, label_counts

if TYPE_CHECKING:
    from vlops.data.contracts import Finding

CARDS = 12
ROWS = 200
BARS = 12
PICTURE = 256
COLOURS = ("#e6194b", "#1f9e4a", "#4363d8", "#e07000", "#911eb4", "#008b8b", "#d020b0", "#8a7a00")


def write_report(
    path: Path,
    title: str,
    subject: Subject,
    findings: Sequence[Finding],
    delivery: Delivery | None = None,
    leaks: Sequence[tuple[str, list[str]]] = (),
) -> None:
    @cache
    def picture(image: str, record: Record | None = None) -> str:
        """A small JPEG as a data URL, with the masks of a record painted on."""
        small = decode_image(subject.store.read(image))
        size = small.size
        small.thumbnail((PICTURE, PICTURE))
        for region, colour in _coloured(record).items() if record else ():
            if region.mask:
                mask = Image.fromarray(decode_mask(region, size) * np.uint8(100))
                small.paste(colour, mask=mask.resize(small.size))
        file = io.BytesIO()
        small.save(file, "JPEG", quality=80, comment=b"")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = "{:,}".format
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    page = template.render(
        title=title,
        records=subject.records,
        counts=count(subject.records),
        failed=sorted(
            (f for f in findings if not f.passed), key=lambda f: f.severity != "critical"
        ),
        passed=[finding for finding in findings if finding.passed],
        delivery=delivery,
        leaks=leaks,
        charts=_charts(subject),
        samples=_samples(subject.records),
        picture=picture,
        phrases=_phrases,
        coloured=_coloured,
        cards=CARDS,
        rows=ROWS,
    )
    with atomic(path) as draft:
        draft.write_text(page, "utf-8", errors="replace")


def _charts(subject: Subject) -> dict[str, list[tuple[Any, int]]]:
    records, images, texts = subject.records, subject.images, subject.texts
    positions = Counter(record.right_choice for record in records if record.choices)
    charts: dict[str, list[tuple[Any, int]]] = {
        "Commonest labels and answers": label_counts(records).most_common(BARS),
        "Position of the right choice": [
            (n, positions[n]) for n in range(max((len(r.choices) for r in records), default=0))
        ],
        "Commonest tags": Counter(tag for r in records for tag in r.tags).most_common(BARS),
        "Tokens in a text": _histogram(texts.tokens[texts.tokens > 0]),
        "Regions in a record": _histogram(texts.regions) if texts.regions.any() else [],
        "Short side of an image, in pixels": _histogram(images.short_side),
        "Brightness": _histogram(images.brightness),
        "Sharpness": _histogram(images.sharpness),
    }
    return {title: bars for title, bars in charts.items() if bars}


def _histogram(values: Iterable[float]) -> list[tuple[str, int]]:
    if not (whole := np.asarray(values, np.int64)).size:
        return []
    low = whole.min()
    step = (whole.max() - low) // BARS + 1
    starts = enumerate(np.bincount((whole - low) // step).tolist())
    bars = [(low + n * step, size) for n, size in starts]
    return [(f"{start} to {start + step - 1}" if step > 1 else f"{start}", n) for start, n in bars]


def _samples(records: Sequence[Record]) -> list[Record]:
    """Records from all through the dataset, taking each kind in turn."""
    by_kind: dict[tuple[str, ...], list[Record]] = {}
    for record in records[:: len(records) // 500 + 1]:
        by_kind.setdefault(tuple(tasks_of(record)), []).append(record)
    share = CARDS // max(len(by_kind), 1) or 1
    return [
        record for some in by_kind.values() for record in some[:: len(some) // share or 1][:share]
    ]


def _coloured(record: Record) -> dict[Region, str]:
    """Regions with the same words, or else the same label, share a colour."""
    kinds = dict.fromkeys(region.spans or region.label for region in record.regions)
    colours = dict(zip(kinds, cycle(COLOURS)))
    return {region: colours[region.spans or region.label] for region in record.regions}


def _phrases(record: Record) -> list[tuple[str, str | None]]:
    """The wording in pieces, each with the colour of a region that it names."""
    spans = {span: colour for region, colour in _coloured(record).items() for span in region.spans}

    def colour_at(letter: tuple[int, str]) -> str | None:
        return next((c for (start, end), c in spans.items() if start <= letter[0] < end), None)

    pieces = groupby(enumerate((record.wording or "")[:1000]), colour_at)
    return [("".join(letter for _, letter in letters), colour) for colour, letters in pieces]
