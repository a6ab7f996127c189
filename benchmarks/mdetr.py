"""Phrase grounding on real photos: python benchmarks/mdetr.py DATA PROJECT

DATA holds `flickr8k/`. PROJECT is made if need be, and what is up to date in it is reused.
"""

import math
import subprocess
import sys
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from building import build
from results import record

from vlops import api
from vlops.core.files import file_digest

COMMAND = "python benchmarks/mdetr.py DATA PROJECT"
MDETR = {"recipe": "mdetr", "tasks": ["grounding"], "finetune": {"steps": 0}}
# R@1 ANY-BOX, measured on the same files: of OWL-ViT on the first 120 test photos, and of the
# usual box for a phrase's last word on all of them.
BASELINES = {120: 69.2, 1000: 28.3}
# Phrases are also scored by the share of its photo that their largest box covers.
SIZES = {"boxes under 5% of the photo": (0, 0.05), "larger boxes": (0.05, math.inf)}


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
        report(f"{count:,} photos", own, baseline, "above OWL-ViT" if count == 120 else "none")
    shares: dict[str, float] = {}
    for one in api.open_dataset(project, "phrases").records("test"):
        for region in one.regions:
            left, top, right, bottom = region.box
            share = (right - left) * (bottom - top) / math.prod(one.size)
            for start, end in region.spans:
                phrase = f"phrases/{one.id}:{start}-{end}"
                shares[phrase] = max(share, shares.get(phrase, 0))
    for name, (least, most) in SIZES.items():
        phrases = [phrase for phrase, share in shares.items() if least <= share < most]
        report(name, scores.filter(pc.field("example").isin(phrases)), None, "none")


def report(name: str, scores, peer: float | None, target: str) -> None:
    def mean(metric: str, column: str = "value") -> float:
        return 100 * scores.filter(pc.field("metric") == metric)[column].to_numpy().mean()

    record(
        f"Flickr30k Entities, {name}",
        ours=mean("any_box_r1"),
        peer=peer,
        unit="%",
        ratio=peer and mean("any_box_r1") / peer,
        target=target,
        command=COMMAND,
        count=len(scores["example"].unique()),
        blind=mean("any_box_r1", "blind"),
        r5=mean("any_box_r5"),
        r10=mean("any_box_r10"),
        merged=mean("merged_boxes_r1"),
    )


def main(data: Path, folder: Path) -> None:
    project = api.init_project(folder, "mdetr", "mdetr")
    add_phrases(folder, data / "flickr8k")
    score(project, data / "flickr8k")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
