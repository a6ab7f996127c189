"""Makes the versions that serving.py times: python benchmarks/serving_models.py WORK

The models that were scored on real data, in WORK, are registered in float32 and in int8. The tasks
that none of them has get models at `small` that are barely trained, on generated scenes.
"""

import sys
from pathlib import Path
from typing import Any

from building import build

from vlops import api
from vlops.core.recipes import read_models
from vlops.data.scenes import write_scenes
from vlops.orchestration.stages import run_stage

SCORED = {"mdetr": "mdetr", "nlx/captions": "captions", "nlx/explanations": "explanations"}
# Each recipe's tasks, and the labels that teach them.
OTHERS = {
    "albef": (["vqa", "pairs"], ["vqa", "pairs"]),
    "clip": (["zero_shot"], ["classes"]),
    "dall-e": (["text_to_image"], ["retrieval"]),
    "mdetr": (["segmentation", "open_detection"], ["grounding", "detection"]),
    "nlx-gpt": (["translation", "concepts"], ["retrieval", "translation"]),
    "unit": (["text"], ["text"]),
    "uniter": (["referring"], ["grounding"]),
}
WITHOUT_INT8 = ("dall-e", "unit", "uniter")
SETTINGS: dict[str, dict[str, Any]] = {
    "dall-e": {"pretrain": {"steps": 4}},
    # Enough for it to end its sentences.
    "nlx-gpt": {"finetune": {"steps": 60, "max_epochs": 60, "batch_size": 8}},
}


def register(project: api.Project, model: str, settings: dict[str, Any], int8: bool = True) -> None:
    for precision in ("float32", "int8") if int8 else ("float32",):
        build(project, model, settings | {"precision": precision}, "register")


def add_other(folder: Path, recipe: str) -> None:
    tasks, labels = OTHERS[recipe]
    project = api.init_project(folder, recipe, recipe)
    api.add_dataset(project, "scenes", write_scenes(folder / "scenes", 80, tasks=labels))
    brief = {"pretrain": {"steps": 0}, "finetune": {"steps": 8, "batch_size": 8}}
    settings = {"recipe": recipe, "tasks": tasks} | brief | SETTINGS.get(recipe, {})
    register(project, recipe, settings, int8=recipe not in WITHOUT_INT8)


def main(work: Path) -> None:
    for folder, model in SCORED.items():
        project = api.Project(work / folder)
        register(project, model, read_models(project)[model])
    run_stage(api.Project(work / "unit"), "register", "unit")
    for recipe in OTHERS:
        add_other(work / "others" / recipe, recipe)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
