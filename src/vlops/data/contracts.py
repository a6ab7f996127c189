"""Contracts: the Great Expectations suites in `data_contracts/`, run over measured facts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import great_expectations as gx

from vlops.core.errors import RefusedError, UsageError
from vlops.core.files import read_json
from vlops.core.project import Project
from vlops.data.datasets import Dataset
from vlops.data.report import write_report
from vlops.data.tables import Subject

MAX_LISTED = 1000
EXAMPLES = 5


@dataclass(frozen=True)
class Finding:
    """The result of one expectation."""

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
    findings = run_contracts(project.root / "data_contracts", subject)
    write_report(report, dataset.ref, subject, findings)
    return findings


def run_contracts(folder: Path, subject: Subject) -> list[Finding]:
    """Run each suite on the table with its file's name, unless that table is empty."""
    if not (files := sorted(folder.glob("*.json"))):
        raise UsageError(f"{folder} has no contracts. Copy them from a new project.")
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    asset = context.data_sources.add_pandas("facts").add_dataframe_asset("facts")
    batches, findings = asset.add_batch_definition_whole_dataframe("all"), []
    for file in files if subject.records else ():
        try:
            suite = gx.ExpectationSuite(**read_json(file))
            if len(suite.expectations) != len(read_json(file)["expectations"]):
                raise ValueError("it has an expectation twice, or one that is not valid")
        except (ValueError, TypeError, KeyError, gx.exceptions.GreatExpectationsError) as error:
            raise UsageError(f"{file} is not a Great Expectations suite: {error}") from None
        if (table := subject.table(file.stem)).empty:
            continue
        detail = {"result_format": "SUMMARY", "partial_unexpected_count": MAX_LISTED}
        batch = batches.get_batch({"dataframe": table.reset_index(drop=True)})
        results = batch.validate(suite, result_format=detail).results
        found = (_finding(file, result, table, subject) for result in results)
        findings += sorted(found, key=lambda finding: finding.expectation)
    return findings


def _finding(file: Path, result: Any, table: Any, subject: Subject) -> Finding:
    config = result.expectation_config
    column = config.kwargs.get("column")
    title = config.description or f"{config.type} {column or ''}".strip()
    if not result.success and not result.result:
        errors = result.exception_info
        error = errors if "exception_message" in errors else next(iter(errors.values()))
        raise UsageError(
            f"{file}: {title!r} cannot be checked: {error['exception_message']} "
            f"The columns are {', '.join(table.columns)}."
        )
    rows = [] if result.success else result.result.get("partial_unexpected_index_list") or []
    cases: list[tuple[str, tuple[str, ...], int | None]] = []
    for position, row in zip(table.index[rows], table.iloc[rows].to_dict("records"), strict=True):
        value = f"{column} is {_brief(row[column])}" if column else "fails"
        if file.stem == "dataset":
            cases.append((value, (), None))
        elif file.stem == "images":
            twins = sorted(subject.twins.get(row["sha256"], ())) if column == "near_copies" else []
            name = " = ".join(subject.names.get(row["sha256"]) or [row["name"]])
            cases.append((f"{name}: {value}", (row["sha256"], *twins), None))
        else:
            record = subject.records[position]
            names = "".join(f" of {subject.image_names[image]}" for image in record.images[:1])
            cases.append((f"record {record.id}{names}: {value}", record.images, position))
    if not result.success and "observed_value" in result.result:
        cases.append((f"the value found is {_brief(result.result['observed_value'])}", (), None))
    failing = 0 if result.success else int(result.result.get("unexpected_count", 1))
    return Finding(file.stem, title, config.severity.value, bool(result.success), failing, cases)


def _brief(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else repr(value)[:200]
