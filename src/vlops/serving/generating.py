"""Writing and drawing with a bundle's graphs."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vlops.core.preprocessing import pad
from vlops.core.script import ANSWER, PICTURE, Cue, Script, Writing
from vlops.serving.bundle import Manifest
from vlops.serving.decoding import Beam, decode, generator, perturbed
from vlops.serving.sessions import MAX_BATCH, Session, by_length, run_graph
from vlops.tasks.base import NOTHING, Encoded


class Generator:
    def __init__(self, sessions: Mapping[str, Session], tokenizer: Tokenizer, manifest: Manifest):
        self._sessions, self._tokenizer, self._manifest = sessions, tokenizer, manifest

    def write(self, cue: Cue, pairs: Sequence[tuple[Encoded, Encoded]]) -> list[Writing]:
        # The limit counts the end, as a text that training did not cut has room for it.
        beams = self._continue(cue, pairs, self._manifest.max_tokens + 1)
        return [self._writing(cue, beam) for beam in beams]

    def draw(self, texts: Sequence[Encoded]) -> list[tuple[NDArray[np.uint8], float]]:
        drawn = []
        for start in range(0, len(texts), MAX_BATCH["decoder"]):
            choose = self._in_order if "step" in self._sessions else self._by_refining
            codes, log_chances = choose(texts[start : start + MAX_BATCH["decoder"]])
            [pictures] = run_graph(self._sessions["render"], {"codes": codes})
            chances = np.exp(log_chances.mean(axis=1)).tolist()
            drawn += list(zip((255 * pictures).round().astype(np.uint8), chances, strict=True))
        return drawn

    @cached_property
    def _script(self) -> Script:
        tokens = self._manifest.concept_tokens
        return Script(self._tokenizer, self._manifest.labels["concepts"] if tokens else (), tokens)

    def _continue(
        self, cue: Cue, pairs: Sequence[tuple[Encoded, Encoded]], most_tokens: int
    ) -> list[Beam]:
        texts = [text.states.tolist() for _, text in pairs]
        concepts = [image.embedding for image, _ in pairs]
        openings, session = self._script.openings(cue, texts, concepts), self._sessions["step"]
        names = [one.name for one in session.get_inputs()]
        shapes = [one.shape for one in session.get_inputs() if one.name.startswith("past")]

        def step(tokens: NDArray, mask: NDArray, past: list, memory: list) -> list[NDArray]:
            return session.run(None, dict(zip(names, (tokens, mask, *past, *memory), strict=True)))

        beams: dict[int, Beam] = {}
        for rows in by_length(list(map(len, openings)), MAX_BATCH["decoder"]):
            past = [np.zeros((len(rows), 1, heads, 1, size), "f4") for *_, heads, _, size in shapes]
            memory = self._remember([pairs[row][0] for row in rows])
            some, settings = [openings[row] for row in rows], self._manifest.decoding
            found = decode(step, some, past, memory, self._script, settings, most_tokens)
            beams.update(zip(rows, found, strict=True))
        return [beams[row] for row in range(len(pairs))]

    def _remember(self, images: Sequence[Encoded]) -> list[NDArray]:
        if "memory" not in self._sessions:
            return []
        distinct: dict[Encoded, int] = {}
        index = [distinct.setdefault(image, len(distinct)) for image in images]
        states = np.stack([image.states for image in distinct])
        memory = run_graph(self._sessions["memory"], {"image_states": states})
        return memory if len(distinct) == len(images) else [one[index] for one in memory]

    def _writing(self, cue: Cue, beam: Beam) -> Writing:
        script, ids = self._script, beam.ids
        stops = (script.end, script.because) if cue.segment == ANSWER else (script.end,)
        length = next((n for n, token in enumerate(ids) if token in stops), len(ids))
        return Writing(
            script.decode(ids[:length]),
            script.decode(ids[length + 1 :]),
            np.array(beam.log_chances[: length + 1]),
            np.array(beam.attention[: length + 1]),
            truncated=ids[-1] != script.end,
        )

    def _in_order(self, texts: Sequence[Encoded]) -> tuple[NDArray, NDArray]:
        pairs = [(NOTHING, text) for text in texts]
        beams = self._continue(Cue(PICTURE), pairs, self._manifest.picture_cells)
        codes = np.array([beam.ids for beam in beams]) - self._tokenizer.get_vocab_size()
        return codes, np.array([beam.log_chances for beam in beams])

    def _by_refining(self, texts: Sequence[Encoded]) -> tuple[NDArray, NDArray]:
        """All cells are predicted, and then the least certain again, fewer each time."""
        settings, cells = self._manifest.decoding, self._manifest.picture_cells
        states, mask = pad([text.states for text in texts])
        # A text's states differ in their last digits from batch to batch, and its offsets do not.
        randoms = [generator(settings, np.array(text.offsets)) for text in texts]
        codes, sureness = np.full((len(texts), cells), -1), np.zeros((len(texts), cells), "f4")
        for remaining in range(settings.refinements, 0, -1):
            count = cells * remaining // settings.refinements
            np.put_along_axis(codes, sureness.argsort(kind="stable")[:, :count], -1, axis=1)
            inputs = {"codes": codes, "text_states": states, "mask": mask}
            [log_chances] = run_graph(self._sessions["refine"], inputs)
            rows = zip(log_chances, randoms, strict=True)
            best = np.argmax([perturbed(r, settings, g) if g else r for r, g in rows], axis=-1)
            chosen = np.take_along_axis(log_chances, best[..., None], axis=-1)[..., 0]
            hidden = codes < 0
            codes[hidden], sureness[hidden] = best[hidden], chosen[hidden]
        return codes, sureness
