"""The gate: may this version replace the one that is live in an environment?"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from vlops.core.errors import RefusedError, UsageError, VlopsError, unknown
from vlops.core.files import digest_of, file_digest
from vlops.core.project import Project
from vlops.core.recipes import read_models
from vlops.core.records import Record
from vlops.core.settings import split_ref
from vlops.data.datasets import Dataset, open_dataset
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import score_bundle
from vlops.evaluation.versions import fetch_bundle, refuse_overlap
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, ancestry, find_version, list_versions
from vlops.release.compatibility import breaking_changes
from vlops.release.intervals import Outcome
from vlops.release.rehearsal import BrokenBundleError, rehearse
from vlops.release.report import write_report
from vlops.release.rules import Check, Column, Judge
from vlops.release.settings import FILE, Gate, read_environment
from vlops.release.state import State, read_state
from vlops.serving.bundle import Manifest
from vlops.serving.triton.signals import Reference


@dataclass(frozen=True)
class Verdict:
    model: str
    version: int
    environment: str
    bundle: str
    outcome: Outcome
    # The version that was live, as NAME@N, and the datasets whose test splits judged the two.
    live: str | None
    datasets: list[str]
    # A digest of the bundle, the live version, the rules and the data. If it changes, this lapses.
    basis: str
    checks: list[Check]
    # The HTML report's path in the project.
    report: str

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Self:
        values = {name: body[name] for name in cls.__dataclass_fields__}
        values["checks"] = [Check(**check) for check in body["checks"]]
        return cls(**values)

    @property
    def ref(self) -> str:
        return f"{self.model}@{self.version}"

    @property
    def more_examples(self) -> int | None:
        """About how many more test records would settle an inconclusive verdict, if any would."""
        needs = [check.more_examples for check in self.checks if check.outcome == "inconclusive"]
        return max(filter(None, needs), default=None)


@dataclass(frozen=True)
class _Case:
    """Everything that a verdict depends on."""

    project: Project
    ledger: Ledger
    version: Version
    environment: str
    gate: Gate
    state: State
    datasets: list[Dataset]

    @classmethod
    def of(cls, project: Project, version: Version, environment: str) -> Self:
        ledger, gate = Ledger.of(project), read_environment(project, environment).gate
        # Rules for a misspelt model would be skipped in silence.
        models = {*read_models(project), *(one.model for one in list_versions(ledger))}
        for name in {*gate.data, *(rule.model for rule in gate.rules if rule.model)} - models:
            raise UsageError(f"{FILE}: {unknown('model', name, models)}")
        evaluated_on = [split_ref(ref)[0] for ref in version.datasets["evaluate"]]
        refs = gate.data.get(version.model, evaluated_on)
        datasets = [open_dataset(project, ref) for ref in refs]
        state = read_state(ledger, environment, version.model)
        return cls(project, ledger, version, environment, gate, state, datasets)

    @property
    def live(self) -> str | None:
        return f"{self.version.model}@{self.state.live}" if self.state.live else None

    @property
    def basis(self) -> str:
        tests = [[judged_fields(record) for record in d.records("test")] for d in self.datasets]
        return digest_of([self.version.bundle, self.live, self.gate.model_dump(), tests])


def judged_fields(record: Record) -> dict[str, Any]:
    """A record in a verdict's basis. A field added since counts only if set, or all would lapse."""
    fields = asdict(record)
    for region in fields["regions"]:
        if not region["attributes"]:
            del region["attributes"]
    return fields


