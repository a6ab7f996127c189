"""Reading an environment's metrics."""

import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vlops.release.environments import Deployment

TIMEOUT_SECONDS = 5


def read_samples(deployment: Deployment) -> list[Sample]:
    """Triton's and vlops's metrics as they stand. Those that cannot be read are left out."""
    samples: list[Sample] = []
    if ports := deployment.ports:
        for port in (ports.triton_metrics, ports.vlops_metrics):
            with suppress(OSError):
                text = _get(f"http://{deployment.address(port)}/metrics").decode()
                for family in text_string_to_metric_families(text):
                    # The parser renames counters that do not end in _total, as Triton's do not.
                    samples += [_as_exposed(sample) for sample in family.samples]
    return samples


def _as_exposed(sample: Sample) -> Sample:
    is_tritons = sample.name.startswith("nv_")
    return sample._replace(name=sample.name.removesuffix("_total")) if is_tritons else sample


def _get(url: str) -> bytes:
    # A proxy that is set up for the internet cannot reach this machine or its cluster.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
        return response.read()
