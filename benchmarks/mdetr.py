"""Phrase grounding on real photos, beside OWL-ViT: python benchmarks/mdetr.py DATA PROJECT

DATA holds `flickr8k/`. PROJECT is made if need be, and what is up to date in it is reused.
"""

import io
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import transformers
from building import build
from PIL import Image
from results import record

from vlops import api
from vlops.core.files import file_digest
from vlops.data.shards import ImageStore
from vlops.serving.graphs import CORES
from vlops.serving.runtime import Request, Runtime
from vlops.tasks import TASKS

COMMAND = "python benchmarks/mdetr.py DATA PROJECT"
MDETR = {"recipe": "mdetr", "tasks": ["grounding"], "finetune": {"steps": 0}}
OWL_VIT = "google/owlvit-base-patch32"
# R@1 ANY-BOX, measured on the same files: of OWL-ViT on the first 120 test photos, and of the
# usual box for a phrase's last word on all of them.
BASELINES = {120: 69.2, 1000: 28.3}
TIMED_PHOTOS = 10


def add_phrases(project: Path, flickr: Path) -> None:
    lists = [f"--split-list={file}" for file in flickr.glob("Flickr_8k.*Images.txt")]
    command = [sys.executable, "-m", "vlops", "-C", project, "data", "add", "phrases"]
    subprocess.run([*command, flickr / "entities", f"--images={flickr}/images", *lists], check=True)


def test_photos(flickr: Path) -> list[str]:
    names = (flickr / "Flickr_8k.testImages.txt").read_text().split()
    return [file_digest(flickr / "images" / name) for name in names]


def score(project: api.Project, flickr: Path) -> None:
    scores = pq.read_table(build(project, "mdetr", MDETR) / "scores.parquet")
    for count, baseline in BASELINES.items():
        own = scores.filter(pc.field("image").isin(test_photos(flickr)[:count]))
        for metric in ("any_box_r1", "any_box_r5", "any_box_r10", "merged_boxes_r1"):
            rows = own.filter(pc.field("metric") == metric)
            value, blind = (100 * rows[key].to_numpy().mean() for key in ("value", "blind"))
            peer = baseline if metric == "any_box_r1" else None
            record(
                f"Flickr30k Entities, {count} photos: {metric}",
                ours=value,
                peer=peer,
                unit=f"% of {len(rows)} phrases, and {blind:.1f} with the images shuffled",
                ratio=peer and value / peer,
                target="above OWL-ViT" if peer and count == 120 else "none",
                command=COMMAND,
            )


def speed(project: api.Project, flickr: Path) -> None:
    """From a photo's bytes and its five sentences' phrases, to each phrase's best box."""
    torch.set_num_threads(CORES)
    task, runtime = TASKS["grounding"], Runtime(project.root / "runs/mdetr/export/bundle")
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
        return runtime.answer([Request(None, [photo], texts) for texts in sentences])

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
        command=COMMAND,
    )


def main(data: Path, folder: Path) -> None:
    project = api.init_project(folder, "mdetr", "mdetr")
    add_phrases(folder, data / "flickr8k")
    score(project, data / "flickr8k")
    speed(project, data / "flickr8k")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
