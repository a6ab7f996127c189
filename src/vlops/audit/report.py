"""A version's papers: a page that needs no network, a model card, and a bill of materials."""

import re
from pathlib import Path
from typing import Any

import jinja2

from vlops.audit import charts
from vlops.audit.bom import bill_of_materials
from vlops.audit.history import served_periods
from vlops.audit.lineage import TRAINING, lineage
from vlops.core.files import atomic, write_json
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import find_version


def write_reports(project: Project, ref: str, folder: Path | str) -> list[Path]:
    """Write NAME@N.html, NAME@N.md and NAME@N.cdx.json. None holds a photo or a caption."""
    ledger = Ledger.of(project)
    version = find_version(ledger, ref)
    facts, stages = lineage(project, version.ref), version.provenance
    values = {
        **facts,
        "head": ledger.entries()[-1].head,
        "results": stages["evaluate"]["scores"],
        "scored_on": stages["validate"]["plan"]["scored_on"],
        "graph": charts.graph(facts),
        "timeline": charts.timeline(served_periods(ledger.entries("release", version.model))),
        "curves": {s: charts.curve(stages[s]["curve"]) for s in TRAINING if "curve" in stages[s]},
    }
    page, card, bom = (Path(folder, f"{version.ref}.{end}") for end in ("html", "md", "cdx.json"))
    _render("report.html", page, values, autoescape=True)
    _render("card.md", card, values, finalize=_as_markdown)
    write_json(bom, bill_of_materials(facts))
    return [page, card, bom]


def _render(template: str, target: Path, values: dict[str, Any], **options: Any) -> None:
    source = Path(__file__).with_name(template).read_text("utf-8")
    options |= {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    with atomic(target) as draft:
        draft.write_text(jinja2.Template(source, **options).render(values), "utf-8")


def _as_markdown(value: object) -> str:
    """Text that stays text, and stays in its line or cell."""
    special = r"[\\`*\[\]<>|&#~]|(?<!\w)_|_(?!\w)"
    return re.sub(special, r"\\\g<0>", " ".join(str(value).split()))
