"""Commands that answer an auditor's questions."""

import re
from typing import Any

import typer
from rich.tree import Tree

from vlops.cli.common import Json, current_project, show
from vlops.cli.models import Ref

commands = typer.Typer()
audit = typer.Typer(help="Trace versions back to their data and code.", no_args_is_help=True)
commands.add_typer(audit, name="audit")


@audit.command()
def model(context: typer.Context, ref: Ref, as_json: Json = False) -> None:
    """Show the data, settings and code that made a version, and its gates and releases."""
    from vlops.audit.lineage import lineage

    facts = lineage(current_project(context), ref)
    show(as_json, facts, describe_lineage(facts))


def describe_lineage(facts: dict[str, Any]) -> Tree:
    tree = Tree(facts["version"])
    _grow(tree, {name: value for name, value in facts.items() if name != "version"})
    return tree


def _grow(tree: Tree, facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if value in (None, [], {}):
            continue
        if isinstance(value, list):
            branch = tree.add(name)
            for item in value:
                branch.add(item)
        elif not isinstance(value, dict):
            tree.add(f"{name}: {_brief(value)}")
        elif any(isinstance(part, dict | list) for part in value.values()):
            _grow(tree.add(name), value)
        else:
            tree.add(f"{name}: " + ", ".join(f"{k} {_brief(v)}" for k, v in value.items()))


def _brief(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,}\b", r"\1", text)
