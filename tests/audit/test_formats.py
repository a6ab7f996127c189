"""What any release has stored must open in every later one."""

import subprocess
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from audit.histories import deliver, original
from audit.store_project import STORED
from release.bundles import picture

from vlops import api
from vlops.core.files import digest_of, read_json, write_json
from vlops.data.shards import ImageStore
from vlops.data.storage import read_records, records_digest
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version
from vlops.release.gate import judged_fields, standing_verdict
from vlops.serving.bundle import Manifest


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda file: file.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    subprocess.run(["git", "init", "-q", tmp_path / "shop"], check=True)
    return api.Project.find(tmp_path / "shop")


def test_a_stored_project_is_read_served_and_added_to(stored, tmp_path):
    assert api.verify(stored).problems == []
    records = api.open_dataset(stored, "photos@2").records("train")
    assert len(records) == 2  # The third was taken down.
    traces = [api.trace_image(stored, record.images[0]) for record in records]
    assert {use.version for trace in traces for use in trace.versions} == {"shop@1", "shop@2"}
    assert ImageStore(stored).read(records[0].images[0]).startswith(b"\x89PNG")
    assert len(api.write_reports(stored, "shop@2", tmp_path)) == 3
    assert api.read_status(stored).environments[0].models[0].state.live == 2
    assert api.read_log(stored)[-1].kind == "gate"

    (tmp_path / "green.png").write_bytes(picture("green"))
    answers = api.predict(stored, "shop@2", "vqa", [tmp_path / "green.png"], ["Which colour?"])
    assert answers["answers"][0]["answer"] == "green"
    with pytest.raises(api.RefusedError, match="taken down"):
        deliver(stored, "photos", [(original(4), "train")])
    assert deliver(stored, "photos", [(original(8), "train")]).ref == "photos@4"


def test_digests_and_verdicts_outlast_an_upgrade(stored):
    newest = api.open_dataset(stored, "photos")
    assert records_digest(read_records(newest.path)) == newest.digest
    again = deliver(stored, "photos", [(original(1), "train")])
    assert (again.ref, again.digest) == (newest.ref, newest.digest)
    assert standing_verdict(stored, find_version(Ledger.of(stored), "shop@3"), "local")


def test_regions_stored_without_attributes_keep_their_digests(tmp_path):
    region = {"box": [1.0, 2.0, 30.0, 40.0], "label": "dog", "spans": None, "mask": None}
    row = {"id": "a", "images": ["0" * 64], "split": "test", "size": [100, 100]}
    table = pa.Table.from_pylist([row | {"regions": [region | {"crowd": None}]}])
    pq.write_table(table, tmp_path / "old.parquet")
    [record] = read_records(tmp_path / "old.parquet")
    assert records_digest([record]).startswith("bc17ab4aa6ab8dac")
    assert digest_of(judged_fields(record)).startswith("edeb83f483252f49")


def test_a_newer_dataset_or_bundle_is_refused(stored):
    bundle = stored.store.fetch(find_version(Ledger.of(stored), "shop").bundle_key)
    for file in (bundle / "bundle.json", api.open_dataset(stored, "photos").manifest):
        write_json(file, read_json(file) | {"format": 999, "novelty": True})
    for read in (lambda: Manifest.read(bundle), lambda: api.open_dataset(stored, "photos")):
        with pytest.raises(api.VlopsError, match=r"newer vlops\. Upgrade"):
            read()
