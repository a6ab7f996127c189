"""The stages of dvc.yaml, a function each. Each imports only what it needs, to start quickly."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vlops.core.architecture import Vision
from vlops.core.errors import RefusedError, UsageError, unknown
from vlops.core.files import atomic, digest_of, file_digests, read_json, write_json
from vlops.core.project import Project
from vlops.core.recipes import Phase, read_models
from vlops.core.script import Decoding
from vlops.data.datasets import open_dataset
from vlops.orchestration.leases import end_lease, renewing_lease, take_lease
from vlops.orchestration.plans import Plan, make_plans, stage_folder
from vlops.orchestration.provenance import circumstances
from vlops.tasks import TASKS

log = logging.getLogger(__name__)

PROVENANCE = "provenance.json"
# What a stage wants its provenance to say about its result.
Facts = dict[str, Any]
# The stages that several processes can share, a GPU each.
PARALLEL = ("extract", "pretrain", "finetune")


@dataclass(frozen=True)
class Job:
    project: Project
    model: str
    plan: Plan
    # Where to write. It becomes the stage's folder only if the stage succeeds.
    output: Path

    def folder_of(self, stage: str) -> Path:
        return stage_folder(self.project, self.model, stage)


def run_stage(project: Project, stage: str, model: str) -> None:
    if stage not in ("plan", *STAGES):
        raise unknown("stage", stage, ["plan", *STAGES])
    folder = stage_folder(project, model, stage)
    if stage in PARALLEL and "TORCHELASTIC_RUN_ID" in os.environ:
        from vlops.training.ranks import joined, local_rank

        # Each machine has a project folder of its own, where DVC will look for the outputs.
        with joined(), tempfile.TemporaryDirectory() as unwanted:
            _write_stage(project, stage, model, Path(unwanted, stage) if local_rank() else folder)
    elif stage in PARALLEL and ((processes := _processes()) > 1 or "PET_NNODES" in os.environ):
        from vlops.training.ranks import launch

        launch(processes, ["-C", str(project.root), "stage", stage, model])
    else:
        _write_stage(project, stage, model, folder)


def _processes() -> int:
    if not (text := os.environ.get("VLOPS_PROCESSES") or "1").isdecimal():
        raise UsageError(f"$VLOPS_PROCESSES should be a number, one for each GPU, not {text!r}.")
    return int(text)


def _write_stage(project: Project, stage: str, model: str, folder: Path) -> None:
    started = datetime.now(UTC)
    with atomic(folder) as output:
        output.mkdir()
        if stage == "plan":
            plans = make_plans(project, model, read_models(project)[model])
            for name, plan in plans.items():
                write_json(output / f"{name}.json", plan)
            take_lease(project, model, plans["register"])
            return
        plan = read_json(stage_folder(project, model, "plan") / f"{stage}.json")
        is_first_process = os.environ.get("RANK", "0") == "0"
        with renewing_lease(project, model) if is_first_process else nullcontext():
            facts = STAGES[stage](Job(project, model, plan, output))
        write_json(output / PROVENANCE, {"plan": plan, **facts, **circumstances(project, started)})
    # A task's disk does not last, so it does this itself, once the result is on the remote.
    if is_first_process and "VLOPS_KUBEFLOW_RUN" not in os.environ:
        remove_snapshots(project, stage, model)


def remove_snapshots(project: Project, stage: str, model: str) -> None:
    """Free what a finished stage would have resumed from."""
    provenance = stage_folder(project, model, stage) / PROVENANCE
    if provenance.exists() and (key := read_json(provenance).get("snapshots")):
        project.store.remove(key)


def validate(job: Job) -> Facts:
    from vlops.data.contracts import validate_dataset
    from vlops.evaluation.versions import refuse_overlap

    store, results, reports = job.project.store, {}, []
    for ref, digest in job.plan["datasets"].items():
        key = f"reports/{digest}/{digest_of(job.plan['contracts'])[:16]}.html"
        reports.append(key)
        try:
            results[ref] = validate_dataset(
                job.project, open_dataset(job.project, ref), store.folder / key
            )
        finally:
            # A failed contract is when the report is needed most, and a pod's disk does not last.
            if (store.folder / key).exists():
                store.upload(key)
                if ref not in results:
                    log.info("The report on %s is at %s", ref, store.remote(key)[1])
    scored_on = job.plan["scored_on"]
    held_out = [open_dataset(job.project, ref) for ref in scored_on["data"]]
    tasks = [TASKS[task] for task in job.plan["tasks"]]
    records = (r for one in held_out for r in one.stream() if r.split == scored_on["split"])
    if not any(task.select([record]) for record in records for task in tasks):
        raise RefusedError(
            f"The {scored_on['split']} split of {', '.join(scored_on['data'])} has no labels for "
            f"{' or '.join(job.plan['tasks'])}, so {job.model} could not be scored. Add more data."
        )
    refuse_overlap(job.project, held_out, scored_on["split"], job.plan["trained_on"], job.model)
    write_json(job.output / "results.json", results)
    return {"contracts": results, "reports": reports}


def extract(job: Job) -> Facts:
    from vlops.training.extraction import extract_features
    from vlops.training.features import Encoder
    from vlops.training.ranks import wait_for_all
    from vlops.training.shares import own_images, own_texts
    from vlops.training.stage import images_needed, texts_needed

    plan = job.plan
    encoder = Encoder(job.project, Vision(**plan["vision"]), plan["revisions"], plan["max_tokens"])
    counts = {}
    for stage, uses in job.plan["uses"].items():
        images = {one for use in uses for one in images_needed(job.project, **use)}
        texts = (one for use in uses for one in texts_needed(job.project, **use))
        extract_features(encoder, own_images(job.project, images), own_texts(texts))
        wait_for_all()
        manifest = {"encoder": encoder.key, "images": digest_of(sorted(images))}
        write_json(job.output / f"{stage}.json", manifest)
        counts[stage] = len(images)
    return {"encoder": encoder.key, "images": counts}


def pretrain(job: Job) -> Facts:
    parent = job.plan["from"]
    return _train(job, "Pretraining", parent and job.project.store.fetch(parent["checkpoint"]))


def finetune(job: Job) -> Facts:
    from vlops.modeling.model import WEIGHTS
    from vlops.training.stage import untrained

    pretrained, description = job.folder_of("pretrain") / "checkpoint", _description(job.plan)
    start = pretrained if (pretrained / WEIGHTS).exists() else None
    if facts := _train(job, "Fine-tuning", start):
        return facts
    if job.plan["phases"] or not (start or description.architecture.aligned):
        raise RefusedError(
            f"{job.model} has nothing to learn from: the train split of its data has no labels "
            "for its tasks. `vlops data show NAME` says what a dataset holds."
        )
    if not start:
        untrained(job.project, description).save(job.output / "checkpoint")
    return {}


def export(job: Job) -> Facts:
    from vlops.export.bundle import export_bundle

    checkpoint = job.folder_of("finetune") / "checkpoint"
    tasks, precision = job.plan["tasks"], job.plan["precision"]
    decoding = Decoding(**job.plan["decoding"])
    export_bundle(checkpoint, job.project.root, tasks, job.output / "bundle", precision, decoding)
    return {}


def evaluate(job: Job) -> Facts:
    import pyarrow.parquet as pq

    from vlops.evaluation.scores import score_bundle, summarize

    datasets = [open_dataset(job.project, ref) for ref in job.plan["datasets"]]
    bundle = job.folder_of("export") / "bundle"
    scores = score_bundle(job.project, bundle, datasets, job.plan["split"])
    pq.write_table(scores, job.output / "scores.parquet")
    summary = summarize(scores)
    metrics = {task: {m: row["value"] for m, row in rows.items()} for task, rows in summary.items()}
    write_json(job.output / "metrics.json", metrics)
    return {"scores": summary}


def register(job: Job) -> Facts:
    from vlops.orchestration.registration import register_version

    earlier = [stage for stage in STAGES if stage != "register"]
    provenance = {stage: read_json(job.folder_of(stage) / PROVENANCE) for stage in earlier}
    version = register_version(
        job.project,
        job.model,
        bundle=job.folder_of("export") / "bundle",
        checkpoint=job.folder_of("finetune") / "checkpoint",
        parent=job.plan["parent"],
        datasets=job.plan["datasets"],
        scores=read_json(job.folder_of("evaluate") / "metrics.json"),
        provenance=provenance | {"register": {"plan": job.plan}},
    )
    end_lease(job.project, job.model, job.plan)
    return {"version": version.ref, "bundle": version.bundle_key}


def _train(job: Job, title: str, start: Path | None) -> Facts:
    """Write a checkpoint, which is `start` again if there is nothing to train on."""
    import torch

    from vlops.training.device import best_device, uses_bf16
    from vlops.training.ranks import world_size
    from vlops.training.stage import train

    plan, checkpoint = job.plan, job.output / "checkpoint"
    run = digest_of([job.model, plan, start and file_digests(start)])
    trained = train(
        job.project,
        _description(plan),
        [Phase(**phase) for phase in plan["phases"]],
        start=start,
        seed=plan["seed"],
        run=run,
        title=title,
    )
    if trained is None:
        log.info("%s has nothing to do for %s", title, job.model)
        shutil.copytree(start, checkpoint) if start else checkpoint.mkdir()
        write_json(job.output / "metrics.json", {"steps": 0})
        write_json(job.output / "curve.json", [{"step": 0, "loss": None}])
        return {}
    trained.model.save(checkpoint)
    last = trained.curve[-1]
    metrics = {"steps": last["step"], "loss": last["loss"], "validation": trained.validation_losses}
    write_json(job.output / "metrics.json", metrics)
    write_json(job.output / "curve.json", trained.curve)
    return {
        "tasks": trained.model.description.tasks,
        "metrics": metrics,
        "curve": trained.curve[:: 1 + len(trained.curve) // 100],
        "device": best_device().type,
        "bf16": uses_bf16(best_device()),
        "threads": torch.get_num_threads(),
        "processes": world_size(),
        "snapshots": f"resume/{run}",
    }


def _description(plan: Plan) -> Any:
    from vlops.modeling.model import Description

    return Description(architecture=plan["architecture"], revisions=plan["revisions"])


STAGES: dict[str, Callable[[Job], Facts]] = {
    stage.__name__: stage
    for stage in (validate, extract, pretrain, finetune, export, evaluate, register)
}
