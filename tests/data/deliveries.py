"""Making the files that a user would bring."""

import io
import json

import numpy as np
from PIL import Image

from vlops.data.importing import check_data


def photo(seed, size=(100, 100)):
    """Smooth colours with some grain, different for each seed."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(20, 236, (5, 5, 3), np.uint8)).resize(size)
    return Image.fromarray(
        (smooth + rng.integers(-12, 13, (*size[::-1], 1))).clip(0, 255).astype("u1")
    )


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def put_photos(folder, *names, first=0):
    for seed, name in enumerate(names, first):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(folder / name)


def write(path, content):
    """Text or bytes as they are, and other values as JSON, or as JSON Lines by the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = "\n".join(map(json.dumps, content if path.suffix == ".jsonl" else [content]))
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def captioned(folder, seeds, name="labels.jsonl", **fields):
    """A file with one caption for the photo of each seed."""
    for seed in seeds:
        put_photos(folder, f"{seed}.png", first=seed)
    return write(
        folder / name, [{"image": f"{s}.png", "caption": f"photo {s}", **fields} for s in seeds]
    )


def review(file, **options):
    return check_data(file, run_contracts=False, **options)


def read(file, **options):
    """The records of a file that must have no faults, in its order."""
    items = review(file, **options).delivery.items
    assert [item.reason for item in items if item.status == "rejected"] == []
    return [item.record for item in items]


def rejections(file, **options):
    items = review(file, **options).delivery.with_status("rejected")
    return {item.place: item.reason for item in items}
