"""Keeps the newest result of each benchmark in results.json."""

from pathlib import Path

from vlops.core.files import read_json, write_json

RESULTS = Path(__file__).with_name("results.json")


def record(
    name: str,
    *,
    ours: float,
    peer: float | None,
    unit: str,
    ratio: float | None,
    target: str,
    command: str,
    **more: float | str | None,
) -> None:
    """Save and print one row. A `ratio` above 1 is in our favour."""
    figures = {"ours": ours, "peer": peer, "unit": unit, "ratio": ratio, **more}
    figures = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    row = {"name": name, **figures, "target": target, "command": command}
    others = [old for old in read_json(RESULTS) if old["name"] != name]
    write_json(RESULTS, sorted([*others, row], key=lambda result: result["name"]))
    print(row, flush=True)
