"""The component that gates a version, and promotes it if it passes and the environment allows.

Inputs: the version as NAME@N, the environment, and the remote and snapshot as for a stage. Output:
the verdict and what was done, as JSON.
"""

from components.pods import vlops


def release_version(version: str, environment: str, remote: str, snapshot: str) -> str:
    import json

    return json.dumps(vlops("release-task", version, environment, remote, snapshot))
