"""S3 and PostgreSQL on loopback, as fixtures."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from support import require


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(find, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@contextmanager
def serving(command, is_ready, **options):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(log.read().decode()[-3000:])
                time.sleep(0.2)
            yield
        finally:
            process.terminate()
            process.wait()


@pytest.fixture(scope="session")
def s3_server():
    import botocore.session
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    # Otherwise each of the many clients parses S3's description again.
    with patch.object(botocore.session, "create_loader", cache(botocore.session.create_loader)):
        yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def empty_bucket(s3_server, tmp_path, monkeypatch):
    """The name of a new bucket. Every S3 client is pointed at the stand-in."""
    import fsspec

    variables = {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    fsspec.filesystem("s3", endpoint_url=s3_server).mkdir(name := uuid.uuid4().hex)
    return name


@pytest.fixture(scope="session")
def postgres_server():
    debian = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
    initdb = shutil.which("initdb", path=os.pathsep.join([*debian, os.environ["PATH"]]))
    programs, port = Path(require(initdb, "PostgreSQL")).parent, str(free_port())
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder}
        arguments = ["--username=vlops", "--auth=trust", "--encoding=UTF8", "--no-sync", "data"]
        subprocess.run([initdb, *arguments], check=True, capture_output=True, **options)
        address = ["-h", "127.0.0.1", "-p", port]
        command = [programs / "postgres", "-D", "data", "-F", "-k", "", *address]
        probe = [programs / "pg_isready", "-q", *address]
        with serving(command, lambda: subprocess.call(probe) == 0, **options):
            yield f"postgresql://vlops@127.0.0.1:{port}"


@pytest.fixture
def empty_database(postgres_server):
    """The URL of a new database."""
    import psycopg

    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {(name := f'db_{uuid.uuid4().hex}')}")
    return f"{postgres_server}/{name}"


@pytest.fixture
def shared(project, empty_bucket, empty_database, s3_server, monkeypatch):
    """A new project with its remote on S3 and its ledger on PostgreSQL."""
    config = project.root / ".dvc/config"
    remote = f"s3://{empty_bucket}/shop\n    endpointurl = {s3_server}"
    config.write_text(config.read_text().replace("../.vlops/remote", remote))
    monkeypatch.setenv("VLOPS_LEDGER", empty_database)
    return project
