"""Fills the manual's tables from results.json: python benchmarks/tables.py

A table follows a line `<!-- PATTERN => CELLS -->`. It has a row for each result whose name matches
the pattern. CELLS is a format string, of the result's fields and the pattern's groups.
`{also[HTTP][ours]}` is a field of the result whose name goes on with ", HTTP".
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from string import Formatter

ROOT = Path(__file__).parents[1]
TABLE = re.compile(r"^(<!-- (.+?) => (.+) -->\n\|.*\n\|[-|]+\n)(?:\|.*\n)*", re.MULTILINE)


def figure(value: object) -> str:
    if isinstance(value, float | int):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def fields_of(result: dict) -> dict[str, str]:
    fields = defaultdict(str, {key: figure(value) for key, value in result.items()})
    if result["ratio"]:
        fields["times"] = f"{result['ratio']:.2f}×"  # noqa: RUF001
    if result.get("matmul_share"):
        fields["share"] = f"{result['matmul_share']:.0%}"
    if "low" in result:
        fields["interval"] = f"{fields['low']} to {fields['high']}"
    return fields


def filled(page: str) -> str:
    results = json.loads((ROOT / "benchmarks/results.json").read_text())

    def also(result: dict) -> dict[str, dict[str, str]]:
        start = result["name"] + ", "
        others = (one for one in results if one["name"].startswith(start))
        return {one["name"].removeprefix(start): fields_of(one) for one in others}

    def table(found: re.Match) -> str:
        head, pattern, cells = found.groups()
        rows = [
            Formatter().vformat(
                f"| {cells} |\n", name.groups(""), fields_of(result) | {"also": also(result)}
            )
            for result in results
            if (name := re.fullmatch(pattern, result["name"]))
        ]
        assert rows, f"No result's name matches {pattern}"
        return head + "".join(rows)

    return TABLE.sub(table, page)


def pages() -> list[Path]:
    return [ROOT / "README.md", *ROOT.glob("docs/*.md")]


if __name__ == "__main__":
    for path in pages():
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
