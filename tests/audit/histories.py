"""Projects with a past, written by hand so that nothing has to be trained."""

import json
import shutil
from dataclasses import replace

import numpy as np
from data.deliveries import encode, photo
from release.bundles import write_bundle

from vlops.core.files import digest_of, file_digests, write_json
from vlops.core.preprocessing import to_pixels
from vlops.core.project import Project
from vlops.core.recipes import resolve_recipe
from vlops.data.datasets import open_dataset
from vlops.data.importing import add_dataset
from vlops.data.shards import ImageStore
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import add_version, find_version
from vlops.orchestration.init import init_project
from vlops.orchestration.registration import register_version
from vlops.release.environments import find_deployment
from vlops.release.repository import Repository
from vlops.release.state import read_state, write_state
from vlops.serving.bundle import Manifest

SIZE = (48, 48)


def original(seed):
    return encode(photo(seed, SIZE))


def smaller(seed):
    return encode(photo(seed, SIZE).resize((40, 32)), "JPEG", quality=85)


def deliver(project, name, files, replace=False, **options):
    """Add pictures, given as pairs of bytes and split, from a folder outside the project."""
    folder = project.root.parent / "delivery"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    records = []
    for data, split in files:
        image = f"{digest_of(data.hex())[:8]}.png"
        (folder / image).write_bytes(data)
        records.append({"image": image, "caption": f"picture {image}", "split": split})
    (folder / "labels.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return add_dataset(project, name, folder / "labels.jsonl", replace=replace, **options).dataset


def facts(project, finetune, pretrain=(), evaluate=None, parent=None, encoder="pixels"):
    """What the stages would have recorded."""
    refs = {"pretrain": pretrain, "finetune": finetune, "evaluate": evaluate or finetune}
    datasets = {s: {r: open_dataset(project, r).digest for r in some} for s, some in refs.items()}
    settings = {"recipe": "albef", "size": "tiny"}
    recipe = resolve_recipe(project, "any", settings | {"from": parent}).model_dump(by_alias=True)
    ran = {
        "started": "2026-01-01T00:00:00.000+00:00",
        "seconds": 1.0,
        "source": {"commit": "c0ffee", "dirty": False},
        "libraries": {"python": "3.11.7", "torch": "2.14.1+cpu"},
        "image": "registry.example:5000/vlops@sha256:00",
        "kubeflow_run": None,
    }
    check = {"suite": "images", "expectation": "Images are sharp", "passed": False}
    scored_on = {"data": list(datasets["evaluate"]), "split": "test"}
    curve = [{"step": step, "loss": 30 / step} for step in (10, 20, 30)]
    plan = {"code": "1", "revisions": {"public/backbone": "abc"}}
    stages = {
        "validate": {
            "plan": {"code": "1", "scored_on": scored_on},
            "contracts": {ref: {"checks": [check]} for some in datasets.values() for ref in some},
        },
        "extract": {"encoder": encoder},
        "pretrain": {},
        "finetune": {"metrics": {"steps": 30}, "curve": curve},
        "export": {},
        "evaluate": {
            "plan": {"code": "1", "datasets": datasets["evaluate"], "split": "test"},
            "scores": {"vqa": {"accuracy": {"value": 0.9, "blind": 0.3, "count": 10}}},
        },
    }
    provenance = {name: {"plan": plan, **ran, **stage} for name, stage in stages.items()}
    provenance["register"] = {"plan": {"settings": settings, "recipe": recipe}}
    scores = {"vqa": {"accuracy": 0.9}}
    return {"parent": parent, "datasets": datasets, "scores": scores, "provenance": provenance}


def note_version(project, model, *data, **more):
    """A version that exists in the ledger alone."""
    ledger = Ledger.of(project)
    name = digest_of(len(ledger.entries()))
    return add_version(ledger, model, name, checkpoint=name, **facts(project, *data, **more)).ref


def register(project, *data, model="shop", working=False, **more):
    """A version with a checkpoint, and a bundle that can be served if it is `working`."""
    draft, salt = project.state / "draft", len(Ledger.of(project).entries())
    write_json(draft / "checkpoint/model.json", salt)
    if working:
        write_bundle(draft / "bundle", salt)
    else:
        write_json(draft / "bundle/salt", salt)
        Manifest(tasks=["vqa"], labels={}, image_size=8, max_tokens=8).seal(draft / "bundle")
    recorded = facts(project, *data, **more)
    version = register_version(project, model, draft / "bundle", draft / "checkpoint", **recorded)
    shutil.rmtree(draft)
    return version.ref


def note_release(project, ref, environment="local", **grounds):
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    state = read_state(ledger, environment, version.model)
    state = replace(
        state, live=version.number, earlier=[*filter(None, [*state.earlier, state.live])]
    )
    grounds |= {"version": version.number}
    write_state(ledger, environment, version.model, state, "promote", **grounds)
    return version


def release(project, ref, **grounds):
    """As `promote` leaves things, without starting Triton."""
    version = note_release(project, ref, **grounds)
    settings = {"model": version.model, "version": version.number}
    repository = Repository(find_deployment(project, "local").repository)
    repository.write_worker(project.store.fetch(version.bundle_key), settings)


def store_features(project, images, encoder="pixels"):
    images, files = sorted(images), ImageStore(project)
    with project.store.writing(f"features/{encoder}/{digest_of(images)}") as draft:
        draft.mkdir()
        np.save(draft / "rows.npy", [to_pixels(files.read(image), 24) for image in images])
        write_json(draft / "images.json", images)


def new_shop(root, **options):
    """Photo 0 is in the train split of photos@1 and @2, and a copy of it in that of more@1.

    shop@1 learnt from it, shop@2 did through shop@1, and shop@3 did not. shop@2 is live.
    """
    project = init_project(root)
    splits = ["train", "train", "val", "test"]
    deliver(project, "photos", zip(map(original, range(4)), splits, strict=True))
    photos = deliver(project, "photos", [(original(4), "train")])
    deliver(project, "more", [(smaller(0), "train"), (original(5), "train")])
    deliver(project, "clean", [(original(6), "train"), (original(7), "test")])
    store_features(project, photos.images())
    release(project, register(project, ["photos@1"], **options))
    child = register(project, ["clean@1"], parent="shop@1", **options)
    release(project, child, waiver="<script>alert(1)</script> | [a](b)\n# title")
    register(project, ["clean@1"], **options)
    return project


def copy_of(project, folder):
    skipped = shutil.ignore_patterns("hooks")
    return Project(shutil.copytree(project.root, folder / "shop", symlinks=True, ignore=skipped))


def contents(project):
    """Every file that a plan must leave alone."""
    files = file_digests(project.root).items()
    return {name: d for name, d in files if not name.startswith(".dvc/tmp") and ".lock" not in name}
