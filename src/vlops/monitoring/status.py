"""What is live where, whether the replicas agree, and how requests are faring."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client.samples import Sample

from vlops.core.errors import VlopsError
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.release.environments import Deployment, find_deployment
from vlops.release.prometheus import firing_alerts, read_samples
from vlops.release.rollout import keep_reconciled, serves
from vlops.release.settings import read_environments
from vlops.release.state import State, read_states
from vlops.serving.client import BusyError, Client
from vlops.serving.triton.protocol import worker_name

GPU_FIGURES = ("utilization", "memory_used_bytes", "memory_total_bytes")


@dataclass(frozen=True)
class VersionStatus:
    """Totals since the servers started. None means unknown."""

    version: str
    role: str
    requests: int | None
    # By cause.
    errors: dict[str, int] | None
    mean_ms: float | None
    # The upper bound of the histogram's bucket that holds the 95th percentile.
    p95_ms: float | None
    confidence: float | None
    batch_size: float | None
    # These two are Triton's own.
    inferences: int | None
    queue_ms: float | None
    # By "task signal", over the last half hour.
    drift: dict[str, float] | None


@dataclass(frozen=True)
class ModelStatus:
    model: str
    state: State
    # The replicas that are up but do not serve that state.
    disagreeing: list[str]
    versions: list[VersionStatus]


@dataclass(frozen=True)
class EnvironmentStatus:
    environment: str
    # By gRPC address, "up" or "down". Empty while the embedded Triton is stopped.
    replicas: dict[str, str]
    http: str | None
    models: list[ModelStatus]
    prometheus: str | None
    # The labels of each alert that is firing, or None if that is unknown.
    alerts: list[dict[str, str]] | None
    # By GPU: its `utilization`, `memory_used_bytes` and `memory_total_bytes`.
    gpus: dict[str, dict[str, float]]
    # Why replicas could not be listed or probed.
    problems: list[str]


@dataclass(frozen=True)
class Status:
    environments: list[EnvironmentStatus]


def read_status(project: Project, environment: str | None = None) -> Status:
    """Every environment's status. A release that was interrupted is finished first."""
    names = [environment] if environment else read_environments(project)
    return Status([_environment_status(find_deployment(project, name)) for name in names])


def _environment_status(deployment: Deployment) -> EnvironmentStatus:
    ledger = Ledger.of(deployment.project)
    clients: list[Client] = []
    problems = set()
    try:
        clients = deployment.clients()
    except (VlopsError, OSError) as error:
        problems.add(str(error))
    up = [client for client in clients if client.is_up()]

    def disagreeing(model: str, state: State) -> list[str]:
        try:
            return [replica.address for replica in up if not serves(replica, ledger, model, state)]
        except BusyError as error:
            problems.add(str(error))
            return []

    if any(disagreeing(*pair) for pair in read_states(ledger, deployment.name).items()):
        keep_reconciled(deployment)
    samples, alerts = read_samples(deployment), None
    with suppress(VlopsError):
        alerts = firing_alerts(deployment)
    models = [
        ModelStatus(
            model,
            state,
            disagreeing(model, state),
            [_version_status(samples, model, state, number) for number in state.served],
        )
        for model, state in read_states(ledger, deployment.name).items()
        if state.live
    ]
    return EnvironmentStatus(
        environment=deployment.name,
        replicas={client.address: "up" if client in up else "down" for client in clients},
        http=deployment.address(deployment.ports.http) if deployment.ports else None,
        models=models,
        prometheus=deployment.prometheus,
        alerts=alerts,
        gpus=_gpus(samples),
        problems=sorted(problems),
    )


def _gpus(samples: Sequence[Sample]) -> dict[str, dict[str, float]]:
    gpus: dict[str, dict[str, float]] = {}
    for name, labels, value, *_ in samples:
        if (figure := name.removeprefix("nv_gpu_")) in GPU_FIGURES:
            gpus.setdefault(labels["gpu_uuid"], {})[figure] = value
    return gpus


def _version_status(
    samples: Sequence[Sample], model: str, state: State, number: int
) -> VersionStatus:
    own = [
        sample
        for sample in samples
        if sample.labels.get("model") == worker_name(model, number)
        or (sample.labels.get("model"), sample.labels.get("version")) == (model, str(number))
    ]

    def totals(name: str, by: str) -> Counter[str]:
        sums: Counter = Counter()
        for sample in own:
            if sample.name == name:
                sums.update({sample.labels.get(by): sample.value})
        return sums

    def ratio(numerator: str, denominator: str, scale: float = 1) -> float | None:
        above, below = (totals(name, "").total() for name in (numerator, denominator))
        return above / below * scale if below else None

    def mean(histogram: str, scale: float = 1) -> float | None:
        return ratio(f"{histogram}_sum", f"{histogram}_count", scale)

    outcomes = totals("vlops_requests_total", "outcome")
    errors = {cause: int(count) for cause, count in outcomes.items() if count and cause != "ok"}
    buckets = totals("vlops_request_seconds_bucket", "le")
    within = [float(le) for le, count in buckets.items() if count >= 0.95 * buckets["+Inf"] > 0]
    inferences = totals("nv_inference_count", "")
    drift = {
        f"{sample.labels['task']} {sample.labels['signal']}": sample.value
        for sample in own
        if sample.name == "vlops:drift"
    }
    canary = state.canary and state.canary.version
    return VersionStatus(
        version=f"{model}@{number}",
        role="live" if number == state.live else "canary" if number == canary else "held",
        requests=int(outcomes.total()) if outcomes else None,
        errors=errors if outcomes else None,
        mean_ms=mean("vlops_request_seconds", 1000),
        p95_ms=min(within) * 1000 if within and min(within) < float("inf") else None,
        confidence=mean("vlops_confidence"),
        batch_size=mean("vlops_batch_size"),
        inferences=int(inferences.total()) if inferences else None,
        queue_ms=ratio("nv_inference_queue_duration_us", "nv_inference_request_success", 1e-3),
        drift=drift or None,
    )
