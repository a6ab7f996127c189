"""One model for three tasks on real data: python benchmarks/unit.py DATA PROJECT

DATA holds `coco/`, `visual7w/` and `flickr8k/`. What is up to date in PROJECT is reused.
"""

import subprocess
import sys
from pathlib import Path

import torch
import transformers
from building import add_rows, build
from nlx import hypotheses
from results import record
from visual7w import add_questions

from vlops import api
from vlops.core.files import read_json
from vlops.core.preprocessing import to_pixels
from vlops.core.pretrained import locate
from vlops.core.recipes import merged
from vlops.data.shards import ImageStore
from vlops.modeling.encoders.backbones import Normalize
from vlops.tasks.detection import class_of
from vlops.tasks.precision import average_precision

UNIT = {
    "recipe": "unit",
    "tasks": ["detection", "choice", "entailment"],
    "finetune": {"data": ["coco", "v7w", "nli"]},
}
DETR, SIZE = "facebook/detr-resnet-50", 256
METRICS = {"detection": "map", "choice": "accuracy", "entailment": "accuracy"}
# A bag of words, measured on the same files.
TEXT_ONLY = {"choice": 61.4, "entailment": 63.3}
# Short runs, scored on the val splits. A task has the same steps in each.
STEPS = {"detection": 14, "choice": 70, "entailment": 70}
SHORT = merged(UNIT, {"finetune": {"steps": sum(STEPS.values())}, "evaluate": {"split": "val"}})
COMPARED = {
    "shared": SHORT,
    "separate": SHORT | {"queries": {"shared": False}},
    **{
        f"only-{task}": merged(SHORT, {"tasks": [task], "finetune": {"steps": steps}})
        for task, steps in STEPS.items()
    },
}


def add_data(project: api.Project, data: Path) -> None:
    add_questions(project.root, data)
    add_rows(project, "nli", hypotheses(data / "flickr8k"), data / "flickr8k/images")
    # The usual tenth of so few photos would be too few to score.
    instances, lists = data / "coco/instances.json", []
    photos = sorted(image["file_name"] for image in read_json(instances)["images"])
    for split, turns in (("test", {0, 4}), ("val", {1}), ("train", {2, 3, 5, 6, 7})):
        file = project.root / f"coco-{split}.txt"
        file.write_text("\n".join(name for n, name in enumerate(photos) if n % 8 in turns))
        lists.append(f"--split-list={file}")
    command = [sys.executable, "-m", "vlops", "-C", project.root, "data", "add", "coco"]
    subprocess.run([*command, instances, *lists, "--repair-splits"], check=True)


@torch.inference_mode()
def detrs_map(project: api.Project) -> float:
    """transformers' DETR, on the same test photos squashed to the same size."""
    folder, files = locate(DETR, project.root), ImageStore(project)
    detr = transformers.DetrForObjectDetection.from_pretrained(folder).eval()
    records, results = api.open_dataset(project, "coco").records("test"), []
    for one in records:
        pixels = torch.tensor(to_pixels(files.read(one.images[0]), SIZE))[None]
        outputs, sizes = detr(Normalize.of(folder)(pixels)), [one.size[::-1]]
        [found] = transformers.DetrImageProcessor().post_process_object_detection(outputs, 0, sizes)
        rows = zip(*(found[key].tolist() for key in ("boxes", "labels", "scores")), strict=True)
        names = detr.config.id2label
        results.append(
            {"regions": [{"box": b, "words": names[n], "confidence": s} for b, n, s in rows]}
        )
    return average_precision(records, results, class_of).mean


def score(project: api.Project, model: str, settings: dict, peers: dict[str, float]) -> None:
    scores = read_json(build(project, model, settings) / "provenance.json")["scores"]
    for task, metrics in scores.items():
        row, peer = metrics[METRICS[task]], peers.get(task)
        target = "0.9 of DETR's" if task == "detection" else "above the text-only baseline"
        record(
            f"UniT, {model}: {task} {METRICS[task]}",
            ours=100 * row["value"],
            peer=peer,
            unit="%",
            ratio=peer and 100 * row["value"] / peer,
            target=target if peer else "none",
            command="python benchmarks/unit.py DATA PROJECT",
            count=row["count"],
            blind=100 * row["blind"],
        )


def main(data: Path, folder: Path) -> None:
    project = api.init_project(folder, "unit", "unit")
    add_data(project, data)
    score(project, "unit", UNIT, TEXT_ONLY | {"detection": 100 * detrs_map(project)})
    for model, settings in COMPARED.items():
        score(project, model, settings, {})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
