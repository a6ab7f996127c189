"""What every command shares: the project, `--json`, and the way results are printed."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.table import Table

from vlops.core.project import Project

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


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
        console.print(part, soft_wrap=isinstance(part, str))


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for title in header:
        result.add_column(title, overflow="fold")
    for row in rows:
        result.add_row(*map(str, row))
    return result


def _plain(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)
