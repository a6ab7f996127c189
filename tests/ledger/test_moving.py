import pytest
from support import vlops, vlops_json

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.ledger.chain import Ledger
from vlops.ledger.moving import move_ledger


def test_a_ledger_moves_whole_and_the_old_one_is_retired(project, empty_database, monkeypatch):
    for text in ("café ☕", "\0 it's"):
        Ledger.of(project).append("note", "shop", {"text": text, "number": 0.1})
    entries = Ledger.of(project).entries()
    with pytest.raises(UsageError, match="VLOPS_LEDGER"):
        move_ledger(project)

    monkeypatch.setenv("VLOPS_LEDGER", empty_database)
    assert vlops_json("-C", project.root, "ledger", "move")["head"] == entries[-1].digest
    later = Ledger.of(project).append("note", "shop", {})
    assert later.previous == entries[-1].digest
    move_ledger(project)
    assert Ledger.of(project).entries() == [*entries, later]

    monkeypatch.delenv("VLOPS_LEDGER")
    assert "has been moved" in vlops("-C", project.root, "models", expect=2).stderr


def test_a_database_in_use_is_left_alone(project, empty_database, monkeypatch):
    own, theirs = Ledger.of(project).entries(), Ledger(empty_database).append("note", "", {})
    with monkeypatch.context() as patch, pytest.raises(RefusedError, match="entries of its own"):
        patch.setenv("VLOPS_LEDGER", empty_database)
        move_ledger(project)
    assert (Ledger.of(project).entries(), Ledger(empty_database).entries()[-1]) == (own, theirs)


def test_errors_keep_the_password_to_themselves(postgres_server):
    with_password = postgres_server.replace("@", ":hunter2@")
    for url in (f"{with_password}/absent", with_password.replace("postgresql", "postgres")):
        with pytest.raises(VlopsError) as error:
            Ledger(url)
        assert "hunter2" not in str(error.value)
