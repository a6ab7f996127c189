import runpy
from pathlib import Path

import pytest

TABLES = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/tables.py"))


@pytest.mark.parametrize("page", TABLES["pages"](), ids=lambda page: page.name)
def test_a_page_shows_the_recorded_results(page):
    text = page.read_text("utf-8")
    assert TABLES["filled"](text) == text, "Run `python benchmarks/tables.py`."
