from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise

import pytest
import sqlalchemy as sql

from vlops.core.errors import VlopsError
from vlops.ledger.chain import Ledger, ledger_url
from vlops.ledger.versions import add_version, find_version

FACTS = {"checkpoint": "c", "parent": None, "datasets": {}, "scores": {}, "provenance": {}}


@pytest.fixture(autouse=True, params=["SQLite", "PostgreSQL"])
def database(request, monkeypatch):
    if request.param == "PostgreSQL":
        monkeypatch.setenv("VLOPS_LEDGER", request.getfixturevalue("empty_database"))


def test_writers_at_once_keep_one_chain_and_one_number_a_bundle(project):
    def register(number):
        return add_version(Ledger.of(project), "shop", f"bundle-{number % 6}", **FACTS)

    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(register, range(12)))
    assert sorted(version.number for version in versions[:6]) == [1, 2, 3, 4, 5, 6]
    assert versions[:6] == versions[6:]
    entries = Ledger.of(project).entries()
    assert len(entries) == 7
    assert all(later.previous == earlier.digest for earlier, later in pairwise(entries))
    assert find_version(Ledger.of(project), "shop").number == 6


def test_a_ledger_from_a_newer_release_is_refused(project):
    Ledger.of(project)
    with sql.create_engine(ledger_url(project), poolclass=sql.NullPool).begin() as database:
        database.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(VlopsError, match="newer vlops"):
        Ledger.of(project)


def test_an_exclusive_lock_holds_off_its_own_name_and_nothing_else(project):
    def enter(name):
        with Ledger.of(project).exclusive(name):
            return Ledger.of(project).append("note", name, {}).subject

    with ThreadPoolExecutor() as pool:
        with Ledger.of(project).exclusive("one"):
            same, other = (pool.submit(enter, name) for name in ("one", "another"))
            assert other.result() == "another"
            assert not wait([same], timeout=0.3).done
        assert same.result() == "one"
