import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from audit.histories import contents, deliver, original, register
from support import vlops

from vlops import api
from vlops.audit import objects
from vlops.audit.objects import check_objects, check_store
from vlops.audit.places import find_places
from vlops.core.files import file_digest
from vlops.data import tracking
from vlops.data.sharing import NEWEST
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.release.environments import connect


@contextmanager
def replaced(file, data):
    """Other bytes, or with None no file, for a while."""
    before = file.read_bytes()
    file.unlink()
    if data is not None:
        file.write_bytes(data)
    yield
    file.write_bytes(before)


@contextmanager
def edited(project, script):
    file = project.state / "ledger.db"
    before = file.read_bytes()
    with closing(sqlite3.connect(file)) as database:
        database.executescript(script)
    yield
    file.write_bytes(before)


def faults(project, head=None):
    return " ".join(f"{p.what}: {p.fault}" for p in api.verify(project, head).problems)


def test_a_sound_project_passes_unchanged_and_a_damaged_one_exits_with_3(shop):
    before = contents(shop)
    head = vlops("-C", shop.root, "audit", "verify").stdout.split()[-1]
    assert contents(shop) == before
    with edited(shop, "UPDATE entries SET actor = 'eve' WHERE number = 3"):
        done = vlops("-C", shop.root, "audit", "verify", "--head", head, expect=3)
    assert "ledger entry 3" in done.stdout
    with pytest.raises(api.UsageError, match="not a head"):
        api.verify(shop, head[:20])


def test_editing_removing_or_moving_any_entry_is_found(shop):
    entries = Ledger.of(shop).entries()
    for n in range(1, len(entries) + 1):
        columns = ("time", "actor", "kind", "subject", "body", "previous", "digest")
        scripts = [f"UPDATE entries SET {c} = {c} || ' ' WHERE number = {n}" for c in columns]
        moves = ((n, -1), (n + 1, n), (-1, n + 1))
        scripts += [";".join(f"UPDATE entries SET number={b} WHERE number={a}" for a, b in moves)]
        for script in scripts:
            with edited(shop, script):
                assert "ledger entry" in faults(shop), script
        with edited(shop, f"DELETE FROM entries WHERE number = {n}"):
            expected = f"ledger entry {n + 1}" if n < len(entries) else "cut short"
            assert expected in faults(shop, entries[-1].head)


def test_a_ledger_that_is_rewritten_with_new_digests_is_found_by_its_head(shop):
    *_, last = Ledger.of(shop).entries()
    forged = replace(last, actor="eve").sealed()
    script = f"UPDATE entries SET actor='eve', digest='{forged.digest}' WHERE number={last.number}"
    with edited(shop, script):
        assert not faults(shop)
        assert "rewritten" in faults(shop, last.head)
    register(shop, ["clean@1"])
    assert not faults(shop, last.head)


def test_changing_or_deleting_any_object_in_cache_store_or_remote_is_found(shop, monkeypatch):
    ledger, places = Ledger.of(shop), find_places(shop)
    # Asking DVC again for each file would take most of the time.
    outputs = objects.current_outputs(shop)
    monkeypatch.setattr(objects, "current_outputs", lambda project: outputs)

    def findings():
        return {*check_store(ledger, *places), *check_objects(shop, *places)}

    patterns = (".dvc/cache/**/*", ".vlops/store/**/*", ".vlops/remote/**/*")
    patterns += ("datasets/*/*.tar", "datasets/*/*.parquet")
    files = [f for pattern in patterns for f in shop.root.glob(pattern) if f.is_file()]
    files.remove(shop.state / "remote/store/ledger-id")
    # The remote's copy is the one that is read, and other machines write it too.
    files = [file for file in files if file != shop.store.folder / NEWEST]
    sound = findings()
    assert len(files) > 60
    for file in files:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        for damage in (data, None):
            with replaced(file, damage):
                found = findings() - sound
            problems = [one for one in found if isinstance(one, objects.Problem)]
            # What is only missing from a cache is listed, and is no fault.
            is_cached = damage is None and "remote" not in file.parts
            assert problems or (is_cached and found == {str(file)}), (file, damage is None)


@pytest.mark.parametrize(
    ("pattern", "change", "words"),
    [
        ("datasets/photos/1.json", (b'"records": 4', b'"records": 3'), "differs from the ledger"),
        ("datasets/photos/1.json", None, "in the ledger only"),
        ("datasets/more/*.dvc", None, "missing"),
        ("datasets/_images/*.tar.dvc", None, "missing"),
        ("datasets/_images/*.parquet.dvc", None, "in no shard"),
        (".vlops/holdings/*", (b"NUMPY", b"DUMPY"), "altered"),
        (".vlops/remote/store/ledger-id", (b"", b"0"), "another ledger"),
        (".vlops/environments/local/models/shop.v2/0/bundle/salt", None, "shop@2 in local: salt"),
    ],
)
def test_damage_to_what_describes_the_objects_is_found(shop, pattern, change, words):
    file = min(shop.root.glob(pattern))
    with replaced(file, change and file.read_bytes().replace(*change)):
        assert words in faults(shop)


@pytest.mark.parametrize("key", ["bundle_key", "checkpoint_key"])
def test_weights_that_are_forged_with_their_marks_or_removed_whole_are_found(shop, key):
    key = getattr(find_version(Ledger.of(shop), "shop@3"), key)
    max(shop.store.fetch(key).iterdir()).write_text("other weights")
    shop.store.upload(key)
    assert "not what shop@3 names" in faults(shop)
    shop.store.remove(key)
    assert "missing, and shop@3 names it" in faults(shop)


def test_a_photo_that_is_forged_with_its_pointer_is_found(shop):
    [shard] = [f for f in shop.root.glob("datasets/_images/*.tar") if original(0) in f.read_bytes()]
    with replaced(shard, shard.read_bytes().replace(original(0), original(0)[::-1])):
        tracking.track(shop, [shard])
        assert "names an archive in which" in faults(shop)
        shard.unlink()


def test_a_gate_report_that_is_forged_with_its_mark_is_found(shop):
    with shop.store.writing(key := "gates/report.html") as draft:
        draft.write_text("fail")
    report = shop.store.fetch(key)
    Ledger.of(shop).append("gate", "shop", {"report": key, "report_digest": file_digest(report)})
    report.write_text("pass")
    shop.store.upload(key)
    assert "report.html: It is not what entry" in faults(shop)


def test_a_trained_project_passes_and_its_run_cache_is_checked(trained):
    assert not faults(trained)
    entry = min(file for file in trained.root.glob(".dvc/cache/runs/*/*/*"))
    with replaced(entry, entry.read_bytes().replace(b"md5: ", b"md5: 0", 1)):
        assert entry.name in faults(trained)


def test_a_replica_is_asked_what_it_serves(project):
    deliver(project, "photos", [(original(0), "train")])
    ref = register(project, ["photos@1"], working=True)
    with api.running_triton(project, free_ports=True):
        api.promote(project, ref, waiver="a test")
        assert not faults(project)
        with connect(project) as replica:
            replica.unload("shop.v1")
        assert "does not serve shop as recorded" in faults(project)
