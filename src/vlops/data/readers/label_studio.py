"""Label Studio's JSON export: rectangles, polygons, choices and typed text."""

from collections.abc import Iterator
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from vlops.core.errors import RefusedError
from vlops.data.fields import Fields
from vlops.data.paths import PhotoId
from vlops.data.readers.columns import name_fields
from vlops.data.readers.source import Source


def label_studio(task: Fields, source: Source) -> Iterator[Fields]:
    """Rows for each annotation of a task, or only for those marked as its ground truth."""
    given = name_fields(task["data"], source.options.columns)
    done = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    if not done:
        raise RefusedError("the task has not been annotated")
    given["images"] = [_image(url) for url in given.get("images", ())]
    given["caption"] = next(iter(given.pop("captions", ())), None)
    given.pop("id", None)
    for annotation in [a for a in done if a.get("ground_truth")] or done:
        yield from (given | labels for labels in _labels(annotation["result"], "question" in given))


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
        elif kind in ("choices", "textarea") and not {"x", "points"} & value.keys():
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
