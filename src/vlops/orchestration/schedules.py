"""Recurring runs, which train on the newest data with the settings that they were made with."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from cronsim import CronSim, CronSimError

from vlops.core.errors import UsageError
from vlops.data.sharing import require_newest_data, share_data
from vlops.orchestration.params import chosen_models
from vlops.orchestration.plans import make_plans
from vlops.orchestration.server import Server

# Numbers, and names such as MON. Kubeflow has no L, W or #.
FIELD = re.compile(r"([\d*,/-]|[a-z]{3})+", re.IGNORECASE)


@dataclass(frozen=True)
class Schedule:
    name: str
    # As Kubeflow has it, with the seconds first.
    cron: str | None
    status: str

    @classmethod
    def of(cls, recurring: Any) -> Self:
        by_cron = recurring.trigger.cron_schedule
        return cls(recurring.display_name, by_cron and by_cron.cron, recurring.status)


def kubeflow_cron(cron: str) -> str:
    """Kubeflow reads the first field as seconds, so to it `0 2 * * *` means every hour."""
    fields = cron.split()
    try:
        if len(fields) != 5 or not all(map(FIELD.fullmatch, fields)):
            raise CronSimError("It takes a minute, an hour, a day, a month and a day of the week")
        weekdays = CronSim(cron, datetime.now(UTC)).weekdays
    except CronSimError as error:
        raise UsageError(
            f"{cron!r} is not a cron schedule. {error}. For 02:00 each day, give '0 2 * * *'."
        ) from None
    if "7" in fields[4] and not fields[4].startswith("*"):  # Kubeflow's Sunday is only 0.
        fields[4] = ",".join(sorted({str(day % 7) for day in weekdays if isinstance(day, int)}))
    return " ".join(["0", *fields])


def next_time(cron: str) -> datetime:
    return next(CronSim(cron, datetime.now(UTC)))


def schedule(server: Server, cron: str, model: str | None = None) -> Schedule:
    """Retrain one model or all at these times, in place of their earlier schedule."""
    project, expression = server.project, kubeflow_cron(cron)
    models = chosen_models(project, model, {})
    for name, settings in models.items():
        make_plans(project, name, settings)  # Wrong settings are refused now, not at night.
    require_newest_data(project)
    share_data(project)
    made = server.client.create_recurring_run(
        job_name=_name(model),
        cron_expression=expression,
        params={"newest_data": True},
        max_concurrency=1,
        no_catchup=True,
        **server.upload([f"register@{name}" for name in models]),
    )
    unschedule(server, model, keep=made.recurring_run_id)
    return Schedule.of(made)


def unschedule(server: Server, model: str | None = None, keep: str | None = None) -> list[Schedule]:
    same = (one for one in server.schedules() if one.display_name == _name(model))
    removed = [one for one in same if one.recurring_run_id != keep]
    for one in removed:
        server.client.delete_recurring_run(one.recurring_run_id)
    return list(map(Schedule.of, removed))


def _name(model: str | None) -> str:
    return f"retrain {model}" if model else "retrain"
