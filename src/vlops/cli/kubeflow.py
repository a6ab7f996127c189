"""Commands for the Kubeflow pipeline, and those that its tasks call."""

from pathlib import Path
from typing import Annotated

import typer

from vlops.cli.common import Json, current_project, show, table

commands = typer.Typer()
pipeline = typer.Typer(help="The Kubeflow pipeline.", no_args_is_help=True)
commands.add_typer(pipeline, name="pipeline")


@pipeline.command("compile")
def compile_pipeline(
    context: typer.Context,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE")],
    image: Annotated[str | None, typer.Option(help="The image that the tasks run in.")] = None,
    as_json: Json = False,
) -> None:
    """Write the retraining pipeline as Kubeflow's IR."""
    from vlops.orchestration import kubeflow

    overrides = {"image": image} if image else {}
    stages = kubeflow.compile_pipeline(current_project(context), output, overrides=overrides)
    show(as_json, {"file": output, "stages": stages}, f"Wrote {output}, with {len(stages)} stages.")


@pipeline.command()
def schedule(
    context: typer.Context,
    cron: Annotated[str, typer.Argument(help="Five fields, as in '0 2 * * *', or `off`.")],
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    as_json: Json = False,
) -> None:
    """Retrain on the newest data at set times, with today's settings."""
    from vlops.orchestration import schedules
    from vlops.orchestration.server import Server

    server = Server(current_project(context))
    if cron == "off":
        removed = schedules.unschedule(server, model)
        names = ", ".join(one.name for one in removed)
        missing = "There was no such schedule. `vlops pipeline status` lists them."
        show(as_json, {"removed": removed}, f"Removed: {names}." if names else missing)
        return
    made, first = schedules.schedule(server, cron, model), schedules.next_time(cron)
    text = f"Scheduled: {made.name}. If the cluster keeps UTC, it starts at {first:%F %R} UTC."
    show(as_json, vars(made) | {"next": first}, text)


@pipeline.command()
def status(
    context: typer.Context,
    last: Annotated[int, typer.Option(min=1, help="How many runs to show.")] = 10,
    as_json: Json = False,
) -> None:
    """Show the schedules, the latest runs, and why any of those failed."""
    from vlops.orchestration.cluster_runs import recent_runs
    from vlops.orchestration.schedules import Schedule
    from vlops.orchestration.server import Server

    server = Server(current_project(context))
    schedules, runs = list(map(Schedule.of, server.schedules())), recent_runs(server, last)
    rows = [(run.id, f"{run.created:%F %R}", run.state, run.name) for run in runs]
    show(
        as_json,
        {"schedules": schedules, "runs": runs},
        *(f"Schedule {one.name!r}, {one.status}: {one.cron} (seconds first)" for one in schedules),
        table(("run", "created (UTC)", "state", "name"), rows) if runs else "No runs yet.",
        *("\n  ".join([f"\n{run.link}", *run.failures]) for run in runs if run.state == "FAILED"),
    )


@pipeline.command()
def fetch(context: typer.Context, run: str, as_json: Json = False) -> None:
    """Wait for a run, and take over its dvc.lock and outputs, so that nothing reruns here."""
    from vlops.orchestration.cluster_runs import follow
    from vlops.orchestration.server import Server

    stages = follow(Server(current_project(context)), run)
    show(as_json, {"stages": stages}, table(("stage", "outcome"), stages.items()))


@commands.command(hidden=True)
def start_task(
    run: str, remote: str, snapshot: str, newest_data: bool = False, changes: str = ""
) -> None:
    """Print the key of the snapshot that a run is to work on."""
    from vlops.orchestration.tasks import start_run

    show(True, start_run(run, remote, snapshot, newest_data, changes))


@commands.command(hidden=True)
def task(stage: str, run: str, remote: str, snapshot: str, compute: bool = True) -> None:
    """Run one stage from an empty folder."""
    from vlops.orchestration.tasks import run_task

    show(True, run_task(stage, run, remote, snapshot, compute))


@commands.command(hidden=True)
def share_task(stage: str, run: str, remote: str, snapshot: str, share: str) -> None:
    """Extract a share of the features, such as 2/4."""
    from vlops.orchestration.tasks import run_share

    run_share(stage, run, remote, snapshot, share)
    show(True, share)


@commands.command(hidden=True)
def trainer_task(stage: str, run: str, remote: str, snapshot: str, job: str) -> None:
    """Run one stage as a TrainJob."""
    from vlops.orchestration.tasks import run_on_nodes

    show(True, run_on_nodes(stage, run, remote, snapshot, job))


@commands.command(hidden=True)
def node_task(stage: str, run: str, remote: str, snapshot: str, job: str) -> None:
    """Be one node of a TrainJob."""
    from vlops.orchestration.tasks import run_node

    run_node(stage, run, remote, snapshot, job)


@commands.command(hidden=True)
def release_task(ref: str, env: str, remote: str, snapshot: str) -> None:
    """Gate and promote from an empty folder."""
    from vlops.orchestration.snapshots import opened_snapshot
    from vlops.release.promotion import promote_unattended

    with opened_snapshot(remote, snapshot) as project:
        show(True, promote_unattended(project, ref, env))
