import os
import shutil

import pytest
from audit.crashes import crashed_copies
from audit.histories import contents, facts, register, store_features
from services import eventually
from support import vlops

from vlops import api
from vlops.core.files import write_json
from vlops.data import tracking
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version, list_versions
from vlops.orchestration import leases
from vlops.orchestration.registration import register_version


@pytest.fixture
def littered(shop):
    """shop@1 to @3 as before. shop@4 has an encoder of its own, and shop@5 is the newest."""
    store_features(shop, api.open_dataset(shop, "clean").images(), "old")
    register(shop, ["clean@1"], encoder="old")
    register(shop, ["clean@1"])
    with shop.store.writing("resume/run/0/000000000010") as draft:
        draft.write_text("weights")
    return shop


def with_weights(project):
    return [
        version.number
        for version in list_versions(Ledger.of(project))
        if project.store.find(version.bundle_key) and project.store.find(version.checkpoint_key)
    ]


def collect(project):
    return api.collect_garbage(project, apply=True, days=0)


def test_a_plan_changes_nothing_and_recent_versions_are_kept(littered):
    before = contents(littered)
    plan = vlops("-C", littered.root, "gc", "--days", "0").stdout
    assert contents(littered) == before
    assert "shop@1: it is a rollback target in local" in plan
    assert api.collect_garbage(littered).versions == []


def test_only_what_nothing_needs_is_freed(littered, photo):
    trace = api.trace_image(littered, photo)
    assert collect(littered).versions == ["shop@3", "shop@4"]
    assert with_weights(littered) == [1, 2, 5]
    assert littered.store.names("features/pixels")
    assert not littered.store.names("features/old") + littered.store.names("resume/run/0")
    assert api.verify(littered).problems == []
    assert api.trace_image(littered, photo) == trace
    assert not collect(littered).keys


def test_parents_are_kept_for_the_settings_and_for_kept_versions(littered):
    register(littered, ["clean@1"], parent="shop@3")
    write_json(
        littered.root / "params.yaml", {"models": {"a": {"recipe": "albef", "from": "shop@4"}}}
    )
    assert collect(littered).versions == ["shop@5"]


def test_what_a_job_may_use_is_kept_until_it_ends_or_lapses(littered, monkeypatch):
    leases.take_lease(littered, "other", {"parent": "shop@3"})
    with littered.store.writing("bundles/about-to-be-registered") as draft:
        draft.write_text("weights")
    assert {key.split("/")[0] for key in collect(littered).keys} == {"bundles", "checkpoints"}
    assert with_weights(littered) == [1, 2, 3, 5]
    assert littered.store.find("bundles/about-to-be-registered")
    monkeypatch.setattr(leases, "LIFE", -leases.LIFE)
    assert len({key.split("/")[0] for key in collect(littered).keys}) == 5


def test_a_lease_is_renewed_for_as_long_as_a_stage_runs(shop, monkeypatch):
    def lapse():
        with shop.store.writing("jobs/shop-0.json") as draft:
            write_json(draft, {"model": "shop", "parent": "shop@1", "started": "2020-01-01T00:00Z"})

    lapse()
    assert not leases.unfinished_jobs(shop)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    with leases.renewing_lease(shop, "shop"):
        lapse()
        eventually(lambda: "renewed" in shop.store.fetch("jobs/shop-0.json").read_text())
    assert [job["parent"] for job in leases.unfinished_jobs(shop)] == ["shop@1"]


def test_freed_weights_that_are_trained_again_are_kept_and_verified(littered, tmp_path):
    version = find_version(Ledger.of(littered), "shop@3")
    keys = (version.bundle_key, version.checkpoint_key)
    folders = [shutil.copytree(littered.store.fetch(key), tmp_path / key) for key in keys]
    collect(littered)
    register_version(littered, "shop", *folders, **facts(littered, ["clean@1"]))
    assert api.collect_garbage(littered).kept["shop@3"] == "it was trained again recently"
    littered.store.remove(version.bundle_key)
    assert ["shop@3 names it" in p.fault for p in api.verify(littered).problems] == [True]


def test_another_ledger_cannot_free_a_remote(littered):
    (littered.state / "ledger.db").unlink()
    with pytest.raises(api.RefusedError, match="another ledger"):
        collect(littered)


def test_a_clean_up_that_is_killed_loses_nothing_else_and_is_finished(littered, tmp_path):
    for crashed in crashed_copies(littered, collect, tmp_path, 4):
        assert {1, 2, 5} <= {*with_weights(crashed)}
        assert api.verify(crashed).problems == []
        collect(crashed)
        left, expected = (contents(one).keys() for one in (crashed, littered))
        assert {name for name in left if ".partial-" not in name} == expected


def test_old_stage_results_go_and_current_ones_and_strangers_stay(trained, tmp_path):
    assert not leases.unfinished_jobs(trained)
    assert not collect(trained).files
    files = {name: tmp_path / name for name in ("old", "stranger")}
    for name, file in files.items():
        file.write_text(name)
    tracking.track(trained, list(files.values()))
    old, stranger = map(tracking.tracked_md5, files.values())
    current = tracking.tracked_md5(api.open_dataset(trained, "photos").path)
    outs = [{"path": md5, "md5": md5} for md5 in (old, current)]
    entry = trained.root / ".dvc/cache/runs/00/00/00"
    write_json(entry, {"cmd": "vlops stage finetune shop", "outs": outs})
    (trained.root / "dvc.lock").unlink()  # The newest version's results stay even so.
    freed = collect(trained).files
    assert [path[-30:] for path in freed] == [old[2:], old[2:], str(entry)[-30:]]
    assert not any(map(os.path.exists, freed))
    assert (trained.state / "remote/files/md5" / stranger[:2] / stranger[2:]).exists()
