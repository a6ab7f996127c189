"""The promotion pipeline. Retraining ends with it, for each environment that is `automatic`."""

from kfp import dsl

from components.pods import add_task
from components.release import release_version
from vlops.orchestration.cluster import Cluster, Resources

# The gate may have to score a bundle.
RESOURCES = Resources(cpus=4, memory="8Gi", shared_memory="1Gi")


def promote(cluster: Cluster, key_variable: str):
    """The cluster's Secret holds the key to Triton under `key_variable`."""

    @dsl.pipeline(name="vlops-promote", description="Gate a version, and promote it if it passes")
    def pipeline(version: str, environment: str, remote: str, snapshot: str) -> str:
        inputs = {"version": version, "environment": environment}
        inputs |= {"remote": remote, "snapshot": snapshot}
        task = add_task("release", release_version, cluster, RESOURCES, [key_variable], **inputs)
        return task.output

    return pipeline
