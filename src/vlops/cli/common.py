"""What every command shares: the project, `--json`, and the way results are printed."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from itertools import zip_longest
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.table import Table

from vlops.core.project import Project

LONGEST_WORD = 32

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Ref = Annotated[str, typer.Argument(metavar="NAME[@N]", help="A version; by default the newest.")]


def current_project(context: typer.Context) -> Project:
    """The project that `-C` names, or the one around the working folder."""
    return Project.find(context.obj)


def show(as_json: bool, result: Any, *for_people: RenderableType) -> None:
    """Print a result to standard output. Users' text is never read as markup."""
    if as_json:
        print(json.dumps(result, indent=2, ensure_ascii=False, default=_plain))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    for part in for_people:
        if isinstance(part, str):
            console.print(part, soft_wrap=True)
            continue
        with console.capture() as padded:
            console.print(part, crop=False)
        print("\n".join(line.rstrip(" ") for line in padded.get().split("\n")), end="", flush=True)


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    """One that is too wide is folded between words."""
    result, cells = Table(box=None, pad_edge=False), [list(map(str, row)) for row in rows]
    for column in zip_longest(header, *cells, fillvalue=""):
        longest = max(map(len, " ".join(column).split()), default=0)
        result.add_column(column[0], overflow="fold", min_width=min(longest, LONGEST_WORD))
    for row in cells:
        result.add_row(*row)
    return result


def _plain(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)
