"""How fast mdetr grounds phrases, beside OWL-ViT: python benchmarks/grounding.py DATA PROJECT

PROJECT is the one that mdetr.py has filled.
"""

import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from building import newest_versions, paths_of
from mdetr import test_photos
from measuring import Measured, apart, compare, operations, timed
from PIL import Image
from serving_peer import eager_runtime

from vlops import api
from vlops.data.shards import ImageStore
from vlops.serving.graphs import CORES
from vlops.serving.runtime import Request, Runtime
from vlops.tasks import TASKS

OWL_VIT = "google/owlvit-base-patch32"
TIMED_PHOTOS = 20
# Its file, and each of its sentences with their phrases.
type Photo = tuple[bytes, list[list[str]]]


def ours(bundle: Path, photos: list[Photo]) -> Measured:
    return in_turn(partial(ground, Runtime(bundle, "cpu")), photos)


def ground(runtime: Runtime, photo: bytes, sentences: list[list[str]]) -> None:
    results = runtime.answer([Request(None, [photo], texts) for texts in sentences])
    assert all(isinstance(one, dict) for one in results), results


@torch.inference_mode()
def theirs(photos: list[Photo]) -> Measured:
    torch.set_num_threads(CORES)
    processor = transformers.AutoProcessor.from_pretrained(OWL_VIT)
    peer = transformers.OwlViTForObjectDetection.from_pretrained(OWL_VIT).eval()

    def find(photo: bytes, sentences: list[list[str]]) -> object:
        phrases = sorted({phrase for _, *some in sentences for phrase in some})
        picture = Image.open(io.BytesIO(photo))
        found = peer(
            **processor(text=[phrases], images=picture, truncation=True, return_tensors="pt")
        )
        return found.pred_boxes[0, found.logits[0].argmax(dim=0)]

    return in_turn(find, photos)


def in_turn(answer: Callable, photos: list[Photo]) -> Measured:
    """The first photo is not timed."""
    answer(*photos[0])
    return timed(lambda: [answer(*photo) for photo in photos[1:]])


def main(project: api.Project, flickr: Path) -> None:
    """From a photo's bytes and its five sentences' phrases, to each phrase's best box."""
    task, files = TASKS["grounding"], ImageStore(project)
    records = task.select(api.open_dataset(project, "phrases").records("test"))
    photos = [
        (files.read(photo), [task.request(r) for r in records if r.images == (photo,)])
        for photo in test_photos(flickr)[: 1 + TIMED_PHOTOS]
    ]
    paths = paths_of(project, newest_versions(project, "mdetr")["float32"])
    sides = apart(ours, paths[1], photos), apart(theirs, photos)
    eager = eager_runtime(*paths)
    compare(
        "Grounding a photo's five sentences",
        *sides,
        count=TIMED_PHOTOS,
        unit="photos",
        target="2x OWL-ViT",
        command="python benchmarks/grounding.py DATA PROJECT",
        work=operations(lambda: [ground(eager, *photo) for photo in photos[1:]]),
        as_trained=False,
    )


if __name__ == "__main__":
    main(api.Project(Path(sys.argv[2])), Path(sys.argv[1], "flickr8k"))
