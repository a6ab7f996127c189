"""Finding pretrained weights, and pinning exactly which ones they are."""

import logging
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_cache_path

from vlops.core.errors import VlopsError
from vlops.core.files import atomic, digest_of, file_digests

log = logging.getLogger(__name__)

# Only safetensors: other weight files are pickles, which can run code.
FILES = ["*.json", "*.txt", "model*.safetensors"]


def locate(name: str, root: Path, revision: str | None = None) -> Path:
    """The folder of a model, given as a folder (relative to `root`) or a name on the Hub."""
    folder = root / name if (root / name).is_dir() else _snapshot(name, revision)
    if not any(folder.glob("*.safetensors")):
        raise VlopsError(f"{name} has no .safetensors weights, and vlops loads no pickles.")
    return folder


def revision_of(name: str, root: Path, pinned: str | None = None) -> str:
    """A Hub model's commit, or the digest of a folder's files."""
    folder = locate(name, root, pinned)
    return digest_of(file_digests(folder)) if folder == root / name else folder.name


def _snapshot(name: str, revision: str | None) -> Path:
    # The Hub's cache can hold a part of a model, and its idea of the newest revision moves.
    # So a link of our own marks the snapshot that was fetched whole.
    link = user_cache_path("vlops") / "pretrained" / quote(name, safe="")
    if link.exists() and revision in (None, link.resolve().name):
        return link.resolve()

    from huggingface_hub import snapshot_download

    log.info("Downloading %s from huggingface.co", name)
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=FILES, ignore_patterns="*/*"
        )
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        raise VlopsError(
            f"Could not download {name}: {str(error).splitlines()[0]}\n"
            "Check the name, or give the folder of a copy in its place."
        ) from None
    if not link.exists():
        link.unlink(missing_ok=True)
        with atomic(link) as draft:
            draft.symlink_to(folder)
    return Path(folder)
