"""vlops's own metrics. Each model's process writes them to a folder that the exporter reads.

Labels come only from the release and from these lists, never from a request.
"""

import os
from pathlib import Path

from prometheus_client import Counter, Gauge, Histogram, multiprocess

OK, BAD_REQUEST, OVERLOADED, FAILED = OUTCOMES = ("ok", "bad_request", "overloaded", "failed")
# The version or task of a request that names one that is not there.
UNKNOWN = "unknown"

_VERSION = ("model", "version")
_TASK = (*_VERSION, "task")
_BIN = (*_TASK, "signal", "bin")

REQUESTS = Counter("vlops_requests", "Requests, by how they ended.", (*_TASK, "outcome"))
LATENCY = Histogram(
    "vlops_request_seconds",
    "Time to answer a request, its wait for a batch included.",
    _TASK,
    buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)
BATCH_SIZE = Histogram(
    "vlops_batch_size", "Requests answered together.", _VERSION, buckets=(1, 2, 4, 8, 16, 32)
)
CONFIDENCE = Histogram(
    "vlops_confidence",
    "The confidence of each prediction.",
    _TASK,
    buckets=[tenths / 10 for tenths in range(1, 11)],
)
OBSERVED = Counter("vlops_observed", "Sampled requests, by the bin that a signal fell in.", _BIN)
REFERENCE = Gauge(
    "vlops_reference_share",
    "The share of the version's held-out records in each bin.",
    _BIN,
    multiprocess_mode="livemax",
)
TRAFFIC = Gauge(
    "vlops_traffic_share",
    "The share of requests that a version is sent.",
    _VERSION,
    multiprocess_mode="livemax",
)


def forget_dead_processes() -> None:
    """Drop the gauges of models that were killed before they could do so themselves."""
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR", os.devnull)
    for file in Path(folder).glob("gauge_live*.db"):
        # Triton leaves them as zombies, which have no `exe`.
        if not Path("/proc", pid := file.stem.rpartition("_")[2], "exe").exists():
            multiprocess.mark_process_dead(pid)
