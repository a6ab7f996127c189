"""Visual7W, and what pretraining and villa add: python benchmarks/visual7w.py DATA PROJECT

DATA holds `visual7w/` and `coco/`. PROJECT is made if need be, and what is up to date is reused.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
from building import build
from results import record

from vlops import api
from vlops.release.intervals import resample

# A bag of words fitted on the train and val questions, measured on the same files.
TEXT_ONLY = 61.4
UNITER = {
    "recipe": "uniter",
    "tasks": ["choice"],
    "pretrain": {"data": "coco"},
    "finetune": {"data": "v7w", "max_epochs": 2},
}
MODELS = {
    "scratch": UNITER | {"pretrain": {"steps": 0}},
    "uniter": UNITER,
    # From the same pretrained weights.
    "villa": UNITER | {"finetune": UNITER["finetune"] | {"adversary": {"passes": 2}}},
}


def add_questions(project: Path, data: Path) -> None:
    v7w, command = data / "visual7w", [sys.executable, "-m", "vlops", "-C", project, "data", "add"]
    lists = [f"--split-list={file}" for file in v7w.glob("photos-*.txt")]
    layout = ["--columns=image,question,choices", "--set=right_choice=0", f"--images={v7w}/images"]
    subprocess.run([*command, "v7w", *sorted(v7w.glob("v7w.*.txt")), *layout, *lists], check=True)


def add_data(project: Path, data: Path) -> None:
    add_questions(project, data)
    command = [sys.executable, "-m", "vlops", "-C", project, "data", "add"]
    # Seven of these photos are also among Visual7W's val and test photos, and so stay held out.
    captions = [data / "coco/captions.json", "--set=split=train", "--repair-splits"]
    subprocess.run([*command, "coco", *captions], check=True)


def report(name: str, values, images, peer: float | None, worst: int = 0, **more: float) -> None:
    interval = resample(values, images, confidence=0.975, worst=worst)
    record(
        f"Visual7W, {name}",
        ours=100 * interval.mean,
        peer=peer,
        unit="%",
        ratio=peer and 100 * interval.mean / peer,
        target="5 points above text alone, and above its blind control" if peer else "none",
        command="python benchmarks/visual7w.py DATA PROJECT",
        low=100 * interval.low,
        high=100 * interval.high,
        **more,
    )


def main(data: Path, folder: Path) -> None:
    project = api.init_project(folder, "uniter", "uniter")
    add_data(folder, data)
    scores = {}
    for model, settings in MODELS.items():
        if model == "villa":
            pretrained = folder / "runs/uniter/pretrain"
            shutil.copytree(pretrained, folder / "runs/villa/pretrain", dirs_exist_ok=True)
        table = pq.read_table(build(project, model, settings) / "scores.parquet").sort_by("example")
        scores[model], blind, images = (
            table[key].to_numpy() for key in ("value", "blind", "image")
        )
        report(model, scores[model], images, TEXT_ONLY, blind=100 * blind.mean())
    for name, after, before in (("pretraining", "uniter", "scratch"), ("villa", "villa", "uniter")):
        report(f"added by {name}", scores[after] - scores[before], images, None, worst=-1)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
