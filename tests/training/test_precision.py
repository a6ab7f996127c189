import pytest
import torch
from modeling.tiny import batch_of, tiny_model, tiny_recipe

from vlops.modeling.reading import Lesson, Reading
from vlops.training.device import uses_bf16
from vlops.training.steps import Step


@pytest.mark.parametrize(
    ("has_it", "switch", "used"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_a_cpu_uses_bf16_if_it_has_it_and_is_not_told_otherwise(monkeypatch, has_it, switch, used):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    monkeypatch.setenv("VLOPS_FLOAT32", switch)
    assert uses_bf16(torch.device("cpu")) == used


@pytest.mark.parametrize("name", ["albef", "uniter", "lxmert", "mdetr", "nlx-gpt"])
def test_bf16_gives_nearly_the_losses_and_gradients_of_float32(name, monkeypatch):
    model, [phase] = tiny_model(name), tiny_recipe(name).pretrain

    def step(draw, bf16):
        monkeypatch.setattr("vlops.training.device.uses_bf16", lambda device: bf16)
        torch.manual_seed(0)
        model.zero_grad()
        lesson = Lesson(batch_of(model, draw.task), draw.objectives, phase.masking)
        losses = {name: loss.item() for name, loss in Step(model, phase)(lesson).items()}
        found = (one.grad.flatten() for one in model.parameters() if one.grad is not None)
        return losses, torch.cat(list(found))

    for draw in (draw for draw in phase.mix.values() if draw.weight):
        (losses, gradient), (exact_losses, exact) = step(draw, True), step(draw, False)
        assert losses == pytest.approx(exact_losses, rel=0.03)
        assert not gradient.equal(exact)
        assert torch.cosine_similarity(gradient, exact, dim=0) > 0.95


def test_embeddings_are_compared_in_float32():
    model = tiny_model("albef")
    with torch.autocast("cpu", torch.bfloat16):
        pairs = Reading(model.network, Lesson(batch_of(model), {})).clean
        found = pairs.all_cosines[0]
    assert found.equal(pairs.text_embeddings @ pairs.image_embeddings.T)
