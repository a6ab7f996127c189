import pytest
import torch
from modeling.tiny import ENCODERS, batch_of, tiny_model, tiny_recipe
from torch.distributions import Categorical, kl_divergence

from vlops.modeling.reading import Lesson
from vlops.training.steps import Step
from vlops.training.teacher import Teacher


def phase_with(**settings):
    return tiny_recipe("uniter", finetune=settings).finetune[0]


def gradients(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def free_adversarial_training(model, lesson, adversary):
    """VILLA's released procedure, line by line."""
    clean, deltas = Categorical(logits=model(lesson)["answering"].logits), {}

    def push(side, values):
        if adversary.target not in (side, "both"):
            return values
        return values + deltas.setdefault(side, torch.zeros_like(values, requires_grad=True))

    def size(block):
        return block.norm() if adversary.norm == "l2" else block.abs().max()

    for _ in range(adversary.passes):
        loss, logits = model(lesson, push)["answering"]
        pushed = Categorical(logits=logits)
        gap = (kl_divergence(clean, pushed) + kl_divergence(pushed, clean)).mean()
        ((loss + adversary.kl_weight * gap) / adversary.passes).backward(retain_graph=True)
        for side, delta in deltas.items():
            moved = [
                d + adversary.step_size * g / size(g)
                for d, g in zip(delta, delta.grad, strict=True)
            ]
            if radius := adversary.radius:
                inside = (d * min(1, radius / size(d)) for d in moved)
                moved = (
                    inside if adversary.norm == "l2" else (d.clamp(-radius, radius) for d in moved)
                )
            deltas[side] = torch.stack(list(moved)).detach().requires_grad_()


@pytest.mark.parametrize(
    "adversary",
    [
        {"target": "text"},
        {"target": "image", "norm": "max", "radius": 0.15},
        {"target": "both", "radius": 0.15},
    ],
)
def test_the_adversarial_step_gives_the_gradients_of_the_released_procedure(adversary):
    model, phase = tiny_model("uniter"), phase_with(adversary=adversary | {"step_size": 0.1})
    lesson = Lesson(batch_of(model, "vqa"), {"answering": 1})
    assert Step(model, phase)(lesson)["answering_kl"] > 0
    ours = gradients(model)
    free_adversarial_training(model, lesson, phase.adversary)
    torch.testing.assert_close(ours, gradients(model), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ENCODERS)
def test_every_pass_of_an_adversary_meets_the_same_corruptions(name):
    model, recipe = tiny_model(name).train(), tiny_recipe(name)
    step = Step(model, phase_with(adversary={"target": "both", "step_size": 1e-9, "passes": 2}))
    for phase in (*recipe.pretrain, *recipe.finetune):
        for draw in phase.mix.values():
            if draw.task == "retrieval":
                losses = step(Lesson(batch_of(model), draw.objectives, phase.masking))
                assert all(loss < 1e-6 for key, loss in losses.items() if key.endswith("_kl"))
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


def test_the_teacher_trails_the_model_and_its_queue_holds_the_newest_rows():
    model = tiny_model("albef")
    teacher = Teacher(model, phase_with(momentum={"decay": 0.9, "queue": 6}), epoch=2)
    weight, seen = model.network.text_projection[0].weight, []
    start = weight.detach().clone()
    for step, (keys, share) in enumerate([(4, 0), (8, 0.2), (10, 0.4), (10, 0.4)], 1):
        lesson = Lesson(batch_of(model), {"contrastive": 1, "masked_language": 1})
        teacher.guide(lesson, step)
        assert (len(lesson.keys.texts), lesson.distillation) == (keys, pytest.approx(share))
        assert sorted(lesson.keys.texts[4:].tolist()) == sorted(seen[-6:])
        assert lesson.language.shape == model(lesson)["masked_language"].logits.shape
        seen += lesson.keys.texts[:4].tolist()
        weight.data = start + 1
        teacher.follow(model)
    trailing = teacher.model.network.text_projection[0].weight
    torch.testing.assert_close(trailing, start + 1 - 0.9**4)


def test_each_pass_over_a_split_batch_has_dropout_of_its_own():
    model = tiny_model("villa", dropout=0.2).train()
    phase = phase_with(adversary={"step_size": 1e-9}, micro_batch_size=2)
    assert (
        Step(model, phase)(Lesson(batch_of(model, "vqa"), {"answering": 1}))["answering_kl"] > 1e-4
    )
