"""A version as a CycloneDX 1.6 machine-learning bill of materials."""

import uuid
from typing import Any
from urllib.parse import quote

from vlops import __version__
from vlops.audit.lineage import Facts

MODEL = "machine-learning-model"


def bill_of_materials(facts: Facts) -> dict[str, Any]:
    parts = [
        *(
            _component("data", *ref.split("@"), hashes=_sha256(dataset["digest"]))
            for ref, dataset in facts["datasets"].items()
        ),
        *(_component(MODEL, name, revision) for name, revision in facts["pretrained"].items()),
        *(_component(MODEL, *ref.split("@")) for ref in facts["parents"]),
        *(_library(name, version) for name, version in facts["libraries"].items()),
    ]
    if facts["image"]:
        parts.append(_component("container", *facts["image"].rsplit(":", 1)))
    card = {
        "modelParameters": {
            "task": ", ".join(facts["scores"]),
            "architectureFamily": facts["recipe"]["wiring"],
            "modelArchitecture": facts["settings"]["recipe"],
            "datasets": [{"ref": f"data:{ref}"} for ref in facts["datasets"]],
        },
        "quantitativeAnalysis": {
            "performanceMetrics": [
                {"type": metric, "slice": task, "value": str(value)}
                for task, metrics in facts["scores"].items()
                for metric, value in metrics.items()
            ]
        },
    }
    notes = {
        "checkpoint": facts["checkpoint"],
        "seed": facts["seed"],
        **{f"source:{name}": value for name, value in facts["source"].items()},
        "kubeflow_run": facts["kubeflow_run"],
        "barred": bool(facts["barred_by"]),
    }
    model = _component(
        MODEL,
        *facts["version"].split("@"),
        hashes=_sha256(facts["bundle"]),
        modelCard=card,
        properties=[
            {"name": f"vlops:{name}", "value": str(value).lower()}
            for name, value in notes.items()
            if value is not None
        ],
    )
    tool = {"type": "application", "name": "vlops", "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {"tools": {"components": [tool]}, "component": model},
        "components": parts,
        "dependencies": [{"ref": model["bom-ref"], "dependsOn": [p["bom-ref"] for p in parts]}],
    }


def _component(kind: str, name: str, version: str = "", **more: Any) -> dict[str, Any]:
    reference = f"{kind}:{name}@{version}"
    return {"type": kind, "bom-ref": reference, "name": name, "version": version, **more}


def _library(name: str, version: str) -> dict[str, Any]:
    if name == "python":
        return _component("platform", name, version)
    return _component("library", name, version, purl=f"pkg:pypi/{name}@{quote(version)}")


def _sha256(digest: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": digest}]
