import hashlib
import random
import shutil

import pytest
from audit.histories import deliver, note_release, note_version, original, smaller
from support import vlops, vlops_json

from vlops import api
from vlops.ledger.chain import Ledger

PHOTOS = 12
SPLITS = ["train", "train", "val", "test"] * 3


def digest(data):
    return hashlib.sha256(data).hexdigest()


def random_history(project, rng):
    """Returns what was done: the datasets, each version's data, and the promotions in order."""
    datasets, versions, promotions = [], {}, []
    for _ in range(6):
        seeds = rng.sample(range(PHOTOS - 1), 3)
        files = [(rng.choice([original, smaller])(seed), SPLITS[seed]) for seed in seeds]
        datasets.append(deliver(project, rng.choice("ab"), files, replace=rng.random() < 0.4))
        for _ in range(3):
            data = {
                stage: [rng.choice(datasets).ref for _ in range(rng.randint(least, 1))]
                for stage, least in (("pretrain", 0), ("finetune", 1), ("evaluate", 1))
            }
            parent = rng.choice([None, *list(versions)[-2:]])
            ref = note_version(project, rng.choice("xy"), parent=parent, **data)
            versions[ref] = data | {"parent": parent, "gate": []}
            if rng.random() < 0.5:
                versions[ref]["gate"] = tests = [rng.choice(datasets).ref]
                body = {"model": ref[0], "version": int(ref[2:]), "datasets": tests, "checks": []}
                Ledger.of(project).append("gate", ref[0], body)
            promotions.append((rng.choice(list(versions)), rng.choice(["staging", "prod"])))
            note_release(project, *promotions[-1])
    return datasets, versions, promotions


@pytest.mark.parametrize("history", range(3))
def test_a_photo_is_traced_as_by_reading_every_record(project, tmp_path, history):
    datasets, versions, promotions = random_history(project, random.Random(history))
    live = {(ref[0], environment): ref for ref, environment in promotions}
    purposes = set()
    for seed in range(PHOTOS):
        files = {digest(original(seed)), digest(smaller(seed))}
        found = {(d.ref, r.split, r.images[0]) for d in datasets for r in d.records()}
        places = {(ref, split) for ref, split, image in found if image in files}

        def has(ref, stages, split, places=places):
            return any((d, split) in places for stage in stages for d in versions[ref][stage])

        def validated(ref, has=has):
            return ref and (
                has(ref, ("pretrain", "finetune"), "val") or validated(versions[ref]["parent"])
            )

        expected = {}
        for ref in versions:
            teacher = ref
            while teacher and not has(teacher, ("pretrain", "finetune"), "train"):
                teacher = versions[teacher]["parent"]
            if teacher:
                expected[ref] = "training", None if teacher == ref else teacher
            elif validated(ref) or has(ref, ("evaluate", "gate"), "test"):
                expected[ref] = "evaluation", None

        (tmp_path / "photo").write_bytes(original(seed))
        trace = api.trace_image(project, tmp_path / "photo")
        assert {copy.sha256 for copy in trace.copies} == files & {image for *_, image in found}
        assert {(ref, s) for ref, splits in trace.datasets.items() for s in splits} == places
        assert {use.version: (use.purpose, use.through) for use in trace.versions} == expected
        periods = [period for use in trace.versions for period in use.served]
        served = {(period.version, period.environment) for period in periods}
        assert served == {one for one in promotions if one[0] in expected}
        now = {(period.version, period.environment) for period in periods if not period.end}
        assert now == {(ref, where) for (_, where), ref in live.items() if ref in expected}
        purposes |= {(purpose, bool(through)) for purpose, through in expected.values()}
    assert len(purposes) == 3


def test_the_command_names_copies_versions_and_what_it_cannot_know(shop, photo):
    text = vlops("-C", shop.root, "audit", "image", photo).stdout
    for words in ("this file", "a copy", "more@1: train", "through shop@1", "public/backbone"):
        assert words in text
    by_digest = vlops_json("-C", shop.root, "audit", "image", digest(original(0)))
    assert [use["version"] for use in by_digest["versions"]] == ["shop@1", "shop@2"]


def test_a_photo_that_validated_a_parent_is_traced_to_its_child(shop):
    uses = api.trace_image(shop, digest(original(2))).versions
    assert {use.version: use.purpose for use in uses} == {
        "shop@1": "evaluation",
        "shop@2": "evaluation",
    }


def test_a_new_clone_gives_the_same_answer(shop, photo):
    before = api.trace_image(shop, photo)
    shutil.rmtree(shop.state / "holdings")
    shutil.rmtree(shop.root / ".dvc/cache")
    for file in shop.root.glob("datasets/*/*.parquet"):
        file.unlink()
    assert api.trace_image(shop, photo) == before


def test_a_dataset_on_another_branch_is_not_passed_over_in_silence(shop, photo):
    shutil.rmtree(shop.root / "datasets/more")
    assert "more@1" in api.trace_image(shop, photo).unknown[-1]


def test_a_file_that_is_no_image_is_refused_by_name(shop):
    with pytest.raises(api.RefusedError, match=r"params\.yaml: not a JPEG"):
        api.trace_image(shop, shop.root / "params.yaml")
