"""Generated texts in COCO's caption formats, which the official METEOR and SPICE tools read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vlops.core.errors import UsageError
from vlops.core.files import atomic
from vlops.core.records import Record
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import results_of
from vlops.serving.runtime import Runtime
from vlops.tasks import TASKS
from vlops.tasks.base import Result
from vlops.tasks.explanation import Explanation
from vlops.tasks.writing import Written

WRITING = {name: task for name, task in TASKS.items() if isinstance(task, Written)}


def write_predictions(
    folder: Path, examples: Mapping[str, Sequence[Record]], runtime: Runtime, images: ImageStore
) -> list[Path]:
    files = []
    for name in filter(WRITING.__contains__, examples):
        results = results_of(WRITING[name], examples[name], runtime, images)
        facts = images.facts_of({record.images[0] for record in examples[name]})
        file_names = dict(zip(facts["sha256"].to_pylist(), facts["name"].to_pylist(), strict=True))
        files += write_captions(folder, WRITING[name], results, file_names)
    return files


def check_predictions(folder: Path, tasks: Iterable[str]) -> None:
    if WRITING.keys().isdisjoint(tasks):
        raise UsageError(
            f"Predictions are written for {', '.join(WRITING)}, but this version and data have "
            "none of these tasks in common. To see its answers, use --report."
        )
    if (nearest := next(filter(Path.exists, (folder, *folder.absolute().parents)))).is_file():
        raise UsageError(f"{nearest} is a file. Name a folder for the predictions.")


def write_captions(
    folder: Path,
    task: Written,
    results: Iterable[tuple[Record, Result]],
    file_names: Mapping[str, str],
) -> list[Path]:
    """Each example is one of COCO's images, since a photo can have several questions."""
    numbered = dict(enumerate(sorted(results, key=lambda pair: pair[0].id), 1))
    sets = {task.name: numbered}
    if isinstance(task, Explanation):
        sets[f"{task.name}_filtered"] = {
            n: one for n, one in numbered.items() if task.is_right(*one)
        }
    files = []
    for name, chosen in sets.items():
        for kind, document in _documents(task, chosen, file_names).items():
            path = folder / f"{name}_{kind}.json"
            if not chosen:
                # pycocotools cannot load an empty list, and another version's file must not stay.
                path.unlink(missing_ok=True)
                continue
            with atomic(path) as draft:
                # In ASCII, since pycocotools opens files in the locale's encoding.
                draft.write_text(json.dumps(document))
            files.append(path)
    return files


def _documents(
    task: Written, results: Mapping[int, tuple[Record, Result]], file_names: Mapping[str, str]
) -> dict[str, object]:
    references = ((n, text) for n, (one, _) in results.items() for text in task.references(one))
    return {
        "results": [{"image_id": n, "caption": task.said(one)} for n, (_, one) in results.items()],
        "references": {
            "info": {"description": f"References for {task.name}"},
            "licenses": [],
            "type": "captions",
            "images": [
                {"id": n, "file_name": file_names[record.images[0]], "example": record.id}
                for n, (record, _) in results.items()
            ],
            "annotations": [
                {"id": number, "image_id": n, "caption": text}
                for number, (n, text) in enumerate(references, 1)
            ],
        },
    }
