"""From records to the sequences that a writer learns."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Encoding

from vlops.core.preprocessing import pad, to_tokens
from vlops.core.records import Record
from vlops.core.script import PICTURE, Cue, Script
from vlops.modeling.model import Model
from vlops.tasks.base import Task
from vlops.tasks.pictures import TextToImage
from vlops.tasks.writing import Written


class Scripts:
    def __init__(self, model: Model) -> None:
        writer = model.description.architecture.writer
        assert writer
        concepts = model.description.labels.get("concepts", []) if writer.concepts else []
        self._model, self._finds_concepts = model, bool(concepts)
        self._script = Script(model.tokenizer, concepts, writer.concepts)

    def of(
        self,
        task: Task,
        records: Sequence[Record],
        texts: Sequence[Encoding],
        features: NDArray,
        image_index: NDArray,
    ) -> dict[str, NDArray]:
        """A batch's fields, and none if the task neither writes nor draws."""
        script = self._script
        if isinstance(task, Written):
            wanted = to_tokens(self._model.tokenizer, list(map(task.written, records)))
            # What has been cut does not end there.
            cue, replies = task.cue, [t.ids + [script.end] * (not t.overflowing) for t in wanted]
        elif isinstance(task, TextToImage):
            # The codes are left as zeros, for the codebook to fill in.
            cue, replies = Cue(PICTURE), [[0] * (self._model.network.tokens - 1)] * len(records)
        else:
            return {}
        concepts = self._concepts(features)[image_index]
        openings = script.openings(cue, [text.ids for text in texts], list(concepts))
        rows, mask = pad(list(map(script.continued, openings, replies, strict=True)))
        starts = np.array(list(map(len, openings)))[:, None]
        written = mask & (np.arange(mask.shape[1]) >= starts)
        return {"ids": rows[..., 0], "segments": rows[..., 1], "mask": mask, "written": written}

    @torch.no_grad()
    def _concepts(self, features: NDArray) -> NDArray:
        if not self._finds_concepts:
            return np.zeros((len(features), 0))
        head = self._model.heads.concepts
        return head(torch.from_numpy(features).to(head.labels.weight)).cpu().numpy()
