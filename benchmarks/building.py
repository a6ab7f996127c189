"""Bringing a model up to its scores in this process, which saves starting one for each stage."""

import json
import time
from pathlib import Path
from typing import Any

from vlops import api
from vlops.core.files import write_json
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, list_versions
from vlops.orchestration.plans import stage_folder
from vlops.orchestration.stages import run_stage
from vlops.serving.bundle import Manifest


def build(project: api.Project, model: str, settings: Any, last: str = "evaluate") -> Path:
    """Run the stages that are out of date, and return the last one's folder."""
    write_json(project.root / "params.yaml", {"models": {model: settings}})
    run_stage(project, "plan", model)
    for target, reasons in api.preview(project, last, model=model).items():
        if reasons:
            started = time.process_time()
            run_stage(project, target.partition("@")[0], model)
            print(f"{target} took {time.process_time() - started:.0f} s of CPU time", flush=True)
    return stage_folder(project, model, last)


def newest_versions(project: api.Project, model: str) -> dict[str, Version]:
    """By precision."""
    own = (one for one in list_versions(Ledger.of(project)) if one.model == model)
    return {Manifest.read(project.store.fetch(one.bundle_key)).precision: one for one in own}


def paths_of(project: api.Project, version: Version) -> list[Path]:
    """Of the project, the bundle and the checkpoint."""
    return [project.root, *map(project.store.fetch, (version.bundle_key, version.checkpoint_key))]


def add_rows(project: api.Project, name: str, rows: list[dict[str, Any]], images: Path) -> None:
    file = project.root / f"{name}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    api.add_dataset(project, name, file, images=images, repair_splits=True)
