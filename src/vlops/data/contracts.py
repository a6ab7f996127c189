"""Contracts: the Great Expectations suites in `data_contracts/`, run over measured facts."""

from pathlib import Path
from typing import Any

import great_expectations as gx
import pandas as pd

from vlops.core.errors import RefusedError, UsageError
from vlops.core.files import read_json, write_json
from vlops.core.project import Project
from vlops.data.datasets import Dataset
from vlops.data.shards import ImageStore


def validate_dataset(project: Project, dataset: Dataset, report: Path) -> dict[str, Any]:
    """Run the project's contracts. The report is written whether or not they are met."""
    images = ImageStore(project).facts_of(dataset.images()).to_pandas().sort_values("sha256")
    sides = images[["width", "height"]]
    images = images.assign(
        short_side=sides.min(axis=1), aspect=sides.max(axis=1) / sides.min(axis=1)
    )
    records = pd.DataFrame(
        [(r.id, r.caption, r.question, len(r.answers), r.split) for r in dataset.records()],
        columns=["id", "caption", "question", "answer_count", "split"],
    ).set_index("id")
    tables = {
        "images": images.set_index("name"),
        "retrieval": records[records.caption.notna()],
        "vqa": records[records.question.notna()],
    }
    checks = [
        check
        for file in sorted((project.root / "data_contracts").glob("*.json"))
        if len(table := tables.get(file.stem, records))
        for check in _run_suite(file, table)
    ]
    summary = {"dataset": dataset.ref, "digest": dataset.digest, "checks": checks}
    write_json(report, summary)
    if failed := [c for c in checks if not c["passed"] and c["severity"] == "critical"]:
        lines = (
            f"  {c['suite']}: {c['expectation']} ({', '.join(c['examples'])})\n" for c in failed
        )
        raise RefusedError(f"{dataset.ref} fails its contracts:\n{''.join(lines)}See {report}.")
    return summary


def _run_suite(file: Path, table: pd.DataFrame) -> list[dict[str, Any]]:
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    try:
        suite = gx.ExpectationSuite(**read_json(file))
    except (ValueError, TypeError, gx.exceptions.GreatExpectationsError) as error:
        raise UsageError(f"{file} is not a Great Expectations suite: {error}") from None
    asset = context.data_sources.add_pandas("facts").add_dataframe_asset("facts")
    batch = asset.add_batch_definition_whole_dataframe("all").get_batch(
        {"dataframe": table.reset_index(drop=True)}
    )
    checks = []
    for result in batch.validate(suite, result_format="SUMMARY").results:
        config = result.expectation_config
        rows = result.result.get("partial_unexpected_index_list") or []
        checks.append(
            {
                "suite": file.stem,
                "expectation": config.description or f"{config.type} {config.kwargs.get('column')}",
                "severity": config.severity.value,
                "passed": bool(result.success),
                "examples": list(table.index[rows[:5]]),
            }
        )
    return sorted(checks, key=lambda check: check["expectation"])
