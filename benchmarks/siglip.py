"""`clip` from SigLIP on Flickr8k: python benchmarks/siglip.py DATA PROJECT

DATA holds `flickr8k/`. It trains on a part of the train split, since SigLIP takes over two hours
of one core to encode all of it.
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq
from building import build
from flickr8k import add_captions, report

from vlops import api

# Photos, and captions of each.
SIZES = {"train": (3200, 2), "dev": (500, 5), "test": (1000, 5)}
SETTINGS = {"recipe": "clip", "tasks": ["retrieval"], "references": 6400}
# SigLIP's R@1 with no training, measured on the same files.
ZERO_SHOT = {"image_to_text": 82.4, "text_to_image": 70.0}


def main(data: Path, folder: Path) -> None:
    project = api.init_project(folder, "clip", "siglip")
    add_captions(project, data / "flickr8k", SIZES)
    scores = pq.read_table(build(project, "siglip", SETTINGS) / "scores.parquet")
    report("clip from SigLIP", scores, ZERO_SHOT, "3 points above zero-shot")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
