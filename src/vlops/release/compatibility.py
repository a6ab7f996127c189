"""What would break the callers of one version, if another answered them."""

from collections.abc import Iterator

from vlops.serving.bundle import Manifest
from vlops.tasks.concepts import Concepts
from vlops.tasks.detection import OpenDetection
from vlops.tasks.retrieval import Retrieval
from vlops.tasks.vqa import Vqa

LABELS_NAMED = 5
# Their labels are the data's commonest words, whose tail changes with every retraining, or else
# are named by each request.
OPEN_ENDED = {Vqa.name, Concepts.name, OpenDetection.name}


def breaking_changes(live: Manifest, new: Manifest) -> Iterator[str]:
    if dropped := sorted(set(live.tasks) - set(new.tasks)):
        yield f"callers' {' and '.join(dropped)} requests would be refused"
    if len(live.tasks) == 1 < len(new.tasks):
        yield "requests that name no task would be refused, since there would be several"
    before, after = _embedding_size(live), _embedding_size(new)
    if before and after and before != after:
        yield f"embeddings would have {after} numbers, and callers store {before}"
    for task in sorted(live.labels.keys() & new.labels.keys() - OPEN_ENDED):
        if lost := sorted(set(live.labels[task]) - set(new.labels[task])):
            more = f" and {len(lost) - LABELS_NAMED} more" if len(lost) > LABELS_NAMED else ""
            yield f"{task} would never say {', '.join(map(repr, lost[:LABELS_NAMED]))}{more}"


def _embedding_size(manifest: Manifest) -> int | None:
    results = (golden.result for golden in manifest.golden if golden.task == Retrieval.name)
    return next((len(result["image_embeddings"][0]) for result in results), None)
