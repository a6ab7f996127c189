"""The component that runs one stage of dvc.yaml.

Inputs: the stage as STAGE@MODEL, the URL of the DVC remote, the key of the project's snapshot
there, and a JSON list of the parent tasks' outputs. Output: dvc.lock's entries for this stage and
all before it, as JSON. The ledger's URL is read from $VLOPS_LEDGER.
"""


def run_stage(stage: str, remote: str, snapshot: str, upstream: str) -> str:
    # Kubeflow ships this function's text alone, so it imports for itself.
    import subprocess
    import sys

    command = [sys.executable, "-m", "vlops", "task", stage, remote, snapshot, upstream]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def collect_results(upstream: str) -> str:
    """A pipeline can only return a task's output, so this hands on the last stages' entries."""
    return upstream
