"""The promotion pipeline. Retraining ends with it, for each environment that is `automatic`."""

from kfp import dsl

from components.release import release_version


def promote(image: str):
    release = dsl.component(release_version, base_image=image, install_kfp_package=False)

    @dsl.pipeline(name="vlops-promote", description="Gate a version, and promote it if it passes")
    def pipeline(
        version: str, environment: str, remote: str, snapshot: str, upstream: str = "[]"
    ) -> str:
        task = release(
            version=version,
            environment=environment,
            remote=remote,
            snapshot=snapshot,
            upstream=upstream,
        )
        return task.set_caching_options(False).output

    return pipeline
