"""An evaluation as a page that needs no network: the scores, and the best and worst cases."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from vlops.core.errors import VlopsError
from vlops.core.files import atomic, digest_of
from vlops.core.images import decode_image
from vlops.core.records import Record, Region
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import summarize
from vlops.evaluation.showing import drawing
from vlops.evaluation.showing.figures import HEADER, figure, score_rows
from vlops.serving.runtime import MAX_TEXTS, Request, Runtime
from vlops.tasks import TASKS
from vlops.tasks.base import Result, Task
from vlops.tasks.detection import class_of
from vlops.tasks.explanation import Explanation
from vlops.tasks.writing import Written

CASES = 4
SIDES = (400, 400)


@dataclass(frozen=True)
class Case:
    example: str
    score: str
    # Each picture's caption, and its data: address.
    pictures: list[tuple[str, str]]
    texts: dict[str, list[str]]


@dataclass(frozen=True)
class Section:
    task: str
    metric: str
    worst: list[Case]
    best: list[Case]


def write_report(
    path: Path,
    title: str,
    scores: pa.Table,
    examples: Mapping[str, Sequence[Record]],
    runtime: Runtime,
    images: ImageStore,
) -> None:
    """`examples` are, by task, the records that were scored."""
    sections = [
        _section(TASKS[task], scores, records, runtime, images)
        for task, records in examples.items()
        if task != "retrieval"  # Its scores are ranks in a gallery, which no request shows.
    ]
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=title, header=HEADER, rows=score_rows(summarize(scores)), sections=sections
    )
    with atomic(path) as draft:
        draft.write_text(page, "utf-8")


def _section(
    task: Task, scores: pa.Table, records: Sequence[Record], runtime: Runtime, images: ImageStore
) -> Section:
    metric = task.headline_metrics[0]
    rows = scores.filter((pc.field("task") == task.name) & (pc.field("metric") == metric))
    values = dict(zip(rows["example"].to_pylist(), rows["value"].to_pylist(), strict=True))
    ranking = sorted(values, key=lambda example: (values[example], digest_of(example)))
    # A request can depend on all the records, as when it offers all of their labels.
    requests = zip(records, task.requests(records), strict=True)
    asked = {record.id: (record, texts) for record, texts in requests}

    def case(example: str) -> Case:
        record_id, _, span = (example, "", "") if example in asked else example.rpartition(":")
        (record, texts), score = asked[record_id], figure(metric, values[example])
        files = [images.read(image) for image in record.images]
        [result] = runtime.answer(
            [Request(task.name, files[: task.images_asked], texts[:MAX_TEXTS])]
        )
        if isinstance(result, VlopsError):
            return Case(example, score, [], {"error": [str(result)]})
        if span:
            record, texts, result = one_phrase(record, result, *map(int, span.split("-")))
        return Case(
            example, score, *compare(task, record, [*map(decode_image, files)], texts, result)
        )

    middle = len(ranking) // 2
    worst, best = ranking[:middle][:CASES], ranking[middle:][::-1][:CASES]
    return Section(task.name, metric, list(map(case, worst)), list(map(case, best)))


def one_phrase(
    record: Record, result: Result, start: int, end: int
) -> tuple[Record, list[str], Result]:
    """Grounding asks about a sentence at once, and scores each phrase as an example."""
    spans = sorted({span for one in record.regions if not one.crowd for span in one.spans})
    own = (replace(r, spans=((start, end),)) for r in record.regions if (start, end) in r.spans)
    sentence, found = str(record.wording), result["regions"][spans.index((start, end))]
    return (
        replace(record, regions=tuple(own)),
        [sentence, sentence[start:end]],
        {"regions": [found]},
    )


def compare(
    task: Task,
    record: Record,
    photos: Sequence[Image.Image],
    texts: list[str],
    result: Result,
) -> tuple[list[tuple[str, str]], dict[str, list[str]]]:
    """A case's pictures and texts."""
    pictures = [("photo", photo) for photo in photos]
    said, truth = _said(result), _truth(task, record)
    if "regions" in result:
        found = drawing.shown_regions(task.name, result, texts)
        true = [_true_region(record, region, task) for region in record.regions if not region.crowd]
        words = [region["words"] for region in true]
        pictures = [
            (caption, drawing.draw_regions(photos[0], regions, SIDES, words))
            for caption, regions in (("prediction", found), ("truth", true))
        ]
        said, truth = [] if found else ["nothing"], [] if true else ["nothing"]
    elif "pictures" in result:
        [made], truth = drawing.made_pictures(result), []
        pictures = [("prediction", made), ("truth", photos[0])]
    elif task.name == "explanation":
        attention = result["answers"][0]["attention"]
        pictures.insert(0, ("attention", drawing.draw_attention(photos[0], attention, SIDES)))
    addresses = [(caption, _address(picture)) for caption, picture in pictures]
    asked = texts if len(texts) <= 10 else [", ".join(texts)]
    return addresses, {"asked": asked, "said": said, "truth": truth}


def _said(result: Result) -> list[str]:
    kinds = ("answers", "classes", "captions", "translations", "concepts")
    items = [item for kind in kinds for item in result.get(kind, ())]
    said = (
        f"{drawing.reasoned(one) if 'answer' in one else one['text']} ({one['confidence']:.0%})"
        for one in items
    )
    return [", ".join(said)] if items else []


def _truth(task: Task, record: Record) -> list[str]:
    if isinstance(task, Explanation):
        return [f"{task.answer_of(record)} because {one}" for one in task.references(record)]
    if isinstance(task, Written):
        return task.references(record)
    if task.name == "choice":
        return [record.choices[record.right_choice or 0]]
    if task.name == "vqa":
        return [", ".join(record.answers)]
    return [", ".join(task.credits(record)) if task.name == "concepts" else str(record.label)]


def _true_region(record: Record, region: Region, task: Task) -> Result:
    """A record's region, as a result would give it."""
    assert record.size
    wording = record.wording or ""
    words = " ".join(wording[start:end] for start, end in region.spans)
    if task.name in drawing.DETECTING:
        return {"box": region.box, "words": class_of(region), "attributes": region.attributes}
    mask = region.mask and {"size": record.size[::-1], "counts": region.mask}
    shown = {"box": region.box, "words": words if task.name == "grounding" else wording}
    return shown | ({"mask": mask} if task.name == "segmentation" else {})


def _address(picture: Image.Image) -> str:
    file = io.BytesIO()
    drawing.fitted(picture, SIDES).save(file, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
