"""A replica behind a service's name, over TLS, with its models on S3."""

import shutil
import subprocess

from release.bundles import MODEL, register
from release.shops import configure
from release.traffic import answering
from support import require

from vlops.release.embedded import running_triton
from vlops.release.promotion import promote
from vlops.release.rollback import rollback
from vlops.serving.client import Client


def test_promotion_and_rollback(shop, s3_server, empty_bucket, monkeypatch):
    openssl = require(shutil.which("openssl"), "openssl")
    arguments = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=triton"
    arguments += " -addext subjectAltName=DNS:triton"
    subprocess.run([openssl, *arguments.split()], cwd=shop.root, check=True, capture_output=True)
    monkeypatch.setenv("PROD_KEY", "a-key")
    tls = {"ca": "cert.pem", "certificate": "cert.pem", "key": "key.pem", "server_name": "triton"}
    repository = f"s3://{s3_server}/{empty_bucket}/models"
    prod = {"repository": repository, "tls": tls, "key_variable": "PROD_KEY"}
    configure(shop, prod=prod | {"service": "127.0.0.1:1"})
    old, new = register(shop), register(shop)

    with running_triton(shop, "prod", free_ports=True) as server:
        address = f"127.0.0.1:{server.ports.grpc}"
        configure(shop, prod=prod | {"service": address})
        assert not Client(address).is_up()
        promote(shop, old, "prod", waiver="a drill")
        promote(shop, new, "prod", waiver="a drill")
        assert answering(shop, "prod") == [new]
        rollback(shop, MODEL, "prod")
        assert answering(shop, "prod") == [old]
    with running_triton(shop, "prod", free_ports=True) as server:
        configure(shop, prod=prod | {"service": f"127.0.0.1:{server.ports.grpc}"})
        assert answering(shop, "prod") == [old]
