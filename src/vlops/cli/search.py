"""Commands that index images and captions, and search them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from vlops.cli.common import Json, current_project, show
from vlops.core.errors import RefusedError, UsageError

if TYPE_CHECKING:
    from vlops.search.indexing import Indexing
    from vlops.search.queries import Results

commands = typer.Typer()

NAMES_SHOWN = 3


@commands.command()
def index(
    context: typer.Context,
    ref: Annotated[str, typer.Argument(metavar="NAME[@N]", help="The version that encodes.")],
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A dataset, or a folder of photos.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the whole index as Parquet.")
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Take DATA out of the index, or delete the index.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Add a dataset or folder to a version's index, or catch up with its changes."""
    from vlops.search.exporting import export_index
    from vlops.search.indexing import remove_index, update_index

    project = current_project(context)
    if (remove and export) or (data is None and not remove and not export):
        raise UsageError("Give a dataset or folder to index, and at most --export or --remove.")
    if remove:
        left = remove_index(project, ref, data)
        state = f"covers {', '.join(left['sources'])}" if left["sources"] else "is deleted"
        show(as_json, left, f"The index of {left['version']} {state}.")
        return
    done = None if data is None else update_index(project, ref, data)
    result, lines = (vars(done), [*describe_indexing(done)]) if done else ({}, [])
    if export:
        result = result | export_index(project, done.version if done else ref, export)
        lines.append(f"Wrote {result['rows']:,} embeddings by {result['version']} to {export}.")
    show(as_json, result, *lines)
    if done and done.skipped:
        raise RefusedError(f"Skipped {len(done.skipped):,}, as listed. The rest is indexed.")


@commands.command()
def search(
    context: typer.Context,
    ref: Annotated[
        str, typer.Argument(metavar="NAME[@N]", help="By default the newest that has an index.")
    ],
    text: Annotated[str | None, typer.Option(help="Find images of this.")] = None,
    image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Find captions, or else similar images.")
    ] = None,
    similar: Annotated[
        bool, typer.Option("--similar", help="Find similar images even if there are captions.")
    ] = False,
    top: Annotated[int, typer.Option(help="How many results.")] = 10,
    as_json: Json = False,
) -> None:
    """Search a version's index by text or by image."""
    from vlops.search import queries

    results = queries.search(current_project(context), ref, text, image, top, similar)
    show(as_json, results, *describe_results(results))
    if results.stale:
        warning = f"Left out, as changed or gone: {_some(results.stale)}. Run `vlops index` again."
        typer.echo(warning, err=True)
    for note in results.notes:
        typer.echo(note, err=True)


def describe_indexing(done: Indexing) -> Iterator[str]:
    yield from (f"Skipped {name}: {why}" for name, why in done.skipped.items())
    if suffixes := Counter(Path(name).suffix.lower() or "no extension" for name in done.ignored):
        counts = ", ".join(f"{suffix} ({count:,})" for suffix, count in suffixes.most_common())
        yield f"Not taken for images: {counts}. --json names them."
    yield (
        f"Encoded {done.encoded:,} and dropped {done.dropped:,}. The index of {done.version} has "
        f"{done.images:,} images and {done.captions:,} captions, from {', '.join(done.sources)}."
    )


def describe_results(results: Results) -> Iterator[RenderableType]:
    # Not a table, which would fold the long paths that are there to be copied.
    for hit in results.hits:
        places = _some([*hit.files, *hit.records])
        title = hit.caption or hit.name
        yield f"{hit.score:6.3f}  " + (f"{title}  ({places})" if title else places)
    sources = (
        f"{name} as of {time[:16].replace('T', ' ')} UTC" if time else f"a part of {name}"
        for name, time in results.sources.items()
    )
    yield f"{len(results.hits):,} found by {results.version} in {', '.join(sources)}."


def _some(names: Sequence[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
