import json
import socket
import subprocess
import urllib.error
import urllib.request
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from release.bundles import COLOURS, MODEL, QUESTION, picture, question, register
from release.shops import configure, new_shop
from support import require, vlops

from vlops.core.errors import RefusedError, VlopsError
from vlops.monitoring.status import read_status
from vlops.release.embedded import running_triton
from vlops.release.environments import connect
from vlops.release.gate import run_gate
from vlops.release.install import has_gpu
from vlops.release.prometheus import read_samples
from vlops.release.promotion import promote
from vlops.serving.client import Client, curl_example
from vlops.serving.runtime import Request
from vlops.serving.triton.signals import make_bins


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = new_shop(tmp_path_factory)
    with running_triton(project, free_ports=True) as server:
        run_gate(project, register(project), "local")
        promote(project, MODEL, "local")
        yield server


@pytest.fixture
def client(server):
    with connect(server.deployment.project) as client:
        yield client


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
def test_a_plain_tritonclient_is_answered(server, protocol):
    port = server.ports.http if protocol is tritonclient.http else server.ports.grpc
    values = {"task": b"vqa", "image": picture("green"), "text": QUESTION.encode()}
    inputs = [
        protocol.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value], object))
        for name, value in values.items()
    ]
    with protocol.InferenceServerClient(f"127.0.0.1:{port}") as plain:
        answer = plain.infer(MODEL, inputs)
    assert json.loads(answer.as_numpy("result")[0])["answers"][0]["answer"] == "green"
    assert answer.as_numpy("version")[0] == b"colours@1"


def test_the_curl_example_works(server, tmp_path):
    require(subprocess.run(["which", "curl"], capture_output=True).stdout, "curl")
    (tmp_path / "photo.jpg").write_bytes(picture("blue"))
    command = curl_example(MODEL, "vqa", f"127.0.0.1:{server.ports.http}")
    output = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).stdout
    outputs = {tensor["name"]: tensor["data"][0] for tensor in json.loads(output)["outputs"]}
    assert json.loads(outputs["result"])["answers"][0]["answer"] == "blue"


def test_retrieval_takes_images_texts_or_both(client):
    result = client.ask(MODEL, Request("retrieval", [picture("red")], COLOURS))
    assert np.argmax(result["match"][0]) == 0
    assert client.ask(MODEL, Request("retrieval", texts=["blue"]))["text_embeddings"] == [[0, 0, 1]]
    assert len(client.ask(MODEL, Request("retrieval", [picture("red")]))["image_embeddings"]) == 1


def test_a_named_version_answers_or_refuses(client):
    assert client.ask(MODEL, question(), version=1)["version"] == "colours@1"
    with pytest.raises(RefusedError, match="These are: colours@1"):
        client.ask(MODEL, question(), version=2)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request(), "Name one: retrieval, vqa"),
        (Request("vqa"), "takes one image"),
        (Request("vqq", texts=["red"]), "Did you mean 'vqa'"),
        (Request("vqa", [b""], [QUESTION]), "Image 1"),
        (Request("retrieval", texts=[b"\xff"]), "UTF-8"),
        (Request("retrieval", texts=["red"] * 257), "Split this one"),
        (Request("vqa", [bytes(33 << 20)], [QUESTION]), "32 MiB"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, request_, message):
    with pytest.raises(RefusedError, match=message):
        client.ask(MODEL, request_)


def test_a_model_that_is_not_live_is_named(client):
    with pytest.raises(VlopsError, match="not live"):
        client.ask("absent", question())


def test_a_bad_image_fails_no_other_request_in_its_batch(server, client):
    def ask(number):
        image = picture(COLOURS[number % 3], number)
        request = Request("vqa", [image if number % 4 else image[:200]], [QUESTION])
        try:
            return client.ask(MODEL, request)["answers"][0]["answer"]
        except RefusedError:
            return None

    with ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(ask, range(400)))
    assert answers == [COLOURS[n % 3] if n % 4 else None for n in range(400)]
    [status] = read_status(server.deployment.project).environments[0].models[0].versions
    assert status.batch_size > 1
    assert status.errors["bad_request"] >= 100
    assert set(status.errors) == {"bad_request"}
    assert status.inferences >= 300


def test_no_request_reaches_a_metric_or_the_log(server, client):
    for request in (question(text="secret"), Request("secret", texts=["secret"])):
        try:
            client.ask(MODEL, request)
        except RefusedError:
            assert request.task == "secret"
    samples = read_samples(server.deployment)
    assert "vlops_confidence_count" in {sample.name for sample in samples}
    assert "secret" not in str(samples) + server.log.read_text()


def test_model_control_needs_the_key(server):
    with pytest.raises(VlopsError, match="key is wrong"):
        Client(f"127.0.0.1:{server.ports.grpc}", "guess").unload(MODEL)
    url = f"http://127.0.0.1:{server.ports.http}/v2/repository/models/{MODEL}/unload"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(url, b"{}")
    assert (server.deployment.folder / "server.json").stat().st_mode & 0o077 == 0


def test_a_second_server_is_refused(server):
    with (
        pytest.raises(VlopsError, match="already running"),
        running_triton(server.deployment.project),
    ):
        pass


def test_a_port_in_use_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        configure(project, local={"ports": {"http": port}})
        message = vlops("-C", project.root, "serve", expect=1).stderr
    assert f"port {port}" in message and "`ports.http`" in message


@pytest.mark.skipif(has_gpu(), reason="This is about a machine with no GPU.")
def test_a_missing_gpu_is_an_error(project):
    configure(project, local={"device": "cuda"})
    with pytest.raises(VlopsError, match="finds no GPU"), running_triton(project):
        pass


def test_a_change_from_the_commonest_answer_changes_bins():
    bins = make_bins([41] * 85 + [7] * 15)
    assert bins["shares"][bisect_left(bins["edges"], 7)] == 0.15
