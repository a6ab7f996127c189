"""How `vlops status` prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from vlops.cli.common import table

if TYPE_CHECKING:
    from vlops.monitoring.status import EnvironmentStatus, ModelStatus, Status, VersionStatus

HEADER = ("version", "role", "requests", "errors", "p95 ms", "queue ms", "batch", "conf.", "drift")


def describe_status(status: Status) -> list[RenderableType]:
    return [part for one in status.environments for part in _environment(one)]


def _environment(status: EnvironmentStatus) -> Iterator[RenderableType]:
    places = [f"gRPC at {address} is {state}" for address, state in status.replicas.items()]
    others = {"HTTP": status.http, "Prometheus": status.prometheus}
    places += [f"{name} at {address}" for name, address in others.items() if address and places]
    yield f"{status.environment}: {', '.join(places) or 'no Triton is running'}"
    yield from status.problems
    if not status.models:
        yield "Nothing is live. `vlops gate` and `vlops promote` release a version."
        return
    versions = [version for model in status.models for version in model.versions]
    # With no figures to read, a row of unknowns would say nothing.
    columns = len(HEADER) if status.replicas or status.prometheus else 2
    yield table(HEADER[:columns], [_row(version)[:columns] for version in versions])
    for model in status.models:
        yield from _notes(model)
    for name, gpu in status.gpus.items():
        used, total = (gpu.get(f"memory_{part}_bytes", 0) / 2**30 for part in ("used", "total"))
        busy = f"{gpu['utilization']:.0%}" if "utilization" in gpu else "unknown"
        yield f"{name}: utilisation {busy}, {used:.1f} of {total:.1f} GiB"
    if not status.alerts:
        yield "Alerts: unknown, without Prometheus" if status.alerts is None else "Alerts: none"
    for alert in status.alerts or []:
        about = (alert.get(key) for key in ("model", "version", "task", "signal", "instance"))
        yield f"Alert {alert['alertname']}: {' '.join(filter(None, about))}"


def _row(status: VersionStatus) -> list[str]:
    def figure(value: float | None, style: str) -> str:
        if value is None:
            return "-" if status.requests == 0 else "unknown"
        return format(value, style)

    errors = ", ".join(
        f"{count} {cause.replace('_', ' ')}" for cause, count in (status.errors or {}).items()
    )
    return [
        *(status.version, status.role, figure(status.requests, "d")),
        "unknown" if status.errors is None else errors or "0",
        *(figure(status.p95_ms, "g"), figure(status.queue_ms, ".1f")),
        *(figure(status.batch_size, ".1f"), figure(status.confidence, ".2f")),
        figure(max(status.drift.values()) if status.drift else None, ".2f"),
    ]


def _notes(status: ModelStatus) -> Iterator[str]:
    model, state = status.model, status.state
    if status.disagreeing:
        yield f"{model} is not served as recorded by {', '.join(status.disagreeing)}."
    if state.canary:
        yield f"{model}@{state.canary.version} takes {state.canary.share:.0%} of the requests."
    for holder, number in state.held.items():
        yield f"{model}@{number} is held for {holder}."
    if state.barred:
        yield f"Barred: {', '.join(f'{model}@{number}' for number in sorted(set(state.barred)))}."
    if state.paused:
        yield f"Automatic promotion is paused until `vlops resume {model}`."
