"""The `vlops` command. Commands import the library when they run, so that `--help` is quick."""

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
for module in (demo, pipeline, kubeflow, data, models, study, search, release, audit, ledger):
    app.add_typer(module.commands)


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


def main() -> None:
    log = logging.getLogger("vlops")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Unwind as for Ctrl-C, so that drafts are removed and servers stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="vlops")
    except (VlopsError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, VlopsError) else 1)
    except Exception as error:
        # botocore is optional, so its errors are known by name.
        if not type(error).__module__.startswith("botocore"):
            raise
        sys.exit(f"Error: S3: {error}. Check the AWS_* variables, and `dvc remote list`.")
