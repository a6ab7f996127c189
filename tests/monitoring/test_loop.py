"""From drift to a new live version, with the real Triton, Prometheus and training."""

import json
import shutil
import subprocess

from release.bundles import COLOURS, MODEL, add_pictures, question, register
from release.shops import configure
from release.traffic import Traffic, answering, monitored_triton
from services import eventually
from support import require, vlops

from vlops.core.project import TEMPLATE
from vlops.ledger.chain import Ledger
from vlops.monitoring.status import read_status
from vlops.monitoring.watch import watch_once
from vlops.release.gate import run_gate
from vlops.release.prometheus import firing_alerts, query
from vlops.release.promotion import promote

DARK = 0.2
RECIPE = {
    "recipe": "albef",
    "size": "tiny",
    "tasks": ["vqa"],
    "vision": {"image_size": 32},
    "pretrain": {"steps": 0},
    "finetune": {"steps": 60, "batch_size": 16},
}


def test_the_alert_rules():
    promtool = require(shutil.which("promtool"), "promtool")
    subprocess.run(
        [promtool, "test", "rules", TEMPLATE / "infra/prometheus/rules_test.yml"], check=True
    )


def test_darker_photos_lead_to_a_new_live_version(shop):
    (shop.root / "params.yaml").write_text(json.dumps({"models": {MODEL: RECIPE}}))
    canary = {"shares": [0.5], "seconds": 1, "min_requests": 20, "max_slowdown": 100}
    configure(shop, local={"automatic": True, "canary": canary})
    # In the dark, this version takes everything for red.
    first = register(shop, tasks=["vqa"], bias=(1, 0, 0))
    run_gate(shop, first)

    with monitored_triton(shop) as server:
        deployment = server.deployment
        promote(shop, first)
        with Traffic([server], pause=0.005) as traffic:
            drift = eventually(lambda: query(deployment, "vlops:drift"))
            assert len(drift) == 5 and max(sample.value for sample in drift) < 0.3
            assert_the_dashboard_has_data(deployment)
            assert [decision.action for decision in watch_once(shop)] == ["none"]
            assert not query(deployment, 'max_over_time(ALERTS{alertstate="firing"}[5m])')

            traffic.make = lambda number: question(COLOURS[number % 3], 5000 + number, DARK)
            eventually(lambda: "brightness" in [a["signal"] for a in firing_alerts(deployment)])
            [decision] = watch_once(shop)
            assert decision.action == "ask for labels" and "brightness" in decision.reasons[0]
            assert "Alert VlopsDrift: colours 1 vqa" in vlops("-C", shop.root, "status").stdout

            add_pictures(shop, 45, first_seed=2000, light=DARK, split="train")
            add_pictures(shop, 45, first_seed=3000, light=DARK, split="test")
            add_pictures(shop, 30, first_seed=4000, split="train")
            # Drift took a flood of requests to measure. A trickle will do while the model trains.
            traffic.pause = 0.1
            [decision] = watch_once(shop)
            assert decision.action == "retrain", decision
            [result] = decision.versions
            assert result.verdict.outcome == "pass" and result.release, result
            assert answering(shop) == [result.version]
        assert not traffic.errors
        [status] = read_status(shop).environments[0].models[0].versions
        assert status.version == result.version and status.requests >= 20

    actions = [
        entry.body.get("action", entry.kind) for entry in Ledger.of(shop).entries(subject=MODEL)
    ]
    assert actions[-5:] == ["retrain", "version", "gate", "canary", "promote"]


def assert_the_dashboard_has_data(deployment):
    dashboard = json.loads((TEMPLATE / "infra/grafana/dashboard.json").read_text())
    variables = {"$environment": "local", "$model": MODEL, "$__rate_interval": "8s"}
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(expressions) > 10
    for expression in expressions:
        for name, value in variables.items():
            expression = expression.replace(name, value)
        numbers = [sample for sample in query(deployment, expression) if sample.value >= 0]
        assert numbers or "nv_gpu" in expression, expression
