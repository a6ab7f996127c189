from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest
import torch
import transformers
from modeling.tiny import (
    ENCODERS,
    IMAGES,
    RECORDS,
    SMALL,
    Pixels,
    batch_of,
    save_detector,
    tiny_model,
    tiny_recipe,
)

from vlops.core.architecture import Regions, Vision
from vlops.export.graphs import ImageGraph
from vlops.modeling.encoders import image_encoder
from vlops.modeling.fusion import CoAttention, Experts
from vlops.modeling.reading import Lesson, Reading
from vlops.modeling.stack import Packing, Shape, Stream
from vlops.tasks import TASKS

SHAPE = Shape(width=8, heads=2, hidden_width=16, dropout=0)
DETECTED = {"vision": {"regions": {"detector": "detr", "least": 1, "most": 6}}, "word_width": 8}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    save_detector(folder / "detr")
    return folder


def predictions(model, task, records):
    pairs = Reading(model.network, Lesson(batch_of(model, task, records), {})).clean
    return model.heads[TASKS[task].head].predict(pairs)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [(name, {}) for name in ENCODERS] + [(name, DETECTED) for name in ("oscar", "vilbert", "vlmo")],
)
@torch.no_grad()
def test_padding_and_batch_mates_change_no_prediction(recipe, settings, root):
    model = tiny_model(recipe, root, **settings)
    if settings:
        real = Reading(model.network, Lesson(batch_of(model), {})).sight.mask
        assert len(real.sum(dim=1).unique()) > 1, "Some images' regions must be padded."
    for task in {*tiny_recipe(recipe).tasks} - {"pairs", "zero_shot"}:
        alone = torch.cat([predictions(model, task, [record]) for record in RECORDS])
        torch.testing.assert_close(predictions(model, task, RECORDS), alone, atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_dropping_the_padding_changes_no_real_state(root, monkeypatch):
    graph = ImageGraph(tiny_model("oscar", root, **DETECTED), ["matching"], root).eval()
    pixels = torch.from_numpy(Pixels(64).read(IMAGES))
    states, embeddings, _, real = graph(pixels)
    monkeypatch.setattr(
        Packing, "__init__", lambda self, mask: vars(self).update(mask=mask, _real=None)
    )
    padded = graph(pixels)
    assert not real.all()
    torch.testing.assert_close((padded[0][real], padded[1]), (states[real], embeddings))


@torch.no_grad()
def test_two_images_are_compared_with_each_other_and_in_their_order():
    model = tiny_model("uniter")
    both, turned, other = (
        replace(RECORDS[n], images=(IMAGES[left], IMAGES[right]))
        for n, left, right in ((0, 0, 1), (0, 1, 0), (1, 2, 3))
    )
    together = predictions(model, "pairs", [other, both, turned])[::2]
    torch.testing.assert_close(together[1], predictions(model, "pairs", [both])[0])
    assert not torch.allclose(together[1], together[2], atol=1e-4)


@torch.no_grad()
def test_the_joint_stack_is_bert_over_words_and_regions(tmp_path):
    config = transformers.BertConfig(vocab_size=200, initializer_range=0.3, **SMALL)
    bert = transformers.BertModel(config).eval()
    bert.save_pretrained(tmp_path / "bert")
    model = tiny_model("uniter", tmp_path, text={"backbone": "bert"})
    batch = batch_of(model)
    pairs = Reading(model.network, Lesson(batch, {})).clean
    for row, image in enumerate(batch.image_index):
        words = bert.embeddings(batch.ids[row][batch.mask[row]][None])
        inputs = torch.cat([words, pairs.images.states[image][None]], dim=1)
        ours = [pairs.fused.texts.states[row][batch.mask[row]], pairs.fused.images.states[row]]
        expected = bert.encoder(inputs).last_hidden_state[0]
        torch.testing.assert_close(torch.cat(ours), expected, atol=1e-4, rtol=1e-4)


def streams():
    torch.manual_seed(0)
    return Stream(torch.randn(1, 3, 8)), Stream(torch.randn(1, 2, 8)), torch.tensor([0])


def reached(modules):
    return [any(p.grad is not None and p.grad.any() for p in one.parameters()) for one in modules]


def test_a_tokens_modality_picks_its_expert():
    experts, (texts, images, index) = Experts(SHAPE, layers=2, joint_layers=1), streams()
    groups = [block.feed_forward for block in experts.blocks], experts.image_experts
    for output, expected in (
        (lambda: experts.alone(texts, False), [[True, True], [False, False], [False]]),
        (lambda: experts.alone(images, True), [[False, False], [True, True], [False]]),
        (lambda: experts.join(texts, images, index).texts, [[True, False], [True, False], [True]]),
    ):
        experts.zero_grad()
        output().states[..., 0].sum().backward()
        assert [reached(group) for group in (*groups, experts.joint_experts)] == expected


def test_co_attention_reads_the_other_sides_previous_states():
    fusion, (texts, images, index) = CoAttention(SHAPE, layers=1, shared=False), streams()
    fusion.join(texts, images, index).images.states[..., 0].sum().backward()
    sides = fusion.text_reads, fusion.blocks, fusion.image_reads, fusion.image_side
    assert reached(sides) == [False, False, True, True]


def test_a_detector_keeps_apart_the_batches_of_two_threads(root):
    vision = Vision(backbone="detr", image_size=64, regions=Regions(detector="detr"))
    encoder = image_encoder(vision, False, root.joinpath).eval()
    batches = torch.from_numpy(Pixels(64).read(IMAGES)).chunk(2)
    alone, both_started = list(map(encoder, batches)), Barrier(2, timeout=60)

    def wait(*_):
        both_started.wait()

    encoder.model.register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as threads:
        torch.testing.assert_close(list(threads.map(encoder, batches)), alone)


@torch.no_grad()
def test_regions_are_the_detectors_best_with_the_features_inside_them(root):
    regions = Regions(detector="detr", least=2, most=6)
    vision = Vision(backbone="detr", image_size=64, regions=regions)
    encoder = image_encoder(vision, False, root.joinpath).eval()
    pixels = torch.from_numpy(Pixels(64).read(IMAGES))
    detr = transformers.DetrForObjectDetection.from_pretrained(root / "detr").eval()
    images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    found = transformers.DetrImageProcessor().post_process_object_detection(detr(images), 0)
    maps, _ = detr.model.backbone(images, torch.ones(4, 64, 64))[-1]
    for rows, theirs, cells in zip(encoder(pixels), found, maps, strict=True):
        features, boxes, classes = rows[1:].split([16, 4, 9], dim=-1)
        count = int((theirs["scores"] > 0.2).sum().clamp(2, 6))
        best = theirs["scores"].argsort(descending=True)[:count]
        assert not rows[1 + count :].any()
        torch.testing.assert_close(boxes[:count], theirs["boxes"][best].clamp(0, 1))
        assert classes[:count, 1:].argmax(dim=1).tolist() == theirs["labels"][best].tolist()
        fine = cells.repeat_interleave(100, 1).repeat_interleave(100, 2)
        left, top, right, bottom = (boxes[0] * fine.shape[1]).round().int()
        inside = fine[:, top:bottom, left:right].mean(dim=(1, 2))
        torch.testing.assert_close(features[0], inside, atol=0.01, rtol=0.02)
