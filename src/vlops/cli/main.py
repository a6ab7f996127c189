"""The `vlops` command. Commands import the library when they run, so that `--help` is quick."""

import atexit
import gc
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from vlops import __version__
from vlops.cli import audit, data, demo, kubeflow, ledger, models, pipeline, release, search, study
from vlops.core.errors import VlopsError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
PANELS = {
    "Train": (demo, pipeline, data, kubeflow),
    "Ask and score": (models, study, search),
    "Release": (release,),
    "Account and erase": (audit, ledger),
}
for panel, modules in PANELS.items():
    for commands in (module.commands for module in modules):
        app.add_typer(commands)
        for entry in (*commands.registered_commands, *commands.registered_groups):
            entry.rich_help_panel = panel


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    folder: Annotated[
        Path, typer.Option("-C", metavar="DIR", exists=True, help="The project to work in.")
    ] = Path(),
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """From labelled images and text to a vision-language model that answers from Triton."""
    context.obj = folder


def _skip_last_collection() -> None:
    # Torch's kernel compiler would print a page of leaks if its objects were left.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Libraries and records stay alive by the million, and Python would search them for cycles
    # again and again, and once more at exit. That is a third of the time that imports take.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    # Where Jupyter has installed it, jsonschema spends a second on this parser, which nothing uses.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    log = logging.getLogger("vlops")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Unwind as for Ctrl-C, so that drafts are removed and servers stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="vlops")
    except VlopsError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        names_one_file = error.filename and not error.filename2
        sys.exit(f"Error: {f'{error.filename}: {error.strerror}' if names_one_file else error}")
    except Exception as error:
        # botocore is optional, so its errors are known by name.
        if not type(error).__module__.startswith("botocore"):
            raise
        sys.exit(f"Error: S3: {error}. Check the AWS_* variables, and `dvc remote list`.")
