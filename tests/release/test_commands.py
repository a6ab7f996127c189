import json
import subprocess
import sys

from release.bundles import MODEL, question, register
from support import vlops, vlops_json

from vlops.release.environments import connect


def test_from_the_gate_to_a_rollback(shop):
    def run(*args, **options):
        return vlops("-C", shop.root, *args, **options)

    first, second = register(shop), register(shop)
    assert "Nothing is live" in run("status").stdout
    assert "has not been gated" in run("promote", first, expect=3).stderr
    assert f"{first} for local: pass" in run("gate", first).stdout

    command = [sys.executable, "-m", "vlops", "-C", shop.root, "serve", "--free-ports", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            addresses = json.loads("".join(iter(serve.stdout.readline, "}\n")) + "}")
            assert run("promote", first).stdout == f"{first} is live in local.\n"
            client = connect(shop)
            assert client.address == addresses["grpc"]
            assert client.ask(MODEL, question())["version"] == first
            run("promote", second, "--waive", "a drill")
            assert client.ask(MODEL, question())["version"] == second
            assert vlops_json("-C", shop.root, "rollback", MODEL)["after"]["live"] == 1
            assert client.ask(MODEL, question())["version"] == first
            [local] = vlops_json("-C", shop.root, "status")["environments"]
            assert [(v["version"], v["requests"]) for v in local["models"][0]["versions"]] == [
                (first, 2)
            ]
        finally:
            serve.terminate()
    assert serve.returncode == 0
    assert not client.is_up()
    stopped = run("status").stdout
    assert f"{first}  live" in stopped and f"Barred: {second}" in stopped
