"""Each recipe and each task learning on generated scenes: python benchmarks/scenes.py DIR [RECIPE]

A recipe is trained at `tiny`, exported, and scored from its bundle on held-out scenes. The figure
is how much of the distance from its blind control to a perfect score it closes.

The ResNet takes most of a step, so most recipes read the frozen features of the one that `albef`
has trained on the same training scenes.
"""

import sys
from pathlib import Path

from building import build
from results import record
from timm.models import save_for_hf

from vlops import api
from vlops.core.files import read_json
from vlops.core.recipes import merged
from vlops.data.scenes import write_scenes
from vlops.modeling.model import load_model
from vlops.tasks import TASKS

SCENES = 3000
LABELS = ("retrieval", "vqa", "classification", "pairs", "choice", "classes")
# Every recipe, and every task at least once.
FROZEN = {"vision": {"backbone": "resnet", "pretrained": True, "frozen": True}}
TEACHER = {"decay": 0.8, "queue": 64, "distillation": 0.2}
RUNS = {
    "albef": {"tasks": ["retrieval", "vqa"], "pretrain": {"momentum": TEACHER}},
    "clip": {},
    "vilt": {"tasks": ["referring"], "finetune": {"data": "phrases", "steps": 600}},
    "uniter": FROZEN | {"finetune": {"steps": 5000, "mix": {"pairs": {"weight": 2}}}},
    "villa": FROZEN | {"tasks": ["vqa"]},
    "oscar": FROZEN
    | {"tasks": ["vqa", "referring"], "finetune": {"data": ["scenes", "phrases"], "steps": 1500}},
    "lxmert": FROZEN | {"tasks": ["vqa"]},
    "vilbert": FROZEN | {"tasks": ["vqa"]},
    "vlmo": FROZEN | {"tasks": ["retrieval"]},
    "flava": FROZEN | {"tasks": ["vqa"]},
}


def save_resnet(folder: Path, trained_by: str = "albef") -> None:
    model = load_model(folder / "runs" / trained_by / "finetune/checkpoint", folder)
    save_for_hf(model.network.backbone.network.model, folder / "resnet", safe_serialization=True)


def main(folder: Path, *recipes: str) -> None:
    project = api.init_project(folder, name="scenes")
    # Phrases are kept apart: as captions, they would fit many scenes that retrieval calls wrong.
    for name, labels in (("scenes", LABELS), ("phrases", ["grounding"])):
        api.add_dataset(project, name, write_scenes(folder / name, SCENES, tasks=labels))
    data = {"pretrain": {"data": "scenes"}, "finetune": {"data": "scenes"}}
    for recipe in recipes or RUNS:
        if "vision" in RUNS[recipe]:
            save_resnet(folder)
        results = build(
            project, recipe, merged({"recipe": recipe, "size": "tiny", **data}, RUNS[recipe])
        )
        scores = read_json(results / "provenance.json")["scores"]
        for task, metrics in scores.items():
            for metric in TASKS[task].headline_metrics:
                value, blind = metrics[metric]["value"], metrics[metric]["blind"]
                record(
                    f"Scenes, {recipe}: {task} {metric}",
                    ours=100 * value,
                    peer=None,
                    unit="%",
                    ratio=(value - blind) / (1 - blind),
                    target="0.8 of the gap from the blind control to a perfect score",
                    command=f"python benchmarks/scenes.py DIR {recipe}",
                    blind=100 * blind,
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
