"""The component that gates a version, and promotes it if it passes and the environment allows.

Inputs: the version as NAME@N, or as NAME for the one that `upstream` registered; the environment;
and the last three of `run_stage`. Output: the verdict and what was done, as JSON. The ledger's URL
is read from $VLOPS_LEDGER, and the key to Triton from the environment's `key_variable`.
"""


def release_version(
    version: str, environment: str, remote: str, snapshot: str, upstream: str
) -> str:
    # Kubeflow ships this function's text alone, so it imports for itself.
    import subprocess
    import sys

    arguments = ["release-task", version, environment, remote, snapshot, upstream]
    command = [sys.executable, "-m", "vlops", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
