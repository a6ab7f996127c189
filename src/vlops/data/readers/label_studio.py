"""Label Studio's JSON export: rectangles, polygons, choices and typed text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from vlops.core.errors import RefusedError
from vlops.data.fields import Fields
from vlops.data.paths import PhotoId
from vlops.data.readers.columns import mapped_columns, plain_name, read_fields
from vlops.data.readers.source import Entry, Source

# The field that a control's words fill, unless they answer a question.
FIELDS = {"choices": "label", "textarea": "captions"}


def label_studio(task: Fields, source: Source) -> Iterator[Fields]:
    """Rows for each annotation of a task, or only for those marked as its ground truth."""
    given = read_fields(task["data"], source)
    done = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    if not done:
        raise RefusedError("the task has not been annotated")
    given["images"] = [_image(url) for url in given.get("images", ())]
    given["caption"] = next(iter(given.pop("captions", ())), None)
    given.pop("id", None)
    for annotation in [a for a in done if a.get("ground_truth")] or done:
        results, controls = _wanted(annotation["result"], task["data"], "question" in given, source)
        for labels in _labels(results, "question" in given):
            yield given | labels | {"controls": controls}


def check_controls(rows: Iterable[Entry]) -> Iterator[Entry]:
    """Hold an export's rows back until all of them show what its project asked for."""
    held = []
    names = defaultdict(set)
    for place, row in rows:
        if isinstance(row, dict) and "controls" in row:
            held.append((place, row))
            for field, name in row.pop("controls"):
                names[field].add(name)
        else:
            yield place, row
    for field, found in names.items():
        if len(found) > 1:
            raise RefusedError(
                f"the controls {' and '.join(sorted(found))} would be mixed up as {field}: "
                f"choose one, as in --columns {field}={min(found)}"
            )
    has_shapes = any(row.get("regions") for _, row in held)
    for place, row in held:
        is_blank = "regions" in row and not has_shapes
        yield place, RefusedError("the annotation is empty") if is_blank else row


def _wanted(
    results: list[Fields], data: Fields, has_question: bool, source: Source
) -> tuple[list[Fields], list[tuple[str, str]]]:
    """The results that `--columns` does not rule out, and the field and name of each control."""
    mapped = mapped_columns(tuple(source.options.columns))
    chosen = {c.field: name for name, c in mapped.items() if name not in map(plain_name, data)}
    kept, controls = [], []
    for result in results:
        if result["type"] in FIELDS:
            field = "answers" if has_question else FIELDS[result["type"]]
            name = result.get("from_name", "")
            # A control can be chosen for its own field, but not turned into another.
            if plain_name(name) not in mapped or mapped[plain_name(name)].field == field:
                source.columns.add(name)
            if chosen.get(field, plain_name(name)) != plain_name(name):
                source.notes[f"The control {name!r} was left out"] += 1
                continue
            controls.append((field, name))
        kept.append(result)
    return kept, controls


def _image(url: str) -> PhotoId:
    parts = urlsplit(url)
    return PhotoId(parse_qs(parts.query).get("d", [unquote(parts.path)])[0])


def _labels(results: list[Fields], has_question: bool) -> Iterator[Fields]:
    regions: dict[object, Fields] = {}
    words: list[tuple[str, str]] = []
    drawn: Fields = {}
    for number, result in enumerate(results):
        kind, value = result["type"], result.get("value", {})
        if kind.removesuffix("labels") in ("rectangle", "polygon", "") and "start" not in value:
            size = [result["original_width"], result["original_height"]]
            # A browser shows a photo upright. A shape and its label may be two results with one id.
            drawn = {"size": size, "frame": "upright"}
            region = regions.setdefault(result.get("id", number), _shape(value, size))
            region["label"] = next(iter(value.get(kind, ())), region.get("label"))
        elif kind in FIELDS and not {"x", "points"} & value.keys():
            field = "label" if kind == "choices" else "caption"
            words += [(field, text) for text in value.get("choices") or value["text"]]
        else:
            raise RefusedError(f"results of the type {kind!r} cannot be imported")
    if has_question:
        yield {"answers": [text for _, text in words]}
    else:
        yield from ({field: text} for field, text in words)
    if regions or not results:
        yield drawn | {"regions": list(regions.values()), "question": None}


def _shape(value: Fields, size: list[int]) -> Fields:
    """Positions are percentages, and a rectangle turns clockwise about its top left corner."""
    scale = np.array(size) / 100
    if "points" in value:
        outline = np.array(value["points"]) * scale
    else:
        turn = np.radians(value.get("rotation", 0))
        extent = np.array([value["width"], value["height"]]) * scale
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * extent
        outline = corners @ [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
        outline += np.array([value["x"], value["y"]]) * scale
    box = [*outline.min(axis=0).tolist(), *outline.max(axis=0).tolist()]
    is_box = "points" not in value and not value.get("rotation")
    return {"box": box, "mask": None if is_box else [outline.ravel().tolist()]}
