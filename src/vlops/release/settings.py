"""environments.yaml: where each environment is, and what a version must show to go live there."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from vlops.core.errors import unknown
from vlops.core.project import Project, Runner
from vlops.core.settings import Settings, check_name, read_yaml
from vlops.serving.client import Tls

FILE = "environments.yaml"

Port = Annotated[int, Field(ge=1, le=65535)]
Share = Annotated[float, Field(gt=0, lt=1)]
Address = Annotated[str, StringConstraints(pattern=r"^[^/\s]+:\d+$")]


class Ports(Settings):
    http: Port = 8000
    grpc: Port = 8001
    triton_metrics: Port = 8002
    vlops_metrics: Port = 8003
    prometheus: Port = 8004


class Rule(Settings):
    rule: Literal["floor", "improves", "loses_at_most", "beats_blind", "latency"]
    # The floor, the least gain, the greatest loss, or the milliseconds that 95% answer within.
    value: float = Field(0, ge=0)
    # Left out, these mean every model, every task and the task's headline metrics.
    model: str | None = None
    task: str | None = None
    metric: str | None = None
    # A tag. Left out, it means all records, and each of the gate's `slices`.
    slice: str | None = None

    @model_validator(mode="after")
    def _has_value(self) -> Self:
        if self.rule in ("floor", "latency") and not self.value:
            raise ValueError(f"a {self.rule} rule needs a `value`")
        if self.rule == "latency" and (self.metric or self.slice):
            raise ValueError("a latency rule takes no `metric` or `slice`")
        return self


class Gate(Settings):
    # How much a version may lose against the live version, and against the best earlier one.
    margin: float = Field(0.03, ge=0)
    beats_blind: bool = True
    # These come on top of the two above.
    rules: list[Rule] = []
    # Tags on which every rule must hold too.
    slices: list[str] = []
    # By model, the datasets whose test splits judge it, in place of those it was evaluated on.
    data: dict[str, Annotated[list[str], Field(min_length=1)]] = {}
    confidence: float = Field(0.95, ge=0.5, le=0.999)
    min_images: int = Field(30, ge=2)


class Canary(Settings):
    shares: list[Share] = Field([0.05, 0.25, 0.5], min_length=1)
    # The least and the most seconds spent at each share.
    seconds: float = Field(300, gt=0)
    patience: float = 1800
    min_requests: int = Field(100, ge=1)
    max_error_rate: float = Field(0.01, ge=0, lt=1)
    max_slowdown: float = Field(2, ge=1)
    timeout: float = Field(10, gt=0)

    @model_validator(mode="after")
    def _can_end_well(self) -> Self:
        if self.patience <= self.seconds:
            raise ValueError("`patience` must be more than `seconds`")
        return self


class Watch(Settings):
    run_on: Runner = "local"
    new_records: int = Field(1000, ge=1)
    cool_down_hours: float = Field(24, ge=0)


class Environment(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # Where `vlops serve` listens.
    host: str = "127.0.0.1"
    ports: Ports = Ports()
    # gRPC addresses, or one whose name resolves to every replica. With neither, Triton is embedded.
    replicas: list[Address] = []
    service: Address | None = None
    # A folder or an s3:// address that every replica reads.
    repository: str | None = None
    key_variable: str = "VLOPS_ADMIN_KEY"
    tls: Tls | None = None
    prometheus: Annotated[str, StringConstraints(pattern=r"^https?://")] | None = None
    gate: Gate = Gate()
    canary: Canary | None = None
    # Whether `vlops watch` and pipelines may gate and promote the versions that they train.
    automatic: bool = False
    watch: Watch = Watch()

    @property
    def embedded(self) -> bool:
        return not (self.replicas or self.service)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not self.embedded and not self.repository:
            raise ValueError("replicas need a `repository` that all of them read")
        if self.embedded and self.tls:
            raise ValueError("`tls` is for `replicas` or a `service`")
        return self


def read_environments(project: Project) -> dict[str, Environment]:
    """Every environment. There is always one named `local`."""
    path = project.root / FILE
    declared = {"local": None} | (read_yaml(path) if path.exists() else {})
    return {
        check_name("environment", str(name)): Environment.parse(values or {}, f"{path}: {name}")
        for name, values in declared.items()
    }


def read_environment(project: Project, name: str) -> Environment:
    environments = read_environments(project)
    if name not in environments:
        raise unknown("environment", name, environments)
    return environments[name]
