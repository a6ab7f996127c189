"""`vlops data`: checking, adding and looking at datasets."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from vlops.cli import data_output
from vlops.cli.common import Json, current_project, show, table
from vlops.core.errors import RefusedError, UsageError

commands = typer.Typer()
data = typer.Typer(no_args_is_help=True, help="Check, add and look at datasets.")
commands.add_typer(data, name="data")

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files or folders of labels.")]
Images = Annotated[Path | None, typer.Option(help="The images' folder, if not beside the file.")]
Format = Annotated[str | None, typer.Option(help="The format, if it is not recognised.")]
Columns = Annotated[
    str, typer.Option(help="`image=Photo,caption=Title`, or with no header `image,caption`.")
]
Values = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Set a field in every record."),
]
SplitLists = Annotated[
    list[Path] | None,
    typer.Option("--split-list", help="A list of the images in the split that its name says."),
]
Encoding = Annotated[str, typer.Option(help="The encoding of text files.")]
MakeVal = Annotated[bool, typer.Option("--make-val", help="Make a tenth of the files' train val.")]
Report = Annotated[Path | None, typer.Option(help="Where to write the HTML report.")]
Account = Annotated[Path | None, typer.Option(help="Where to write a CSV of each record's fate.")]
Records = Annotated[bool, typer.Option("--records", help="Print the records as JSON Lines.")]


@data.command()
def check(
    context: typer.Context,
    files: Files,
    images: Images = None,
    format: Format = None,
    columns: Columns = "",
    values: Values = None,
    split_lists: SplitLists = None,
    encoding: Encoding = "utf-8",
    make_val: MakeVal = False,
    report: Report = None,
    account: Account = None,
    records: Records = False,
    as_json: Json = False,
) -> None:
    """Check labels and their images, and store nothing. Needs no project."""
    from vlops.data.importing import check_data

    project = None
    with suppress(UsageError):
        project = current_project(context)
    _spare(files, report, account)
    review = check_data(
        files,
        project,
        make_val=make_val,
        report=report,
        run_contracts=bool(report) or not records,
        **_reading(images, format, columns, values, split_lists, encoding),
    )
    if account:
        review.delivery.write_account(account)
    if records:
        for item in (item for item in review.delivery.items if item.record):
            typer.echo(json.dumps(item.as_row(), ensure_ascii=False, default=str).encode())
    else:
        show(as_json, data_output.result(review), *data_output.describe(review))
    failed = [c for c in review.checks if not c["passed"] and c["severity"] == "critical"]
    if problems := review.problems() or ("The data fails its contracts." if failed else ""):
        raise RefusedError(problems)


@data.command()
def add(
    context: typer.Context,
    name: str,
    files: Files,
    images: Images = None,
    format: Format = None,
    columns: Columns = "",
    values: Values = None,
    split_lists: SplitLists = None,
    encoding: Encoding = "utf-8",
    make_val: MakeVal = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop the records that are not in the files.")
    ] = False,
    skip_rejected: Annotated[
        bool, typer.Option("--skip-rejected", help="Import the rest if records are rejected.")
    ] = False,
    repair_splits: Annotated[
        bool, typer.Option("--repair-splits", help="Move the records whose splits leak.")
    ] = False,
    report: Report = None,
    account: Account = None,
    as_json: Json = False,
) -> None:
    """Add labels and their images to a dataset, as a new version."""
    from vlops.data.importing import add_dataset

    project = current_project(context)
    report = report or project.state / "imports" / f"{name}.html"
    account = account or project.state / "imports" / f"{name}.csv"
    _spare(files, report, account)
    added = add_dataset(
        project,
        name,
        files,
        replace=replace,
        skip_rejected=skip_rejected,
        repair_splits=repair_splits,
        make_val=make_val,
        report=report,
        account=account,
        **_reading(images, format, columns, values, split_lists, encoding),
    )
    stored = {"dataset": added.dataset.ref, "digest": added.dataset.digest}
    show(
        as_json,
        stored | data_output.result(added) | {"report": report, "account": account},
        *data_output.describe(added),
        f"Report: {report}\nEvery record: {account}\nThe dataset is {added.dataset.ref}.",
        "Next: vlops run",
    )


@data.command("list")
def list_datasets(context: typer.Context, as_json: Json = False) -> None:
    """List every version of every dataset."""
    from vlops.data.datasets import dataset_names, versions

    project = current_project(context)
    every = [dataset for name in dataset_names(project) for dataset in versions(project, name)]
    rows = ((d.ref, d.counts["records"], d.counts["images"], d.digest[:12]) for d in every)
    show(
        as_json,
        [{"dataset": d.ref, "digest": d.digest, **d.counts} for d in every],
        table(("dataset", "records", "images", "digest"), rows),
    )


@data.command("show")
def show_dataset(
    context: typer.Context,
    ref: Annotated[str, typer.Argument(metavar="NAME[@N]")],
    report: Report = None,
    records: Records = False,
    as_json: Json = False,
) -> None:
    """Say what a version holds."""
    from vlops.data.datasets import open_dataset
    from vlops.data.kinds import count
    from vlops.data.storage import to_plain

    project = current_project(context)
    dataset, checks = open_dataset(project, ref), []
    if report:
        from vlops.data.contracts import report_on

        checks = [finding.summary() for finding in report_on(project, dataset, report)]
    if records:
        for record in dataset.stream():
            print(json.dumps(to_plain(record), ensure_ascii=False))
        return
    counts = count(dataset.records())
    show(
        as_json,
        {"dataset": dataset.ref, "digest": dataset.digest, **counts, "checks": checks},
        f"{dataset.ref}  {dataset.digest}",
        *data_output.describe_counts(counts),
        *data_output.describe_checks(checks),
    )


@data.command()
def diff(context: typer.Context, before: str, after: str, as_json: Json = False) -> None:
    """Say which records were added, corrected or removed between two versions."""
    from vlops.data.changes import compare
    from vlops.data.datasets import open_dataset
    from vlops.data.storage import to_plain

    project = current_project(context)
    changes = compare(*(open_dataset(project, ref).stream() for ref in (before, after)))
    result: dict[str, Any] = {
        "added": [to_plain(record) for record in changes.added],
        "corrected": [{"before": to_plain(a), "after": to_plain(b)} for a, b in changes.corrected],
        "removed": [to_plain(record) for record in changes.removed],
        "unchanged": changes.unchanged,
    }
    show(as_json, result, *data_output.describe_changes(**result))


def _reading(
    images: Path | None,
    format: str | None,
    columns: str,
    values: list[str] | None,
    split_lists: list[Path] | None,
    encoding: str,
) -> dict[str, Any]:
    if wrong := [value for value in values or () if "=" not in value]:
        raise UsageError(f"--set takes FIELD=VALUE, such as split=test, and not {wrong[0]!r}.")
    return {
        "images": images,
        "format": format,
        "columns": [column.strip() for column in columns.split(",") if column.strip()],
        "values": dict(value.split("=", 1) for value in values or ()),
        "split_lists": split_lists or (),
        "encoding": encoding,
    }


def _spare(files: list[Path], *outputs: Path | None) -> None:
    for output in filter(None, outputs):
        if output.is_dir() or output.resolve() in map(Path.resolve, files):
            raise UsageError(f"{output} would be overwritten. Name a new file.")
