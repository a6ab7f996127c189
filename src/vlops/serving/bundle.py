"""The bundle: a folder with all that serving needs, sealed by the digests in its manifest."""

from pathlib import Path
from typing import Any, Literal, Self

from vlops.core.errors import RefusedError, VlopsError
from vlops.core.files import file_digest, file_digests, read_json
from vlops.core.script import Decoding
from vlops.core.settings import Settings

FORMAT = 3
MANIFEST = "bundle.json"
TOKENIZER = "tokenizer.json"
GOLDEN_IMAGE = "golden.png"
# Holds `vlops/`, cut down to the modules that answer requests.
RUNTIME = "runtime"

Precision = Literal["float32", "int8"]


class Golden(Settings):
    """A request about the golden image, and the result that it gave at export."""

    task: str
    # The first of its texts. Any others are those of the task's example.
    text: str
    result: dict[str, Any]


class Manifest(Settings):
    format: int = FORMAT
    tasks: list[str]
    labels: dict[str, list[str]]
    image_size: int
    max_tokens: int
    # What turns the cosine of two embeddings into a logit.
    embedding_scale: float = 1
    # Of the image graph. An int8 one takes one image at a time.
    precision: Precision = "float32"
    # Of a model that writes or draws: how it decodes, how many tokens of concepts it reads first,
    # and how many cells its pictures have.
    decoding: Decoding = Decoding()
    concept_tokens: int = 0
    picture_cells: int = 0
    # The versions of the libraries that the golden results were made with.
    libraries: dict[str, str] = {}
    golden: list[Golden] = []
    files: dict[str, str] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        values = read_json(folder / MANIFEST)
        if values["format"] > FORMAT:
            raise VlopsError(f"The bundle in {folder} is from a newer vlops. Upgrade vlops.")
        return cls.parse(values, folder / MANIFEST)

    def seal(self, folder: Path) -> None:
        """Write the manifest, with the digest of every other file in the folder."""
        sealed = self.model_copy(update={"files": _contents(folder)})
        (folder / MANIFEST).write_text(sealed.model_dump_json(indent=2), "utf-8")


def bundle_digest(folder: Path) -> str:
    return file_digest(folder / MANIFEST)


def verify_bundle(folder: Path, digest: str) -> None:
    """Read every byte, and refuse a folder that is not exactly the bundle with this digest."""
    if not (folder / MANIFEST).is_file() or bundle_digest(folder) != digest:
        changed = [MANIFEST]
    else:
        differences = Manifest.read(folder).files.items() ^ _contents(folder).items()
        changed = sorted({name for name, _ in differences})
    if changed:
        raise RefusedError(
            f"The bundle in {folder} has been altered: {', '.join(changed)}. "
            "Delete the folder to have it fetched again."
        )


def _contents(folder: Path) -> dict[str, str]:
    return {name: digest for name, digest in file_digests(folder).items() if name != MANIFEST}
