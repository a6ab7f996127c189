"""The sequences that a writer learns and continues. Training and serving both lay them out here.

    concepts  text     <end>  lead            what is written         <end>
              Is it…?  <end>  the answer is   yes because it is wet   <end>

Each token has a segment too, which says what kind of thing is being read or written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from tokenizers import Tokenizer

from vlops.core.preprocessing import to_tokens
from vlops.core.settings import Settings

# It both starts and ends what is written.
END = "<|endoftext|>"
BECAUSE = "because"
ANSWER_LEAD = "the answer is"
# Room for the two ends and the lead.
FRAME_TOKENS = 5
# A picture's cells have a segment each, counting on from PICTURE.
READ, ANSWER, EXPLANATION, CAPTION, TRANSLATION, PICTURE = range(6)


class Decoding(Settings):
    """How a bundle picks what to write or draw."""

    beams: int = Field(1, ge=1, le=8)
    # Beams are ranked by their log chance over their length to this power.
    length_penalty: NonNegativeFloat = 1
    # Above 0, tokens are drawn from the `top_k` likeliest. A request always gets the same draws.
    temperature: NonNegativeFloat = 0
    top_k: PositiveInt = 50
    seed: NonNegativeInt = 0
    # How many times a masked picture is predicted.
    refinements: PositiveInt = 4

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.temperature and self.beams > 1:
            raise ValueError("set beams or temperature, but not both")
        return self


@dataclass(frozen=True)
class Cue:
    """What tells a writer its task: the segment that it writes in, and words that start it off."""

    segment: int
    lead: str = ""


@dataclass(frozen=True)
class Writing:
    text: str
    # What followed the first "because" of an answer.
    explanation: str
    # Of each token of `text`, and of the one that ended it: the log chance, and the weight that
    # the last layer gave to each of the image's tokens.
    log_chances: NDArray[np.float32]
    attention: NDArray[np.float32]
    # Whether it reached the limit on its length before it had finished.
    truncated: bool


class Script:
    def __init__(self, tokenizer: Tokenizer, concepts: Sequence[str] = (), concept_tokens: int = 0):
        self._tokenizer, self._concept_tokens = tokenizer, concept_tokens
        self._concepts = self.encode(concepts)
        self.end: int = tokenizer.get_vocab()[END]
        [[self.because]] = self.encode([BECAUSE])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [text.ids for text in to_tokens(self._tokenizer, texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids).strip()

    def openings(
        self, cue: Cue, texts: Sequence[Sequence[int]], concept_logits: Sequence[NDArray]
    ) -> list[NDArray[np.int64]]:
        """For each text, all that comes before what is written, as rows of (id, segment)."""
        lead = [self.end, *(self.encode([cue.lead])[0] if cue.lead else ())]
        openings = []
        for text, logits in zip(texts, concept_logits, strict=True):
            best = np.argsort(-logits, kind="stable")[: self._concept_tokens]
            names = [token for concept in best for token in self._concepts[concept]]
            read = [(token, READ) for token in (*names[: self._concept_tokens], *text)]
            openings.append(np.array([*read, *((token, cue.segment) for token in lead)], np.int64))
        return openings

    def continued(self, opening: NDArray[np.int64], tokens: Sequence[int]) -> NDArray[np.int64]:
        rows = opening.tolist()
        for token in tokens:
            rows.append([token, self.next_segment(rows[-1][1], token)])
        return np.array(rows)

    def next_segment(self, segment: int, token: int) -> int:
        if segment >= PICTURE:
            return segment + 1
        return EXPLANATION if (segment, token) == (ANSWER, self.because) else segment
