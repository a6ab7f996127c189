"""Retrieval on Flickr8k, through a user's commands: python benchmarks/flickr8k.py DATA PROJECT

DATA holds `flickr8k/`. PROJECT is made if need be, and what is up to date in it is reused.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq
from results import record

from vlops import api
from vlops.release.intervals import resample

# R@1 of two-layer heads on the same frozen backbones, measured on the same files.
TRAINED_PROJECTIONS = {"image_to_text": 43.1, "text_to_image": 34.6}


def vlops(*args: object) -> Any:
    command = [sys.executable, "-m", "vlops", *map(str, args), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def add_captions(project: api.Project, folder: Path, sizes: dict[str, tuple[int, int]]) -> Any:
    """A dataset with, of each split, the first so many photos and so many captions of each."""
    lines = (folder / "Flickr8k.token.txt").read_text().splitlines()
    captions = dict(line.split("\t") for line in lines)
    rows = [
        {"image": photo, "caption": captions[f"{photo}#{number}"], "split": split}
        for split, (photos, each) in sizes.items()
        for photo in (folder / f"Flickr_8k.{split}Images.txt").read_text().split()[:photos]
        for number in range(each)
    ]
    file = project.root / "captions.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return api.add_dataset(project, "flickr", file, images=folder / "images").dataset


def report(model: str, scores: Any, baselines: dict[str, float], target: str) -> None:
    """`scores` has a row for each query and metric."""
    for way, baseline in baselines.items():
        r1, r5, r10 = (scores.filter(pc.field("metric") == f"{way}_r{k}") for k in (1, 5, 10))
        ours = resample(r1["value"].to_numpy(), r1["image"].to_numpy(), confidence=0.975)
        record(
            f"Flickr8k retrieval, {model}: {way}",
            ours=100 * ours.mean,
            peer=baseline,
            unit="%",
            ratio=100 * ours.mean / baseline,
            target=target,
            command=f"python benchmarks/{Path(sys.argv[0]).name} DATA PROJECT",
            low=100 * ours.low,
            high=100 * ours.high,
            r5=100 * r5["value"].to_numpy().mean(),
            r10=100 * r10["value"].to_numpy().mean(),
        )


def main(data: Path, project: Path) -> None:
    vlops("init", project, "--name", "flickr")
    captions = data / "flickr8k" / "Flickr8k.token.txt"
    vlops("-C", project, "data", "add", "flickr8k", captions, "--skip-rejected")
    for precision in ("float32", "int8"):
        vlops("-C", project, "run", "--set", f"precision={precision}")
        scores = pq.read_table(project / "runs/flickr/evaluate/scores.parquet")
        target = "5 points above trained projections"
        report(f"albef in {precision}", scores, TRAINED_PROJECTIONS, target)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
