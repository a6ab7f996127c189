"""COCO's JSON: captions, instances, and MDETR's sentences with boxes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vlops.core.errors import RefusedError
from vlops.data.fields import Fields
from vlops.data.paths import PhotoId
from vlops.data.readers.source import Entry, Source, numbered
from vlops.data.values import to_text


class Ids:
    """A list of the file by id. An id is trusted only within its file, and only if it is unique."""

    def __init__(self, kind: str, items: list[dict[str, Any]], key: str = "id") -> None:
        self._kind = kind
        self._items: dict[str | None, list[Fields]] = defaultdict(list)
        for item in items:
            if item not in (same_id := self._items[to_text(item[key])]):
                same_id.append(item)

    def __getitem__(self, id: Any) -> dict[str, Any]:
        if len(found := self._items.get(to_text(id), [])) != 1:
            raise RefusedError(f"the file lists {len(found)} {self._kind} with the id {id!r}")
        return found[0]


def coco(source: Source) -> Iterator[Entry]:
    """A row for each caption, and one for each image with all of its boxes."""
    document = source.document
    images = Ids("images", document["images"])
    categories = Ids("categories", document.get("categories") or [])
    shapes, captioned = defaultdict(list), set()
    for place, annotation in numbered("annotation", document["annotations"]):
        try:
            image = images[annotation.get("image_id")]
        except RefusedError as error:
            yield place, error
            continue
        if "bbox" in annotation or "category_id" in annotation:
            shapes[image["id"]].append(annotation)
        if "caption" in annotation or image["id"] not in shapes:
            captioned.add(image["id"])
            yield place, {"images": [image["file_name"]], "caption": annotation.get("caption")}
    for place, image in numbered("image", document["images"]):
        try:
            if image["id"] in shapes or "caption" in image or (shapes and not captioned):
                yield place, _boxes(images[image["id"]], shapes.get(image["id"], []), categories)
            elif image["id"] not in captioned:
                source.notes["Images without annotations were left out"] += 1
        except RefusedError as error:
            yield place, error


def _boxes(image: Fields, annotations: list[Fields], categories: Ids) -> Fields:
    grounded = "caption" in image
    regions = [
        {
            "bbox": annotation.get("bbox"),
            "mask": annotation.get("segmentation"),
            "crowd": annotation.get("iscrowd"),
            "attributes": annotation.get("attributes"),
            "spans": annotation.get("tokens_positive"),
            # MDETR's categories are placeholders: its words name the boxes.
            "label": None if grounded else categories[annotation.get("category_id")]["name"],
        }
        for annotation in annotations
    ]
    size = [image["width"], image.get("height")] if image.get("width") else None
    row = {"images": [image["file_name"]], "size": size, "regions": regions}
    if not grounded:
        return row
    row |= {"images": [PhotoId(image["file_name"])], "tags": [image.get("dataset_name")]}
    if "answer" in image:
        return row | {"question": image["caption"], "answers": [image["answer"]]}
    return row | {"caption": image["caption"]}
