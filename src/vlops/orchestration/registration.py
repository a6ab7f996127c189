"""Making a bundle a version."""

import shutil
from pathlib import Path
from typing import Any

from vlops.core.errors import RefusedError
from vlops.core.files import digest_of, file_digests
from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import Version, add_version, freed_keys
from vlops.serving.bundle import bundle_digest, verify_bundle

OWNER = "ledger-id"


def register_version(
    project: Project, model: str, bundle: Path, checkpoint: Path, **facts: Any
) -> Version:
    """Keep the bundle and its checkpoint on the remote, and only then enter them in the ledger."""
    ledger = Ledger.of(project)
    claim_remote(project, ledger)
    digests = {"bundle": bundle_digest(bundle), "checkpoint": digest_of(file_digests(checkpoint))}
    verify_bundle(bundle, digests["bundle"])
    for kind, folder in (("bundle", bundle), ("checkpoint", checkpoint)):
        key = f"{kind}s/{digests[kind]}"
        if not project.store.is_uploaded(key, folder):
            with project.store.writing(key) as draft:
                shutil.copytree(folder, draft)
    version = add_version(ledger, model, **digests, **facts)
    if keys := freed_keys(ledger) & {f"{kind}s/{digest}" for kind, digest in digests.items()}:
        ledger.append("restored", model, {"version": version.number, "keys": sorted(keys)})
    return version


def claim_remote(project: Project, ledger: Ledger) -> None:
    """Two ledgers on one remote would number versions apart and clean up each other's files."""
    remote, address = project.store.remote(OWNER)
    if not remote.exists(address):
        remote.makedirs(address.removesuffix(OWNER), exist_ok=True)
        remote.pipe_file(address, ledger.id.encode())
    elif remote.cat_file(address).decode() != ledger.id:
        raise RefusedError(
            f"The DVC remote belongs to another ledger ({address} names it). "
            "Point VLOPS_LEDGER at that ledger, or give this project a remote of its own."
        )
