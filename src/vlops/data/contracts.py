"""Contracts: the Great Expectations suites in `data_contracts/`, run over measured facts."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from vlops.core.code import code_digest
from vlops.core.errors import RefusedError, UsageError
from vlops.core.files import digest_of, file_digest, read_json, write_json
from vlops.core.project import TEMPLATE, Project
from vlops.data.datasets import Dataset
from vlops.data.report import write_report
from vlops.data.tables import Subject

MAX_LISTED = 1000
EXAMPLES = 5


class Verdict(NamedTuple):
    """What Great Expectations says of one expectation."""

    title: str
    severity: str
    column: str | None
    passed: bool
    failing: int
    # The positions of some rows that fail, or else the value that does.
    rows: list[int]
    observed: str | None


@dataclass(frozen=True)
class Finding:
    """A verdict, in terms of records and images."""

    suite: str
    expectation: str
    # Only a `critical` one stops the pipeline.
    severity: str
    passed: bool
    failing: int
    # Some that fail: a description, the images, and the record's position if it is one.
    cases: list[tuple[str, tuple[str, ...], int | None]]

    def summary(self, examples: int = MAX_LISTED) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name != "cases"}
        return plain | {"examples": [text for text, _, _ in self.cases[:examples]]}


def validate_dataset(project: Project, dataset: Dataset, report: Path) -> dict[str, Any]:
    """Run the project's contracts. The HTML report is written whether or not they are met."""
    findings = report_on(project, dataset, report)
    if failed := [f for f in findings if not f.passed and f.severity == "critical"]:
        lines = "".join(
            f"  {finding.suite}: {finding.expectation}\n"
            + "".join(f"    {text}\n" for text, _, _ in finding.cases[:EXAMPLES])
            for finding in failed
        )
        raise RefusedError(
            f"{dataset.ref} fails its contracts:\n{lines}"
            f"See {report}, and then correct the data or the files in data_contracts/."
        )
    checks = [finding.summary(examples=0) for finding in findings]
    return {"dataset": dataset.ref, "digest": dataset.digest, "checks": checks}


def report_on(project: Project, dataset: Dataset, report: Path) -> list[Finding]:
    subject = Subject.of(dataset)
    findings = run_contracts(project, subject)
    write_report(report, dataset.ref, subject, findings)
    return findings


def run_contracts(project: Project | None, subject: Subject) -> list[Finding]:
    """Run each suite on the table with its file's name. With no project, run a new project's."""
    folder, findings = (project.root if project else TEMPLATE) / "data_contracts", []
    if not (files := sorted(folder.glob("*.json"))):
        raise UsageError(f"{folder} has no contracts. Copy them from a new project.")
    for file in files if subject.records else ():
        table = subject.table(file.stem)
        verdicts = _recall_or_judge(project, file, table) if project else _judge(file, table)
        findings += [_finding(file.stem, verdict, table, subject) for verdict in verdicts]
    return findings


def _recall_or_judge(project: Project, file: Path, table: pd.DataFrame) -> list[Verdict]:
    """`validate` mostly asks what `data add` has asked, and is then spared loading the library."""
    rows = hashlib.sha256(table.to_parquet(index=False, compression=None)).hexdigest()
    key = [file_digest(file), rows, version("great-expectations"), code_digest("contracts")]
    path = project.state / "verdicts" / f"{digest_of(key)}.json"
    if path.exists():
        return [Verdict(*values) for values in read_json(path)]
    verdicts = _judge(file, table)
    # A value may quote a record, which a takedown would not find here.
    if not any(verdict.observed for verdict in verdicts):
        write_json(path, verdicts)
    return verdicts


def _judge(file: Path, table: pd.DataFrame) -> list[Verdict]:
    import great_expectations as gx  # It takes seconds.

    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    try:
        suite = gx.ExpectationSuite(**read_json(file))
        if len(suite.expectations) != len(read_json(file)["expectations"]):
            raise ValueError("it has an expectation twice, or one that is not valid")
    except (ValueError, TypeError, KeyError, gx.exceptions.GreatExpectationsError) as error:
        raise UsageError(f"{file} is not a Great Expectations suite: {error}") from None
    if table.empty:
        return []
    asset = context.data_sources.add_pandas("facts").add_dataframe_asset("facts")
    batches = asset.add_batch_definition_whole_dataframe("all")
    batch = batches.get_batch({"dataframe": table.reset_index(drop=True)})
    detail = {"result_format": "SUMMARY", "partial_unexpected_count": MAX_LISTED}
    results = batch.validate(suite, result_format=detail).results
    return sorted((_verdict(file, one, table) for one in results), key=lambda one: one.title)


def _verdict(file: Path, result: Any, table: pd.DataFrame) -> Verdict:
    config, details = result.expectation_config, result.result
    column, severity = config.kwargs.get("column"), config.severity.value
    title = config.description or f"{config.type} {column or ''}".strip()
    if result.success:
        return Verdict(title, severity, column, passed=True, failing=0, rows=[], observed=None)
    if not details:
        errors = result.exception_info
        error = errors if "exception_message" in errors else next(iter(errors.values()))
        raise UsageError(
            f"{file}: {title!r} cannot be checked: {error['exception_message']} "
            f"The columns are {', '.join(table.columns)}."
        )
    return Verdict(
        title,
        severity,
        column,
        passed=False,
        failing=int(details.get("unexpected_count", 1)),
        rows=list(map(int, details.get("partial_unexpected_index_list") or ())),
        observed=_brief(details["observed_value"]) if "observed_value" in details else None,
    )


def _finding(suite: str, verdict: Verdict, table: pd.DataFrame, subject: Subject) -> Finding:
    column, failed = verdict.column, table.iloc[verdict.rows]
    cases: list[tuple[str, tuple[str, ...], int | None]] = []
    for position, row in zip(failed.index, failed.to_dict("records"), strict=True):
        value = f"{column} is {_brief(row[column])}" if column else "fails"
        if suite == "dataset":
            cases.append((value, (), None))
        elif suite == "images":
            twins = sorted(subject.twins.get(row["sha256"], ())) if column == "near_copies" else []
            name = " = ".join(subject.names.get(row["sha256"]) or [row["name"]])
            cases.append((f"{name}: {value}", (row["sha256"], *twins), None))
        else:
            record = subject.records[position]
            names = "".join(f" of {subject.image_names[image]}" for image in record.images[:1])
            cases.append((f"record {record.id}{names}: {value}", record.images, position))
    if verdict.observed:
        cases.append((f"the value found is {verdict.observed}", (), None))
    return Finding(suite, verdict.title, verdict.severity, verdict.passed, verdict.failing, cases)


def _brief(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else repr(value)[:200]
