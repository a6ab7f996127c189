"""Running Prometheus beside the embedded Triton, and reading an environment's metrics."""

import json
import logging
import shutil
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vlops.core.errors import VlopsError
from vlops.core.files import write_json
from vlops.core.settings import read_yaml
from vlops.release import processes
from vlops.release.environments import Deployment
from vlops.release.settings import Ports

log = logging.getLogger(__name__)

SETTINGS = "infra/prometheus/prometheus.yml"
TIMEOUT_SECONDS = 5


@contextmanager
def running_prometheus(deployment: Deployment, ports: Ports) -> Iterator[str | None]:
    """Yield the URL of a Prometheus that scrapes these ports, or None if it is not installed."""
    if not (program := shutil.which("prometheus")):
        log.info("Prometheus is not installed, so there will be no alerts, drift or canaries.")
        yield None
        return
    processes.require_free("127.0.0.1", ports, "prometheus")
    source, folder = deployment.project.root / SETTINGS, deployment.folder
    settings = read_yaml(source)
    targets = [deployment.address(port) for port in (ports.triton_metrics, ports.vlops_metrics)]
    group = {"targets": targets, "labels": {"environment": deployment.name}}
    settings.setdefault("scrape_configs", []).append(
        {"job_name": "vlops", "static_configs": [group]}
    )
    settings["rule_files"] = [str(source.parent / file) for file in settings.get("rule_files", [])]
    write_json(folder / "prometheus.json", settings)
    address = f"127.0.0.1:{ports.prometheus}"
    command = [
        program,
        f"--config.file={folder / 'prometheus.json'}",
        f"--storage.tsdb.path={folder / 'prometheus'}",
        f"--web.listen-address={address}",
    ]

    def is_ready() -> bool:
        with suppress(OSError):
            return bool(_get(f"http://{address}/-/ready"))
        return False

    with processes.running(command, folder / "prometheus.log", is_ready):
        yield f"http://{address}"


def query(deployment: Deployment, expression: str) -> list[Sample]:
    if not deployment.prometheus:
        raise VlopsError(
            f"{deployment.name} has no Prometheus. Install it and run `vlops serve`, or give "
            "its URL as `prometheus` in environments.yaml."
        )
    parameters = urllib.parse.urlencode({"query": expression})
    try:
        answer = json.loads(_get(f"{deployment.prometheus.rstrip('/')}/api/v1/query?{parameters}"))
    except (OSError, ValueError) as error:
        raise VlopsError(f"Prometheus at {deployment.prometheus} failed: {error}") from None
    return [
        Sample(series["metric"].pop("__name__", ""), series["metric"], float(series["value"][1]))
        for series in answer["data"]["result"]
    ]


def firing_alerts(deployment: Deployment) -> list[dict[str, str]]:
    """The labels of each alert that is firing, with its `alertname`."""
    alerts = query(deployment, f'ALERTS{{environment="{deployment.name}", alertstate="firing"}}')
    return [alert.labels for alert in alerts]


def read_samples(deployment: Deployment) -> list[Sample]:
    """Triton's and vlops's metrics as they stand. Those that cannot be read are left out."""
    samples: list[Sample] = []
    names = "vlops:drift"
    if ports := deployment.ports:
        for port in (ports.triton_metrics, ports.vlops_metrics):
            with suppress(OSError):
                samples += _scrape(f"http://{deployment.address(port)}/metrics")
    else:
        names += "|vlops_(request|confidence|batch).*|nv_(inference|gpu)_.*"
    with suppress(VlopsError):
        samples += query(deployment, f'{{__name__=~"{names}", environment="{deployment.name}"}}')
    return samples


def _scrape(url: str) -> Iterator[Sample]:
    for family in text_string_to_metric_families(_get(url).decode()):
        # The parser renames counters that do not end in _total, as Triton's do not.
        added = "_total" if family.name.startswith("nv_") else ""
        yield from (one._replace(name=one.name.removesuffix(added)) for one in family.samples)


def _get(url: str) -> bytes:
    # A proxy that is set up for the internet cannot reach this machine or its cluster.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
        return response.read()
