"""Captions and explanations on real photos: python benchmarks/nlx.py DATA FOLDER

DATA holds `flickr8k/`. Two projects are made in FOLDER, since e-SNLI-VE's photos cut across
Flickr8k's splits. One pretraining serves both, and leaves out e-SNLI-VE's held-out photos.
"""

import csv
from pathlib import Path
from typing import Any

from building import add_rows

from vlops import api

COMMAND = "python benchmarks/nlx.py DATA FOLDER"
CAPTIONS = {
    "recipe": "nlx-gpt",
    "tasks": ["captioning"],
    "pretrain": {"data": "captions"},
    "finetune": {"steps": 0},
    "evaluate": {"data": "held-out"},
}
EXPLANATIONS = {
    "recipe": "nlx-gpt",
    "tasks": ["explanation"],
    "pretrain": {"data": "captions"},
    "finetune": {"data": "nli"},
    "decoding": {"beams": 1},
}


def hypotheses(folder: Path) -> list[dict[str, Any]]:
    """e-SNLI-VE's `test` file trains, but for every eighth photo, and its `dev` file is scored."""
    photos = {path.name.partition("_")[0]: path.name for path in (folder / "images").iterdir()}
    rows = []
    for name, split in (("test", "train"), ("dev", "test")):
        with (folder / f"esnlive/esnlive_{name}.csv").open() as file:
            rows += [
                {"image": photos[row["Flickr30kID"].removesuffix(".jpg")], "split": split}
                | {"text": row["hypothesis"], "label": row["gold_label"]}
                | {"explanation": row["explanation"]}
                for row in csv.DictReader(file)
            ]
    val = set(sorted({row["image"] for row in rows if row["split"] == "train"})[::8])
    return [row | {"split": "val"} if row["image"] in val else row for row in rows]


def make_projects(data: Path, folder: Path) -> tuple[api.Project, api.Project]:
    flickr = data / "flickr8k"
    nli, lines = hypotheses(flickr), (flickr / "Flickr8k.token.txt").read_text().splitlines()
    captions = dict(line.split("\t") for line in lines)
    left_out = {row["image"] for row in nli if row["split"] != "train"}
    train, dev, test = (
        [
            {"image": photo, "caption": captions[f"{photo}#{number}"], "split": split}
            for photo in (flickr / f"Flickr_8k.{split}Images.txt").read_text().split()
            for number in range(5)
            if split != "train" or photo not in left_out
        ]
        for split in ("train", "dev", "test")
    )
    projects = []
    for name, other, rows in (("captions", "held-out", dev + test), ("explanations", "nli", nli)):
        projects.append(api.init_project(folder / name, "nlx-gpt", name))
        add_rows(projects[-1], "captions", train, flickr / "images")
        add_rows(projects[-1], other, rows, flickr / "images")
    return projects[0], projects[1]
