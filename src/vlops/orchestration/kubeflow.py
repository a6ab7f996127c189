"""The Kubeflow pipeline: compiling it from dvc.yaml's graph, and running its IR here."""

import json
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import networkx
from kfp import compiler, components, local

from vlops import __version__
from vlops.core.errors import VlopsError
from vlops.core.project import Project
from vlops.ledger.chain import ledger_url
from vlops.orchestration.local import stage_graph
from vlops.orchestration.snapshots import remote_url, take_snapshot
from vlops.orchestration.tasks import adopt_results
from vlops.release.settings import read_environments


def compile_pipeline(
    project: Project, output: Path, targets: Sequence[str] = (), image: str | None = None
) -> list[str]:
    """Write the IR that reaches `targets`, or every stage, and return its stages."""
    graph = _needed(stage_graph(project), targets)
    with patch.object(sys, "path", [str(project.root), *sys.path]):
        retrain = runpy.run_path(str(project.root / "pipelines" / "retrain.py"))["retrain"]
    image = image or f"vlops-components:{__version__}"
    # A task cannot reach an embedded Triton.
    automatic = [n for n, e in read_environments(project).items() if e.automatic and not e.embedded]
    pipeline = retrain(graph, image, remote_url(project), take_snapshot(project), automatic)
    compiler.Compiler().compile(pipeline, str(output))
    return list(graph)


def run_with_local_runner(project: Project, targets: Sequence[str]) -> None:
    """Run the IR with kfp.local, each task in an empty folder, and bring the results back."""
    with tempfile.TemporaryDirectory(prefix="vlops-kfp-") as scratch:
        ir, outputs = Path(scratch, "retrain.yaml"), Path(scratch, "outputs")
        compile_pipeline(project, ir, targets)
        local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(outputs))
        with patch.dict(os.environ, VLOPS_LEDGER=ledger_url(project)), redirect_stdout(sys.stderr):
            try:
                lock = components.load_component_from_file(str(ir))().output
            except RuntimeError as error:
                raise VlopsError(f"The pipeline stopped: {error} The reason is above.") from None
    for part in json.loads(lock):
        adopt_results(project, part)


def _needed(parents: dict[str, list[str]], targets: Sequence[str]) -> dict[str, list[str]]:
    """The stages that lead to `targets`, each with only its nearest parents."""
    graph = networkx.transitive_reduction(networkx.DiGraph(parents))
    wanted = {one for t in targets or parents for one in (t, *networkx.descendants(graph, t))}
    return {stage: sorted(graph[stage]) for stage in parents if stage in wanted}
