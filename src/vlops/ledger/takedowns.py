"""Takedowns. Their entries are the tombstones, so they bind every clone and every git commit."""

from typing import Any

from vlops.core.errors import RefusedError
from vlops.ledger.chain import Entry, Ledger
from vlops.ledger.versions import Version, ancestry


def tombstones(ledger: Ledger) -> dict[str, Any]:
    """By the digest of each image that has been taken down, its fingerprint."""
    entries = ledger.entries("takedown")
    return {image: mark for entry in entries for image, mark in entry.body["images"].items()}


def barring(ledger: Ledger, version: Version) -> list[Entry]:
    """The takedowns of photos in the version's training data, or in its ancestors'.

    This goes by the data and not by the time, since a later run can reuse an earlier stage.
    """
    trained_on = {ref for ancestor in ancestry(ledger, version) for ref in ancestor.trained_on}
    return [
        entry
        for entry in ledger.entries("takedown")
        if any("train" in entry.body["datasets"].get(ref, ()) for ref in trained_on)
    ]


def refuse_if_barred(ledger: Ledger, version: Version) -> None:
    for entry in barring(ledger, version):
        raise RefusedError(
            f"{version.ref} is barred, and no waiver lifts that: its training data had a photo "
            f"that was taken down on {entry.time[:10]}. Train a version without "
            f"{', '.join(entry.body['datasets'])}, and not `from` one that had them."
        )
