"""Captions and explanations on real photos: python benchmarks/nlx.py DATA FOLDER [PHOTOS]

DATA holds `flickr8k/`. Two projects are made in FOLDER, since e-SNLI-VE's photos cut across
Flickr8k's splits. One pretraining serves both, and leaves out e-SNLI-VE's held-out photos.
Given PHOTOS, pretraining has only so many, and only the explanations are scored.
"""

import csv
import shutil
import sys
from pathlib import Path
from typing import Any

from building import add_rows, build
from results import record

from vlops import api
from vlops.core.files import read_json
from vlops.evaluation.explanations.study import study_explanations
from vlops.serving.runtime import Request, Runtime

COMMAND = " ".join(["python benchmarks/nlx.py DATA FOLDER", *sys.argv[3:]])
CAPTIONS = {
    "recipe": "nlx-gpt",
    "tasks": ["captioning"],
    "pretrain": {"data": "captions", "max_epochs": 1},
    "finetune": {"steps": 0},
    "evaluate": {"data": "held-out"},
}
EXPLANATIONS = {
    "recipe": "nlx-gpt",
    "tasks": ["explanation"],
    "pretrain": {"data": "captions", "max_epochs": 1},
    "finetune": {"data": "nli"},
    "decoding": {"beams": 1},
}
ALL = 6000
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Smaller judges and fewer queries than the default, to suit two cores.
STUDY = api.StudySettings(
    predictor=MINILM,
    steps=400,
    learning_rate=1e-4,
    embedder=MINILM,
    queries=20,
    photos=100,
    questions=200,
)
# Measured on the same files: the nearest training photos' caption, and a bag of words.
BASELINES = {"cider_d": 42.0, "bleu_4": 12.7, "accuracy": 63.3}
TARGETS = {"cider_d": "65", "bleu_4": "24", "accuracy": "above the text-only baseline"}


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


def make_projects(data: Path, folder: Path, photos: int) -> tuple[api.Project, api.Project]:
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
        add_rows(projects[-1], "captions", train[: 5 * photos], flickr / "images")
        add_rows(projects[-1], other, rows, flickr / "images")
    return projects[0], projects[1]


def report(title: str, scores: dict[str, Any], judged: tuple[str, ...] = ()) -> None:
    for metric, row in scores.items():
        ours, peer = 100 * row["value"], BASELINES[metric] if metric in judged else None
        record(
            f"{title} {metric}",
            ours=ours,
            peer=peer,
            unit="times 100",
            ratio=peer and ours / peer,
            target=TARGETS[metric] if peer else "none",
            command=COMMAND,
            count=row["count"],
            blind=100 * row["blind"] if "blind" in row else None,
        )


def score_captions(project: api.Project) -> None:
    scores = read_json(build(project, "captions", CAPTIONS) / "provenance.json")["scores"]
    report("Flickr8k captions,", scores["captioning"], ("cider_d", "bleu_4"))


def score_explanations(project: api.Project, photos: Path, title: str) -> None:
    scores = read_json(build(project, "explanations", EXPLANATIONS) / "provenance.json")["scores"]
    report(f"{title},", scores["explanation"], ("accuracy",))
    bundle, nli = project.root / "runs/explanations/export/bundle", api.open_dataset(project, "nli")
    studied = study_explanations(project, bundle, [nli], settings=STUDY)
    for name, figures in studied["scores"].items():
        report(f"{title}, {name}", figures)
    runtime, tests = Runtime(bundle), [row for row in hypotheses(photos) if row["split"] == "test"]
    for row in tests[::800]:
        photo = (photos / "images" / row["image"]).read_bytes()
        [result] = runtime.answer([Request(None, [photo], [row["text"]])])
        print(row, [result["answers"][0][key] for key in ("answer", "explanation")])


def share_pretraining(captions: api.Project, explanations: api.Project) -> None:
    for folder in (".vlops/store/features", "runs/{}/pretrain"):
        source, copy = (one.root / folder.format(one.root.name) for one in (captions, explanations))
        shutil.copytree(source, copy, dirs_exist_ok=True)


def main(data: Path, folder: Path, photos: int = ALL) -> None:
    captions, explanations = make_projects(data, folder, photos)
    if photos == ALL:
        score_captions(captions)
    else:
        build(captions, "captions", CAPTIONS, "pretrain")
    share_pretraining(captions, explanations)
    title = "e-SNLI-VE" if photos == ALL else f"e-SNLI-VE after {photos:,} photos"
    score_explanations(explanations, data / "flickr8k", title)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:]))
