import fsspec
from audit.histories import new_shop, original, register

from vlops import api


def test_takedown_gc_and_verify_reach_a_bucket(project, s3_server, empty_bucket, photo):
    root = f"{empty_bucket}/dvc"
    remote = f"['remote \"folder\"']\nurl = s3://{root}\nendpointurl = {s3_server}\n"
    (project.root / ".dvc/config.local").write_text(remote)
    register(new_shop(project.root), ["clean@1"])
    s3 = fsspec.filesystem("s3", endpoint_url=s3_server, use_listings_cache=False)

    def holders():
        return [path for path in s3.find(root) if original(0) in s3.cat_file(path)]

    assert holders()
    api.take_down(project, photo, apply=True)
    assert not holders()
    assert api.collect_garbage(project, apply=True, days=0).versions == ["shop@3"]
    assert len(s3.glob(f"{root}/store/bundles/*/salt")) == 3

    damaged, lost = s3.find(f"{root}/files")[0], s3.glob(f"{root}/store/**/rows.npy")[0]
    s3.pipe_file(damaged, b"other bytes")
    s3.rm(lost)
    assert {problem.what for problem in api.verify(project).problems} == {damaged, lost}
