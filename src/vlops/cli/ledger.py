"""Commands that look after the ledger."""

import typer

from vlops.cli.common import Json, current_project, show

commands = typer.Typer()
ledger = typer.Typer(help="Look after the ledger.", no_args_is_help=True)
commands.add_typer(ledger, name="ledger")


@ledger.command()
def move(context: typer.Context, as_json: Json = False) -> None:
    """Move the project's SQLite ledger to the database at $VLOPS_LEDGER."""
    from vlops.ledger.moving import move_ledger

    head = move_ledger(current_project(context))
    text = f"The {head.number} entries are at $VLOPS_LEDGER, which everyone must set from now on."
    show(as_json, {"entries": head.number, "head": head.digest}, text)
