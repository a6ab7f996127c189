"""The one decoding loop. Greedy search is one beam, and sampling is one beam with noise.

A row is one opening, and has all of its beams until it is finished. Then it leaves the batch.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlops.core.preprocessing import pad
from vlops.core.script import Decoding, Script

# From tokens, their mask, and the cached past and memory, to what the step graph gives.
Step = Callable[[NDArray, NDArray, list[NDArray], list[NDArray]], list[NDArray]]


@dataclass(frozen=True)
class Beam:
    segment: int
    total: float = 0
    ids: tuple[int, ...] = ()
    log_chances: tuple[float, ...] = ()
    attention: tuple[NDArray[np.float32], ...] = ()


@dataclass
class _Row:
    random: np.random.Generator | None
    alive: list[Beam]
    finished: list[Beam]


def decode(
    step: Step,
    openings: Sequence[NDArray[np.int64]],
    past: list[NDArray],
    memory: list[NDArray],
    script: Script,
    settings: Decoding,
    most_tokens: int,
) -> list[Beam]:
    """The best continuation of each opening. `past` has one slot, which nothing attends to."""
    tokens, mask = (one[:, ::-1] for one in pad([opening[::-1] for opening in openings]))
    tokens, mask = tokens[:, None].copy(), np.pad(mask, ((0, 0), (1, 0)))
    everyone = [_Row(generator(settings, one), [Beam(int(one[-1, 1]))], []) for one in openings]
    rows = list(everyone)
    for remaining in reversed(range(most_tokens)):
        log_chances, writable, attention, *past = step(tokens, mask, past, memory)
        parents = [
            _advance(row, chances, weights, writable, script, settings, not remaining)
            for row, chances, weights in zip(rows, log_chances, attention, strict=True)
        ]
        if not (kept := _stayers([bool(row.alive) for row in rows])):
            break
        beams = np.array([parents[number] for number in kept])
        if log_chances.shape[1] == beams.shape[1] == 1:
            past = [_keep(one, kept) for one in past]
        else:
            past = [one[np.array(kept)[:, None], beams] for one in past]
        rows, memory = [rows[number] for number in kept], [_keep(one, kept) for one in memory]
        mask = np.concatenate([mask[kept], np.ones((len(kept), 1), bool)], axis=1)
        tokens = np.array([[[(b.ids[-1], b.segment)] for b in row.alive] for row in rows])
    return [
        max(row.finished, key=lambda beam: beam.total / len(beam.ids) ** settings.length_penalty)
        for row in everyone
    ]


def generator(settings: Decoding, text: NDArray) -> np.random.Generator | None:
    """For sampling. It is seeded by the text, so that no draw depends on the rest of the batch."""
    if not settings.temperature:
        return None
    return np.random.default_rng([settings.seed, zlib.crc32(text.tobytes())])


def perturbed(log_chances: NDArray, settings: Decoding, random: np.random.Generator) -> NDArray:
    """Along the last axis, the largest of these is a draw from the `top_k` likeliest."""
    rank = -min(settings.top_k, log_chances.shape[-1])
    least = np.partition(log_chances, rank, axis=-1)[..., rank, None]
    noisy = log_chances / settings.temperature + random.gumbel(size=log_chances.shape)
    return np.where(log_chances >= least, noisy, -np.inf)


def _advance(
    row: _Row,
    log_chances: NDArray[np.float32],
    attention: NDArray[np.float32],
    writable: NDArray[np.int64],
    script: Script,
    settings: Decoding,
    is_last: bool,
) -> list[int]:
    """Add a token to the row's beams. Returns the old beam that each new one comes from."""
    before, width = row.alive, min(settings.beams, len(writable) - 1)
    if width == 1:
        scores = perturbed(log_chances, settings, row.random) if row.random else log_chances
        best = [int(scores.argmax())]
    else:
        scores = (log_chances + np.array([[beam.total] for beam in before], "f4")).ravel()
        # Each beam can end once, so these leave enough to go on with.
        count = width + len(before)
        unordered = np.argpartition(scores, -count)[-count:]
        best = unordered[np.argsort(-scores[unordered])].tolist()
    row.alive, parents = [], []
    for rank, (parent, column) in enumerate(divmod(one, len(writable)) for one in best):
        old, token, chance = before[parent], int(writable[column]), log_chances[parent, column]
        beam = Beam(
            script.next_segment(old.segment, token),
            old.total + float(chance),
            (*old.ids, token),
            (*old.log_chances, chance),
            (*old.attention, attention[parent]),
        )
        if token == script.end or is_last:
            row.finished += [beam] * (rank < width)
        elif len(row.alive) < width:
            row.alive.append(beam)
            parents.append(parent)
    if len(row.finished) >= width:
        row.alive = []
    return parents


def _stayers(stays: Sequence[bool]) -> list[int]:
    """The rows that stay. The last ones fill the gaps, so that few of their caches have to move."""
    count = sum(stays)
    fillers = (number for number in range(count, len(stays)) if stays[number])
    return [number if stays[number] else next(fillers) for number in range(count)]


def _keep(cache: NDArray, kept: Sequence[int]) -> NDArray:
    if len(kept) < len(cache):
        for place, number in enumerate(kept):
            if place != number:
                cache[place] = cache[number]
    return cache[: len(kept)]
