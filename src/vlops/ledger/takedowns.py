"""Takedowns. Their entries are the tombstones, so they bind every clone and every git commit."""

from typing import Any

from vlops.core.errors import RefusedError
from vlops.ledger.chain import Entry, Ledger
from vlops.ledger.versions import Version, ancestry


def tombstones(ledger: Ledger) -> dict[str, Any]:
    """By the digest of each image that has been taken down, its fingerprint."""
    entries = ledger.entries("takedown")
    return {image: mark for entry in entries for image, mark in entry.body["images"].items()}


def unsearched(ledger: Ledger, takedown: Entry) -> set[str]:
    """The datasets that a takedown's checkout lacked, and that no repeat of it has searched."""
    refs = set(takedown.body.get("unsearched", ()))
    for later in ledger.entries("takedown") if refs else ():
        is_repeat = takedown.body["images"].keys() <= later.body["images"].keys()
        if is_repeat and later.number > takedown.number:
            refs.intersection_update(later.body["unsearched"])
    return refs


def barring(ledger: Ledger, version: Version) -> list[Entry]:
    """The takedowns of photos in the version's training data, or in its ancestors'.

    This goes by the data and not by the time, since a later run can reuse an earlier stage.
    A dataset that has not been searched counts as holding the photo.
    """
    trained_on = {ref for ancestor in ancestry(ledger, version) for ref in ancestor.trained_on}
    return [
        entry
        for entry in ledger.entries("takedown")
        if any("train" in entry.body["datasets"].get(ref, ()) for ref in trained_on)
        or trained_on & unsearched(ledger, entry)
    ]


def refuse_if_barred(ledger: Ledger, version: Version) -> None:
    for entry in barring(ledger, version):
        if refs := unsearched(ledger, entry):
            raise RefusedError(
                f"{version.ref} is barred, and no waiver lifts that: its training data may have a "
                f"photo that was taken down on {entry.time[:10]}. Merge {', '.join(sorted(refs))} "
                f"with git, and run `vlops takedown {min(entry.body['images'])} --apply`."
            )
        raise RefusedError(
            f"{version.ref} is barred, and no waiver lifts that: its training data had a photo "
            f"that was taken down on {entry.time[:10]}. Train a version without "
            f"{', '.join(entry.body['datasets'])}, and not `from` one that had them."
        )
