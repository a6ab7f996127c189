"""The one training loop."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

import torch

from vlops.core.errors import VlopsError
from vlops.core.files import digest_of
from vlops.core.progress import progress
from vlops.core.recipes import Phase
from vlops.core.store import Store
from vlops.modeling.model import Model
from vlops.modeling.reading import Lesson
from vlops.training.batches import Examples, Mixer, shuffled_batches
from vlops.training.device import best_device, mixed_precision
from vlops.training.pieces import has_batch_norm, in_pieces, is_split
from vlops.training.ranks import rank
from vlops.training.resume import Curve, Snapshots
from vlops.training.steps import Step
from vlops.training.teacher import Teacher

log = logging.getLogger(__name__)

STEPS_PER_POINT = 10
SECONDS_BETWEEN_SNAPSHOTS = 120
VALIDATION_BATCHES = 16


def train_phase(
    model: Model, phase: Phase, mixer: Mixer, *, seed: int, store: Store, run: str, title: str
) -> Curve:
    """Train the model in place, from the last snapshot of `run` if there is one."""
    device = best_device()
    model.to(device).train()
    optimizer = _optimizer(model, phase)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    teacher = Teacher(model, phase, mixer.epoch).to(device) if phase.momentum else None
    snapshots = Snapshots(
        store, run, torch.nn.ModuleList(filter(None, [model, teacher])), optimizer
    )
    start, curve = snapshots.restore()
    if start:
        log.info("%s resumes after step %d of %d", title, start, mixer.steps)
    if is_split(phase) and has_batch_norm(model):
        log.warning("The backbone has batch norm, so each process encodes a batch's images whole.")
    take_step = Step(model, phase)

    recent: dict[str, list[torch.Tensor]] = defaultdict(list)
    saved_at = time.monotonic()
    with progress(title, mixer.steps - start) as advance:
        for step, (draw, batch) in enumerate(mixer.batches(start), start + 1):
            # Seeded by step, so that dropout and masking do not depend on where the run began.
            torch.manual_seed(int(digest_of([seed, step])[:15], 16))
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * rate_share(step, mixer.steps, phase.warmup)
            lesson = Lesson(batch.to(device), draw.objectives, phase.masking)
            if teacher:
                teacher.guide(lesson, step)
            losses = take_step(lesson)
            torch.nn.utils.clip_grad_norm_(model.parameters(), phase.max_gradient_norm)
            optimizer.step()
            # Gradients become absent, not zero: what the next task does not touch will not move.
            optimizer.zero_grad()
            if teacher:
                teacher.follow(model)

            for name, loss in losses.items():
                recent[name].append(loss)
            if step % STEPS_PER_POINT == 0 or step == mixer.steps:
                curve.append(_point(step, recent, title))
                recent.clear()
                if not rank() and time.monotonic() - saved_at >= SECONDS_BETWEEN_SNAPSHOTS:
                    snapshots.save(step, curve)
                    saved_at = time.monotonic()
            advance(note=_note(curve))
    return curve


@torch.no_grad()
def validation_losses(
    model: Model, phase: Phase, examples: Mapping[str, Examples]
) -> dict[str, float]:
    device = best_device()
    model.to(device).eval()
    torch.manual_seed(0)
    losses: dict[str, list[float]] = defaultdict(list)
    for draw in phase.mix.values():
        if held_out := examples[draw.task]:
            for rows in shuffled_batches(len(held_out), phase.batch_size, 0)[:VALIDATION_BATCHES]:
                lesson = Lesson(held_out.batch(rows).to(device), draw.objectives, phase.masking)
                with mixed_precision(device):
                    outcomes = model(lesson, network=in_pieces(model.network, phase, lesson))
                for name, outcome in outcomes.items():
                    losses[name].append(outcome.loss.item())
    return {name: fmean(values) for name, values in losses.items()}


def rate_share(step: int, steps: int, warmup: float) -> float:
    """Linear warm-up, then linear decay. Steps count from 1, and none has a rate of zero."""
    rising = max(1, round(warmup * steps))
    return min(step / rising, (steps + 1 - step) / (steps + 1 - rising))


def _optimizer(model: Model, phase: Phase) -> torch.optim.AdamW:
    pretrained = set(model.network.pretrained_parameters())
    groups: dict[tuple[float, float], list[torch.Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            rate = phase.learning_rate * (phase.pretrained_rate if parameter in pretrained else 1)
            groups[rate, phase.weight_decay if parameter.ndim > 1 else 0].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": some, "lr": rate, "weight_decay": decay}
            for (rate, decay), some in groups.items()
        ],
        betas=(0.9, 0.98),
        fused=True,
    )


def _note(curve: Curve) -> str:
    """By objective, since their sum leaps when a rare draw has its turn."""
    losses = (curve[-1] if curve else {}).items()
    return "  ".join(f"{name} {loss:.2f}" for name, loss in losses if name not in ("step", "loss"))


def _point(step: int, recent: Mapping[str, list[torch.Tensor]], title: str) -> dict[str, float]:
    means = {name: torch.stack(losses).mean().item() for name, losses in recent.items()}
    if not all(map(math.isfinite, means.values())):
        raise VlopsError(f"{title} diverged by step {step}: {means}. Lower its learning_rate.")
    return {"step": step, "loss": sum(means.values()), **means}
