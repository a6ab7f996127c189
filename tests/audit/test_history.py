import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from support import vlops

from vlops import api
from vlops.audit.history import served_periods
from vlops.ledger.chain import Entry


def at(hour):
    return f"2026-01-01T{hour:02}:00:00.000+00:00"


def entry(hour, live, canary=None, until=None, held=()):
    trial = canary and {"version": canary, "until": datetime.fromisoformat(at(until)).timestamp()}
    state = {"live": live, "canary": trial, "held": dict(enumerate(held))}
    text = json.dumps({"environment": "prod", "state": state})
    return Entry(hour, at(hour), "ann", "release", "shop", text, "")


def test_canaries_holds_and_rollbacks_give_the_right_periods():
    entries = [
        entry(1, live=1),
        entry(2, live=1, canary=2, until=4),
        entry(3, live=1, canary=2, until=6),
        entry(5, live=2, held=[1]),
        entry(6, live=2, canary=3, until=7),  # Nobody ends this one.
        entry(9, live=1),
    ]
    assert [(p.version, p.role, p.start, p.end) for p in served_periods(entries)] == [
        ("shop@1", "live", at(1), at(5)),
        ("shop@2", "canary", at(2), at(5)),
        ("shop@2", "live", at(5), at(9)),
        ("shop@1", "held", at(5), at(6)),
        ("shop@3", "canary", at(6), at(7)),
        ("shop@1", "live", at(9), None),
    ]


def test_what_was_live_at_a_time_in_any_zone(shop):
    first, second = api.read_log(shop, "shop", "local")
    assert "waiver: <script>" in second.summary
    in_tokyo = datetime.fromisoformat(first.time).astimezone(timezone(timedelta(hours=9)))
    times = {"2020-01-01": [], in_tokyo.isoformat(): ["shop@1"], second.time[:23]: ["shop@2"]}
    for time, expected in (*times.items(), (datetime.now(UTC), ["shop@2"])):
        assert [period.version for period in api.served_at(shop, time)] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["3/4/26"], "not a time"),
        (["2026-01-01", "shpo"], "'shop'"),
        (["2026-01-01", None, "x"], "local"),
    ],
)
def test_a_wrong_time_or_name_is_not_answered_with_nothing(shop, arguments, message):
    with pytest.raises(api.UsageError, match=message):
        api.served_at(shop, *arguments)


def test_the_log_names_every_entry(shop):
    lines = vlops("-C", shop.root, "audit", "log").stdout
    assert "photos@2 added, with 5 records" in lines
    assert "shop@2 registered, from shop@1" in lines
