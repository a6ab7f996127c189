"""The models that decode, on generated scenes: python benchmarks/scenes_decoders.py DIR [MODEL]

Each is trained at `tiny`, exported, and scored from its bundle on held-out scenes. No training
scene has a purple triangle, and a second test set has one in every scene.
"""

import base64
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from building import build
from PIL import Image, ImageDraw
from results import record
from scenes import FROZEN, save_resnet

from vlops import api
from vlops.core.preprocessing import to_pixels
from vlops.core.recipes import merged
from vlops.data.scenes import COLOURS, PLACES, SHAPES, Thing, _draw_shape, write_scenes
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import for_task, score_bundle, summarize
from vlops.serving.runtime import Runtime
from vlops.tasks import TASKS

UNSEEN = ("purple", "triangle")
LABELS = {
    "things": ("grounding", "detection", "vqa", "classification", "choice", "text"),
    "words": ("retrieval", "explanation", "translation"),
}
CONCEPTS = {
    "writer": {"concepts": 12},
    "tasks": ["explanation", "concepts"],
    "pretrain": {"mix": {"captions": {"weight": 0}, "concepts": {"weight": 1}}},
}
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "mdetr": ("things", {}),
    "mdetr-answers": ("things", {"recipe": "mdetr", "tasks": ["vqa"]}),
    "unit": ("things", {}),
    "nlx-gpt": ("words", {}),
    "concepts": ("words", {"recipe": "nlx-gpt"} | FROZEN | CONCEPTS),
    "dall-e": ("words", {}),
    "x-lxmert": ("words", {}),
}
# The others are judged by their first headline metric, and should reach 85%.
TARGETS = {"mask_iou": 70, "ap50": 70}
FACT = re.compile(rf"({'|'.join(COLOURS)}) ({'|'.join(SHAPES)}) at the ({'|'.join(PLACES)})")


def agreement(found: set, true: set) -> float:
    """A fact is a thing's colour, shape and place. One left out costs as much as a false one."""
    return len(found & true) / max(len(found), len(true))


def read_back(pixels: np.ndarray) -> set[tuple[str, str, str]]:
    """The things in a picture: each quarter's commonest colour, and the shape that fits it best."""
    large = np.asarray(Image.fromarray(pixels).resize((128, 128), Image.Resampling.BICUBIC), float)
    palette, facts = np.array(list(COLOURS.values())), set()
    for place, (column, row) in PLACES.items():
        quarter = large[64 * row :, 64 * column :][:64, :64]
        contrast = np.linalg.norm(quarter - np.median(large, axis=(0, 1)), axis=-1)
        if (inside := contrast > max(70, np.quantile(contrast, 0.9) / 2)).sum() < 200:
            continue
        colour = np.linalg.norm(palette - np.median(quarter[inside], axis=0), axis=1).argmin()
        fits = {shape: _best_fit(inside, shape) for shape in SHAPES}
        facts.add((list(COLOURS)[colour], max(fits, key=fits.__getitem__), place))
    return facts


def _best_fit(inside: np.ndarray, shape: str) -> float:
    """The best IoU with this shape, at the sizes that scenes have, when their centres are one."""
    fits, centre = [], np.argwhere(inside).mean(axis=0)
    for side in range(36, 53, 2):
        top, left = (centre - side * np.array([2 / 3 if shape == "triangle" else 0.5, 0.5])).round()
        canvas = Image.new("L", (64, 64))
        box = (left, top, left + side, top + side)
        _draw_shape(ImageDraw.Draw(canvas), Thing("", shape, "", box), (1,))
        fits.append(
            (inside & np.asarray(canvas, bool)).sum() / (inside | (np.asarray(canvas) > 0)).sum()
        )
    return max(fits)


def facts_right(task: Any, asked: Any, result: dict, trait: int | None = None) -> float:
    if task.name == "text_to_image":
        drawn = Image.open(io.BytesIO(base64.b64decode(result["pictures"][0]["png"])))
        sides = read_back(np.asarray(drawn)), FACT.findall(asked.caption)
        return agreement(*({f if trait is None else (f[trait], f[2]) for f in s} for s in sides))
    said, [true] = task.said(result), task.references(asked)
    if task.name == "translation":
        return said == true
    return agreement(set(FACT.findall(said)), set(FACT.findall(true)))


def figures(project: api.Project, bundle: Path, data: str, split: Any) -> Iterator[tuple]:
    """Each task and metric, its value and its blind control."""
    dataset, runtime = api.open_dataset(project, data), Runtime(bundle)
    files, size = ImageStore(project), runtime.manifest.image_size

    for name, scores in summarize(score_bundle(project, bundle, [dataset], split)).items():
        task: Any = TASKS[name]
        metrics = ["ap50", "attributes"] if "ap50" in scores else task.headline_metrics[:1]
        for metric in scores.keys() & set(metrics) - {"cider_d", "likeness"}:
            yield name, metric, scores[metric]["value"], scores[metric]["blind"]
        if task.head in ("writing", "drawing"):
            records = task.merge(task.select(dataset.records(split)))
            graphs, encode = for_task(runtime, name, files)
            replies = list(task.replies(graphs, records, encode))
            both = [
                [facts_right(task, asked, one) for one in results] for asked, *results in replies
            ]
            yield name, "facts", *map(fmean, zip(*both, strict=True))
        if task.head == "drawing":
            for trait, column in (("colours", 0), ("shapes", 1)):
                both = [[facts_right(task, r, one, column) for one in rest] for r, *rest in replies]
                yield name, trait, *map(fmean, zip(*both, strict=True))
            real = [(to_pixels(files.read(r.images[0]), size), r.caption) for r in records]
            read = (agreement(read_back(pixels), set(FACT.findall(text))) for pixels, text in real)
            yield name, "facts read from the real scenes", fmean(read), 0


def main(folder: Path, *models: str) -> None:
    project = api.init_project(folder, name="scenes")
    for name, labels in LABELS.items():
        api.add_dataset(project, name, write_scenes(folder / name, 3000, 0, labels, without=UNSEEN))
        unseen = write_scenes(folder / f"{name}-unseen", 250, 1, labels, only_with=UNSEEN)
        api.add_dataset(project, f"{name}-unseen", unseen)
    for model in models or RUNS:
        data, own = RUNS[model]
        if "vision" in own:
            save_resnet(folder, "nlx-gpt")
        stages = {stage: {"data": data} for stage in ("pretrain", "finetune")}
        settings = merged({"recipe": model, "size": "tiny", **stages}, own)
        bundle = build(project, model, settings, "export") / "bundle"
        # No model learns from the second set, so its largest split is held out too.
        second = figures(project, bundle, f"{data}-unseen", "train")
        unseen = {(task, metric): value for task, metric, value, _ in second}
        for task, metric, value, blind in figures(project, bundle, data, "test"):
            target = TARGETS.get(metric, 85)
            record(
                f"Scenes, {model}: {task} {metric}",
                ours=100 * value,
                peer=None,
                unit="%",
                ratio=100 * value / target,
                target=str(target),
                command=f"python benchmarks/scenes_decoders.py DIR {model}",
                blind=100.0 * blind,
                unseen=100 * unseen[task, metric],
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
