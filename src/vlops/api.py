"""The Python API: what the commands do, as functions. Importing it does not load torch."""

from vlops.audit.cleanup import collect_garbage
from vlops.audit.comparison import compare_versions
from vlops.audit.history import read_log, served_at
from vlops.audit.images import trace_image
from vlops.audit.lineage import lineage
from vlops.audit.report import write_reports
from vlops.audit.reproduction import reproduce_version
from vlops.audit.takedown import take_down
from vlops.audit.verification import verify
from vlops.core.errors import InconclusiveError, RefusedError, UsageError, VlopsError
from vlops.core.project import Project
from vlops.data.datasets import open_dataset
from vlops.data.importing import add_dataset
from vlops.evaluation.explanations.settings import StudySettings
from vlops.evaluation.explanations.versions import study_version
from vlops.evaluation.versions import evaluate_version
from vlops.monitoring.status import read_status
from vlops.orchestration.init import init_project
from vlops.orchestration.prediction import predict, predict_file
from vlops.orchestration.runs import preview, run
from vlops.release.embedded import running_triton
from vlops.release.gate import run_gate
from vlops.release.promotion import promote
from vlops.release.rollback import rollback
from vlops.search.exporting import export_index
from vlops.search.indexing import remove_index, update_index
from vlops.search.queries import search

__all__ = [
    "InconclusiveError",
    "Project",
    "RefusedError",
    "StudySettings",
    "UsageError",
    "VlopsError",
    "add_dataset",
    "collect_garbage",
    "compare_versions",
    "evaluate_version",
    "export_index",
    "init_project",
    "lineage",
    "open_dataset",
    "predict",
    "predict_file",
    "preview",
    "promote",
    "read_log",
    "read_status",
    "remove_index",
    "reproduce_version",
    "rollback",
    "run",
    "run_gate",
    "running_triton",
    "search",
    "served_at",
    "study_version",
    "take_down",
    "trace_image",
    "update_index",
    "verify",
    "write_reports",
]