def run_gate(project: Project, ref: str, environment: str = "local") -> Verdict:
    """Judge a version, and record the verdict in the ledger."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    case = _Case.of(project, version, environment)
    for ancestor in ancestry(ledger, version):
        refuse_overlap(project, case.datasets, "test", ancestor.trained_on, ancestor.ref)
    checks, reference = _examine(case)
    outcomes = {check.outcome for check in checks}
    outcome: Outcome = "pass" if outcomes == {"pass"} else "inconclusive"
    basis = case.basis
    key = f"gates/{version.ref}-{environment}-{digest_of([basis, str(checks)])[:12]}.html"
    verdict = Verdict(
        model=version.model,
        version=version.number,
        environment=environment,
        bundle=version.bundle,
        outcome="fail" if "fail" in outcomes else outcome,
        live=case.live,
        datasets=[dataset.ref for dataset in case.datasets],
        basis=basis,
        checks=checks,
        report=str((project.store.folder / key).relative_to(project.root)),
    )
    with project.store.writing(key) as draft:
        write_report(verdict, draft)
    evidence = {"reference": reference, "report_digest": file_digest(project.store.fetch(key))}
    ledger.append("gate", version.model, asdict(verdict) | evidence)
    return verdict


def standing_verdict(project: Project, version: Version, environment: str) -> Verdict:
    """The newest verdict on a version, which must not have lapsed."""
    command = f"Run `vlops gate {version.ref} --env {environment}`."
    verdicts = _verdicts(Ledger.of(project), version.model, version.number, environment)
    if not verdicts:
        raise RefusedError(f"{version.ref} has not been gated for {environment}. {command}")
    if verdicts[-1].basis != _Case.of(project, version, environment).basis:
        raise RefusedError(
            f"The verdict on {version.ref} has lapsed: the live version, the rules or the test "
            f"data have changed since. {command}"
        )
    return verdicts[-1]


def _verdicts(ledger: Ledger, model: str, version: int | None, environment: str) -> list[Verdict]:
    bodies = (entry.body for entry in ledger.entries("gate", model))
    wanted = (version, environment)
    return [Verdict.from_body(b) for b in bodies if (b["version"], b["environment"]) == wanted]


def _examine(case: _Case) -> tuple[list[Check], Reference]:
    project, bundle = case.project, fetch_bundle(case.project, case.version)
    manifest = Manifest.read(bundle)
    rivals = {ref: _rival_bundle(case, ref) for ref in _rivals(case)}
    # The rest is judged all the same, for whoever has to decide on a waiver.
    breaks = breaking_changes(Manifest.read(rivals[case.live]), manifest) if case.live else ()
    checks = [Check("compatible", "fail", against=case.live, note=note) for note in breaks]
    records = [record for dataset in case.datasets for record in dataset.records("test")]
    try:
        rehearsal = rehearse(bundle, records, ImageStore(project))
    except BrokenBundleError as error:
        return [*checks, Check("runs", "fail", note=str(error))], {}

    def columns(folder: Path) -> dict[tuple[str, str], Column]:
        return Column.all_of(score_bundle(project, folder, case.datasets))

    scores = {ref: columns(folder) for ref, folder in rivals.items()}
    model, latencies = case.version.model, rehearsal.latencies
    judge = Judge(case.gate, model, manifest.tasks, columns(bundle), scores, case.live, latencies)
    return checks + judge.checks(), rehearsal.reference


def _rivals(case: _Case) -> list[str]:
    """The live version, and those before it that may be the best at something."""
    model = case.version.model
    refs = [f"{model}@{number}" for number in case.state.earlier]
    # The live version's own gate already found the best of those that came before it.
    for verdict in _verdicts(case.ledger, model, case.state.live, case.environment)[-1:]:
        found = {check.against for check in verdict.checks if check.rule == "loses_at_most"}
        same_data = verdict.datasets == [dataset.ref for dataset in case.datasets]
        if verdict.outcome == "pass" and same_data and refs and verdict.live == refs[-1]:
            refs = [ref for ref in refs if ref in found]
    return [case.live, *refs] if case.live else []


def _rival_bundle(case: _Case, ref: str) -> Path:
    try:
        return fetch_bundle(case.project, find_version(case.ledger, ref))
    except VlopsError as error:
        raise VlopsError(f"There is no verdict, as {ref} cannot be read. {error}") from None
