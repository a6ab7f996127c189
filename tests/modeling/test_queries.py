"""The decoder of queries and its losses, against transformers' DETR and their own formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from modeling.tiny import IMAGES, RECORDS, SMALL, Pixels, batch_of, save_detector, tiny_model
from pycocotools import mask as rle
from torchvision.ops import generalized_box_iou, sigmoid_focal_loss
from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss, dice_loss

from vlops.core.errors import RefusedError, UsageError
from vlops.core.recipes import Phase
from vlops.core.records import Record, Region
from vlops.modeling.encoders.detector import corners
from vlops.modeling.model import Model
from vlops.modeling.objectives import sets
from vlops.modeling.objectives.segmenting import mask_loss
from vlops.modeling.reading import Lesson, Reading
from vlops.tasks import TASKS
from vlops.training.loop import _optimizer
from vlops.training.stage import _teaches
from vlops.training.steps import Step

CLASSES = ["circle", "blue square", "cross", "a", "b", "c", "d", "e"]
MASK = rle.encode(np.asfortranarray(np.tri(100, dtype="u1")))["counts"].decode()
PHOTOS = [
    Record(str(n), (image,), size=(100, 100), regions=(Region((9 * n, 5, 60, 50), "yes"),) * n)
    for n, image in enumerate(IMAGES)
]
BY_TASK = {
    "detection": PHOTOS,
    "open_detection": PHOTOS,
    "segmentation": [replace(r, regions=(replace(r.regions[0], mask=MASK),)) for r in RECORDS],
    "text": [replace(record, images=()) for record in RECORDS],
}
PAIRS = [("mdetr", task) for task in ("grounding", "referring", "segmentation", "vqa")] + [
    ("unit", task) for task in ("detection", "vqa", "choice", "text")
]


def predictions(model, task, records):
    head = TASKS[task].head
    reading = Reading(model.network.for_head(head), Lesson(batch_of(model, task, records), {}))
    return model.heads[head].predict(reading.clean)


def from_detr(root, **queries):
    settings = {
        "vision": {"backbone": "detr", "pretrained": True},
        "queries": {"start": "detr", "layers": 1, "things": 9, "task_embeddings": False} | queries,
        **{"width": 32, "heads": 8, "expansion": 1},
    }
    model = tiny_model("unit", root, **settings)
    # In another order than DETR's own, since classes are matched by name.
    labels = model.description.labels | {"detection": CLASSES[::-1]}
    return Model(model.description.model_copy(update={"labels": labels}), model.tokenizer, root)


@pytest.mark.parametrize("shared", [True, False])
@torch.no_grad()
def test_with_detrs_weights_the_blocks_give_detrs_outputs(tmp_path, shared):
    detr = save_detector(tmp_path / "detr")
    pixels = torch.from_numpy(Pixels(64).read(sorted(IMAGES))).permute(0, 3, 1, 2) / 127.5 - 1
    theirs = detr(pixels)
    records = sorted(PHOTOS, key=lambda record: record.images)
    ours = predictions(from_detr(tmp_path, shared=shared).eval(), "detection", records)
    chances = theirs.logits.softmax(dim=-1)[..., :-1].flip(-1)
    expected = torch.cat([corners(theirs.pred_boxes), chances], dim=-1)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UsageError, match="9 at most"):
        from_detr(tmp_path, things=10)


@torch.no_grad()
def test_the_text_tower_is_roberta(tmp_path):
    roberta = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=200, **SMALL)).eval()
    roberta.save_pretrained(tmp_path / "roberta")
    network = tiny_model("mdetr", tmp_path, text={"backbone": "roberta", "layers": 2}).network
    ids, mask = torch.arange(5, 12)[None], torch.ones(1, 7, dtype=torch.bool)
    ours = network.text_stack(network.text_embedder(network.read(ids, mask), mask)).states
    torch.testing.assert_close(ours, roberta(ids).last_hidden_state, atol=1e-5, rtol=1e-4)


@pytest.fixture
def guesses():
    """Two layers of seven queries, on three images with 3, 0 and 2 things of 4 classes."""
    torch.manual_seed(0)
    logits, boxes = 3 * torch.randn(3, 2, 7, 5), 0.1 + 0.5 * torch.rand(3, 2, 7, 4)
    real = torch.arange(3) < torch.tensor([[3], [0], [2]])
    classes, wanted = torch.randint(4, (3, 3)), 0.1 + 0.5 * torch.rand(3, 3, 4)
    names = torch.eye(4)[classes] * real[..., None]
    targets = [
        {"class_labels": classes[row][own], "boxes": wanted[row][own]}
        for row, own in enumerate(real)
    ]
    return logits, boxes, names, corners(wanted), real, targets


def test_the_matcher_and_the_losses_of_each_layer_are_transformers(guesses):
    logits, boxes, names, wanted, real, targets = guesses
    matches, matcher = sets.match(logits, boxes, names, wanted, real), HungarianMatcher(1, 5, 2)
    criterion, expected = ImageLoss(matcher, 4, 0.1, ["labels", "boxes"]), torch.zeros(2)
    for layer in range(2):
        outputs = {"logits": logits[:, layer], "pred_boxes": boxes[:, layer]}
        for row, theirs in enumerate(matcher(outputs, targets)):
            own = (matches.rows == row) & (matches.layers == layer)
            torch.testing.assert_close((matches.queries[own], matches.things[own]), theirs)
        losses = criterion(outputs, targets)
        expected += torch.stack(
            [losses["loss_ce"], 5 * losses["loss_bbox"] + 2 * losses["loss_giou"]]
        )
    named, weights = sets.name_loss(logits, names, matches)
    ours = torch.stack([named / weights, sets.box_loss(boxes, wanted, matches) / real.sum()])
    torch.testing.assert_close(ours, expected)
    some = corners(boxes[0, 0])
    torch.testing.assert_close(
        sets.generalized_iou(some, wanted[0]), generalized_box_iou(some, wanted[0])
    )


def test_soft_tokens_and_alignment_follow_their_formulas(guesses):
    logits, boxes, _, wanted, real, _ = guesses
    mask = torch.arange(4) < torch.tensor([[4], [2], [3]])
    covered = torch.tensor([[1.0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]) * real[..., None]
    names, likeness = torch.nn.functional.normalize(covered, p=1, dim=-1), torch.randn(3, 2, 7, 4)
    matches, soft, aligned = sets.match(logits, boxes, names, wanted, real), 0, 0
    for row, layer in np.ndindex(3, 2):
        own = {q: g for r, n, q, g in torch.stack(matches, 1).tolist() if (r, n) == (row, layer)}
        scores = likeness[row, layer][:, mask[row]]
        for query, log_chances in enumerate(logits[row, layer].log_softmax(dim=-1)):
            if query not in own:
                soft -= 0.1 * log_chances[-1]
                continue
            soft -= names[row, own[query]] @ log_chances[:-1]
            tokens = covered[row, own[query]].nonzero()[:, 0]
            aligned += scores[query].logsumexp(0) - scores[query, tokens].mean()
        for token, column in enumerate(scores.T):
            if queries := [query for query, thing in own.items() if covered[row, thing, token]]:
                aligned += column.logsumexp(0) - column[queries].mean()
    torch.testing.assert_close(sets.name_loss(logits, names, matches)[0], soft)
    torch.testing.assert_close(sets.alignment_loss(likeness, mask, names, matches), aligned / 2)


def test_the_mask_loss_is_focal_plus_dice():
    logits, wanted = torch.randn(3, 8, 8), (torch.rand(3, 8, 8) > 0.5).float()
    focal = sigmoid_focal_loss(logits, wanted).mean(dim=(1, 2)).sum()
    expected = focal + dice_loss(logits, wanted.flatten(1), 1)
    torch.testing.assert_close(mask_loss(logits, wanted), expected)


@pytest.mark.parametrize(("recipe", "task"), PAIRS)
@pytest.mark.parametrize("things", ["cells", 5])
@torch.no_grad()
def test_padding_and_batch_mates_change_no_prediction(recipe, task, things):
    model, records = tiny_model(recipe, queries={"things": things}), BY_TASK.get(task, RECORDS)
    alone = torch.cat([predictions(model, task, [record]) for record in records])
    torch.testing.assert_close(predictions(model, task, records), alone, atol=1e-4, rtol=1e-4)


def test_merged_cells_keep_the_features_of_their_square():
    vision = {"backbone": "patches", "grid": 4}
    network = tiny_model("mdetr", vision=vision, queries={"merge": 2}).network
    sight = network.sight(torch.arange(-1.0, 16)[None, :, None])
    assert sight.features[0, 1].tolist() == [2, 3, 6, 7]
    assert sight.boxes[0, 1].tolist() == [0.5, 0, 1, 0.5]
    with pytest.raises(UsageError, match="must divide"):
        tiny_model("mdetr", vision=vision, queries={"merge": 3})


def learn(model, task, records, **settings):
    phase = Phase(mix={}, steps=1, batch_size=4, learning_rate=0.1, **settings)
    lesson = Lesson(batch_of(model, task, records), {TASKS[task].head: 1})
    [loss] = Step(model, phase)(lesson).values()
    return loss, phase


@pytest.mark.parametrize(("recipe", "task"), PAIRS)
def test_a_batch_in_pieces_has_the_loss_of_the_whole(recipe, task):
    model, records = tiny_model(recipe), BY_TASK.get(task, RECORDS)
    whole, pieces = (learn(model, task, records, micro_batch_size=size)[0] for size in (None, 3))
    torch.testing.assert_close(pieces, whole)


@pytest.mark.parametrize("shared", [True, False])
def test_what_a_task_does_not_touch_does_not_move(shared):
    model = tiny_model("unit", queries={"shared": shared})
    optimizer = _optimizer(model, learn(model, "detection", PHOTOS, weight_decay=0.1)[1])
    optimizer.step()
    optimizer.zero_grad()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    learn(model, "text", BY_TASK["text"])
    optimizer.step()
    moved = {name for name, now in model.named_parameters() if not now.equal(before[name])}
    parts = {name.split(".")[1 + name.startswith("network.askers")] for name in moved}
    expected = {"text_embedder", "text_stack", "project_words", "classifying_text"}
    assert parts == expected | ({"decoder"} if shared else set())


@pytest.mark.parametrize(
    ("recipe", "task", "caption"),
    [("unit", "detection", None), ("mdetr", "open_detection", None), ("mdetr", "grounding", "red")],
)
def test_a_photo_with_no_objects_teaches_that_nothing_is_there(recipe, task, caption):
    model, empty = tiny_model(recipe), [replace(PHOTOS[0], caption=caption)]
    with torch.no_grad():
        before = predictions(model, task, empty)[..., 4:].sum()
    loss, _ = learn(model, task, empty)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert loss > 0
    assert predictions(model, task, empty)[..., 4:].sum() < before
    assert _teaches(TASKS[task], [*empty, *BY_TASK.get(task, RECORDS)])
    assert not _teaches(TASKS[task], empty)


def named(text, *spans):
    regions = (Region((0, 0, 50, 25), spans=spans),)
    return [Record("one", (IMAGES[0],), text, regions=regions, size=(100, 50))]


def test_a_span_becomes_its_tokens_whatever_is_tidied_before_it():
    model, text = tiny_model("mdetr"), "  e\u0301 red circle"
    things = batch_of(model, "grounding", named(text, (5, 15))).things
    assert things.names.tolist() == [[[0, 0, 0.5, 0.5, 0]]]
    assert things.boxes.tolist() == [[[0, 0, 0.5, 0.5]]]


@pytest.mark.parametrize(
    ("records", "cause"),
    [(named("a red", (1, 2)), "Mend its span"), (named("a " * 20, (38, 39)), "text.max_tokens")],
)
def test_a_span_that_covers_no_token_is_refused(records, cause):
    with pytest.raises(RefusedError, match=f"Record one .*{cause}"):
        batch_of(tiny_model("mdetr"), "grounding", records)
