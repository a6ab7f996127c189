"""The ledger: one table of entries, each of which seals the one before it."""

import getpass
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sql
from filelock import FileLock

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.core.files import digest_of
from vlops.core.project import Project

SCHEMA_REVISION = "1"
WRITE_LOCK = 0x766C6F7073  # "vlops", as the key of PostgreSQL's advisory lock.
OWN_FILE, MOVED_FILE = "ledger.db", "ledger.moved.db"

ENTRIES = sql.table(
    "entries",
    *map(sql.column, ("number", "time", "actor", "kind", "subject", "body", "previous", "digest")),
)


@dataclass(frozen=True)
class Entry:
    number: int
    time: str
    actor: str
    kind: str
    # What the entry is about, by the name that it is looked up under: a model or a dataset.
    subject: str
    # The body as it is stored. A version's is long, so it is parsed only when it is wanted.
    text: str
    previous: str
    digest: str = ""

    @cached_property
    def body(self) -> dict[str, Any]:
        return json.loads(self.text)

    @property
    def head(self) -> str:
        """Stands for the whole ledger up to here."""
        return f"{self.number}:{self.digest}"

    def sealed(self) -> Self:
        """The entry with the digest of all its other fields."""
        return replace(self, digest=digest_of(astuple(self)[:-1]))


def ledger_url(project: Project) -> str:
    """The database at $VLOPS_LEDGER, or else the project's own SQLite file."""
    if url := os.environ.get("VLOPS_LEDGER"):
        return url
    if (project.state / MOVED_FILE).exists():
        raise UsageError("This project's ledger has been moved. Set $VLOPS_LEDGER to its URL.")
    return f"sqlite:///{project.state / OWN_FILE}"


class Ledger:
    """For one thread at a time. Processes and threads with a Ledger each may share a database."""

    def __init__(self, url: str) -> None:
        patience = {"timeout": 60} if url.startswith("sqlite") else {}
        try:
            self._engine = sql.create_engine(url, connect_args=patience, poolclass=sql.NullPool)
        except (sql.exc.ArgumentError, ImportError) as error:
            raise VlopsError(
                f"The ledger's URL cannot be used: {error}. It should look like sqlite:///PATH, or "
                "postgresql+psycopg://HOST/NAME with vlops's `postgres` extra installed."
            ) from None
        self._transaction: sql.Connection | None = None
        if self._revision() != SCHEMA_REVISION:
            self._migrate()

    @classmethod
    def of(cls, project: Project) -> Self:
        project.state.mkdir(exist_ok=True)
        return cls(ledger_url(project))

    @property
    def id(self) -> str:
        """What a remote or an environment remembers, to refuse any other ledger."""
        return str(self.entries("ledger")[0].body["id"])

    def entries(self, kind: str | None = None, subject: str | None = None) -> list[Entry]:
        """The matching entries, oldest first."""
        query = sql.select(ENTRIES).order_by(ENTRIES.c.number)
        if kind is not None:
            query = query.where(ENTRIES.c.kind == kind)
        if subject is not None:
            query = query.where(ENTRIES.c.subject == subject)
        with self._connection() as connection:
            return [Entry(*row) for row in connection.execute(query)]

    def append(self, kind: str, subject: str, body: dict[str, Any]) -> Entry:
        with self.locked(), self._connection() as connection:
            newest = sql.select(ENTRIES).order_by(ENTRIES.c.number.desc()).limit(1)
            head = connection.execute(newest).first()
            entry = Entry(
                number=head.number + 1 if head else 1,
                time=datetime.now(UTC).isoformat(timespec="milliseconds"),
                actor=os.environ.get("VLOPS_ACTOR") or getpass.getuser(),
                kind=kind,
                subject=subject,
                text=json.dumps(body, allow_nan=False),
                previous=head.digest if head else "",
            ).sealed()
            connection.execute(sql.insert(ENTRIES).values(astuple(entry)))
        return entry

    def take_over(self, source: Ledger) -> None:
        """Become the same ledger as `source`, row for row. This one must be unused, or be it."""
        with self.locked(), self._connection() as connection:
            rows, own = source._rows(), self._rows()
            if own[: len(rows)] == rows:
                return
            if len(own) > 1 and own != rows[: len(own)]:
                raise RefusedError(
                    f"The ledger at {self._engine.url} has entries of its own. Use a new database."
                )
            connection.execute(sql.delete(ENTRIES))
            connection.execute(sql.insert(ENTRIES), rows)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold off other writers, so that what is read here still holds when it is appended to."""
        if self._transaction is not None:
            yield
            return
        with self._connection() as connection, connection.begin():
            if self._engine.name == "sqlite":
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(WRITE_LOCK)))
            self._transaction = connection
            try:
                yield
            finally:
                self._transaction = None

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """A lock for long work, shared by all who use this ledger. It ends with its process."""
        key = zlib.crc32(name.encode())
        if self._engine.name == "sqlite":
            with FileLock(f"{self._engine.url.database}.{key}.lock"):
                yield
            return
        with self._connection() as connection:
            connection.execute(sql.select(sql.func.pg_advisory_lock(key)))
            connection.commit()
            yield

    @contextmanager
    def _connection(self) -> Iterator[sql.Connection]:
        if self._transaction is not None:
            yield self._transaction
            return
        try:
            with self._engine.connect() as connection:
                yield connection
        except sql.exc.DatabaseError as error:
            raise VlopsError(f"The ledger at {self._engine.url} failed: {error.orig}") from None

    def _rows(self) -> list[dict[str, Any]]:
        with self._connection() as connection:
            rows = connection.execute(sql.select(ENTRIES).order_by(ENTRIES.c.number))
            return [dict(row) for row in rows.mappings()]

    def _revision(self) -> str | None:
        with self._connection() as connection:
            if not sql.inspect(connection).has_table("alembic_version"):
                return None
            return connection.scalar(sql.text("SELECT version_num FROM alembic_version"))

    def _migrate(self) -> None:
        from alembic import command, config, util  # Slow to import and seldom needed.

        with self.locked():
            settings = config.Config(attributes={"connection": self._transaction})
            location = str(Path(__file__).with_name("migrations"))
            settings.set_main_option("script_location", location.replace("%", "%%"))
            try:
                command.upgrade(settings, SCHEMA_REVISION)
            except util.CommandError:
                raise VlopsError(
                    f"The ledger at {self._engine.url} is from a newer vlops. Upgrade vlops."
                ) from None
            if not self.entries("ledger"):
                self.append("ledger", "", {"id": uuid.uuid4().hex})
