"""How fast mdetr grounds phrases, beside OWL-ViT: python benchmarks/grounding.py DATA PROJECT

PROJECT is the one that mdetr.py has filled.
"""

import io
import sys
import time
from pathlib import Path

import torch
import transformers
from building import newest_versions
from mdetr import test_photos
from PIL import Image
from results import record

from vlops import api
from vlops.data.shards import ImageStore
from vlops.serving.graphs import CORES
from vlops.serving.runtime import Request, Runtime
from vlops.tasks import TASKS

OWL_VIT = "google/owlvit-base-patch32"
TIMED_PHOTOS = 20


def speed(project: api.Project, flickr: Path) -> None:
    """From a photo's bytes and its five sentences' phrases, to each phrase's best box."""
    torch.set_num_threads(CORES)
    bundle = project.store.fetch(newest_versions(project, "mdetr")["float32"].bundle_key)
    task, runtime = TASKS["grounding"], Runtime(bundle)
    records, files = (
        task.select(api.open_dataset(project, "phrases").records("test")),
        ImageStore(project),
    )
    photos = [
        (files.read(photo), [task.request(r) for r in records if r.images == (photo,)])
        for photo in test_photos(flickr)[: 1 + TIMED_PHOTOS]
    ]
    processor = transformers.AutoProcessor.from_pretrained(OWL_VIT)
    peer = transformers.OwlViTForObjectDetection.from_pretrained(OWL_VIT).eval()

    def ours(photo: bytes, sentences: list[list[str]]) -> object:
        results = runtime.answer([Request(None, [photo], texts) for texts in sentences])
        assert all(isinstance(one, dict) for one in results), results
        return results

    @torch.inference_mode()
    def theirs(photo: bytes, sentences: list[list[str]]) -> object:
        phrases = sorted({phrase for _, *some in sentences for phrase in some})
        picture = Image.open(io.BytesIO(photo))
        found = peer(
            **processor(text=[phrases], images=picture, truncation=True, return_tensors="pt")
        )
        return found.pred_boxes[0, found.logits[0].argmax(dim=0)]

    seconds = []
    for answer in (ours, theirs):
        answer(*photos[0])
        started = time.perf_counter()
        for photo in photos[1:]:
            answer(*photo)
        seconds.append((time.perf_counter() - started) / TIMED_PHOTOS)
    record(
        "Grounding a photo's five sentences",
        ours=seconds[0],
        peer=seconds[1],
        unit="s",
        ratio=seconds[1] / seconds[0],
        target="2x OWL-ViT",
        command="python benchmarks/grounding.py DATA PROJECT",
    )


if __name__ == "__main__":
    speed(api.Project(Path(sys.argv[2])), Path(sys.argv[1], "flickr8k"))
