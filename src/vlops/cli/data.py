"""`vlops data`: checking, adding and listing datasets."""

from pathlib import Path
from typing import Annotated

import typer

from vlops.cli.common import Json, current_project, show, table
from vlops.core.errors import RefusedError

commands = typer.Typer()
data = typer.Typer(no_args_is_help=True, help="Check, add and list datasets.")
commands.add_typer(data, name="data")

Images = Annotated[Path | None, typer.Option(help="The images' folder, if not beside the file.")]
Format = Annotated[str | None, typer.Option(help="The file's format, if it is not recognised.")]


@data.command()
def check(file: Path, images: Images = None, format: Format = None, as_json: Json = False) -> None:
    """Check a file and its images without storing anything. Needs no project."""
    from vlops.data.importing import read_delivery
    from vlops.data.shards import ImageStore

    delivery = read_delivery(file, images, format, ImageStore(None))
    result = {"accepted": len(delivery.records), "rejected": delivery.rejected}
    show(as_json, result, f"{len(delivery.records)} records accepted.", *delivery.rejected)
    if delivery.rejected:
        raise RefusedError(f"{len(delivery.rejected)} records were rejected.")


@data.command()
def add(
    context: typer.Context,
    name: str,
    file: Path,
    images: Images = None,
    format: Format = None,
    replace: Annotated[bool, typer.Option(help="Drop the records that are not in FILE.")] = False,
    skip_rejected: Annotated[bool, typer.Option(help="Import the records that are good.")] = False,
    repair_splits: Annotated[bool, typer.Option(help="Move records whose splits leak.")] = False,
    as_json: Json = False,
) -> None:
    """Add a file's records to a dataset, as a new version."""
    from vlops.data.importing import add_dataset

    project = current_project(context)
    added = add_dataset(project, name, file, images, format, replace, skip_rejected, repair_splits)
    show(
        as_json,
        vars(added) | {"dataset": added.dataset.ref},
        f"{added.dataset.ref}: {added.accepted} records accepted, "
        f"{added.already_present} already present, {len(added.rejected)} rejected.",
    )


@data.command("list")
def list_datasets(context: typer.Context, as_json: Json = False) -> None:
    """List every version of every dataset."""
    from vlops.data.datasets import dataset_names, versions

    project = current_project(context)
    every = [dataset for name in dataset_names(project) for dataset in versions(project, name)]
    show(
        as_json,
        [{"dataset": d.ref, "digest": d.digest, **d.counts} for d in every],
        table(
            ("dataset", "records", "images", "digest"),
            ((d.ref, d.counts["records"], d.counts["images"], d.digest[:12]) for d in every),
        ),
    )
