import fsspec
from audit.histories import new_shop, original, register
from release.test_remote import bucket

from vlops import api

__all__ = ["bucket"]


def test_takedown_gc_and_verify_reach_a_bucket(project, bucket, photo):
    endpoint = bucket.removeprefix("s3://").removesuffix("/bucket/models")
    remote = f"['remote \"folder\"']\nurl = s3://bucket/dvc\nendpointurl = {endpoint}\n"
    (project.root / ".dvc/config.local").write_text(remote)
    register(new_shop(project.root), ["clean@1"])
    s3 = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)

    def holders():
        return [path for path in s3.find("bucket") if original(0) in s3.cat_file(path)]

    assert holders()
    api.take_down(project, photo, apply=True)
    assert not holders()
    assert api.collect_garbage(project, apply=True, days=0).versions == ["shop@3"]
    assert len(s3.glob("bucket/dvc/store/bundles/*/salt")) == 3

    damaged, lost = s3.find("bucket/dvc/files")[0], s3.glob("bucket/dvc/store/**/rows.npy")[0]
    s3.pipe_file(damaged, b"other bytes")
    s3.rm(lost)
    assert {problem.what for problem in api.verify(project).problems} == {damaged, lost}
