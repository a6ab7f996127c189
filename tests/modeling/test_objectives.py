"""Each loss against a library that has it, or a slow and literal reading of its formula."""

import math
from statistics import fmean

import ot
import pytest
import torch
from modeling.tiny import RECORDS, batch_of, tiny_model
from torchvision.ops import box_iou

from vlops.modeling.corruption import Vocabulary, choose_regions, mask_tokens, swap_half
from vlops.modeling.encoders.backbones import cell_boxes
from vlops.modeling.heads import OBJECTIVES
from vlops.modeling.objectives.alignment import distilled_loss, transport_distance, transport_plan
from vlops.modeling.reading import Keys, Lesson, Reading
from vlops.modeling.stack import Stream


@pytest.fixture(scope="module")
def model():
    return tiny_model("oscar")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)
    with torch.no_grad():
        yield


def take(model, objective, task="retrieval"):
    head, method = OBJECTIVES[objective]
    reading = Reading(model.network, Lesson(batch_of(model, task), {}))
    return reading, model.heads[head], getattr(model.heads[head], method)(reading).loss.item()


def surprise(logits, column):
    return -math.log(math.exp(logits[column]) / sum(map(math.exp, logits)))


def close(values):
    return pytest.approx(fmean(map(float, values)), rel=1e-4, abs=1e-6)


def test_transport_agrees_with_pot_and_gives_padding_no_mass():
    lengths = [(7, 5), (3, 2), (1, 4)]
    rows, columns = (
        torch.arange(7) < torch.tensor(side)[:, None] for side in zip(*lengths, strict=True)
    )
    words, regions = torch.randn(3, 7, 3), torch.randn(3, 7, 3)
    costs = 1 - torch.cosine_similarity(words[:, :, None], regions[:, None], dim=-1)
    plans = transport_plan(costs, rows, columns)
    distances = transport_distance(Stream(words, rows), Stream(regions, columns))
    for (m, n), cost, plan, distance in zip(lengths, costs, plans, distances, strict=True):
        assert distance == pytest.approx(ot.emd2([], [], cost[:m, :n].numpy()), abs=0.01)
        torch.testing.assert_close(plan.sum(dim=1)[:m], torch.full((m,), 1 / m))
        torch.testing.assert_close(plan.sum(0)[:n], torch.full((n,), 1 / n), atol=0.01, rtol=0)
        assert not plan[m:].any() and not plan[:, n:].any()


def test_word_region_alignment_pulls_true_pairs_and_pushes_swapped_ones(model):
    reading, _, loss = take(model, "word_region")
    fused, own = reading.swapped.fused, reading.batch.image_index
    signs = [1 if one else -1 for one in reading.swapped.image_index == own]
    assert set(signs) == {1, -1}
    assert loss == close(transport_distance(fused.texts, fused.images) * torch.tensor(signs))


def test_random_matching_is_two_way_cross_entropy(model):
    reading, head, loss = take(model, "random_matching")
    truths = reading.batch.positive[range(len(RECORDS)), reading.swapped.image_index]
    logits = head.head(reading.swapped.pooled)
    assert loss == close(surprise([0, x], int(t)) for x, t in zip(logits, truths, strict=True))


def test_tag_matching_tells_swapped_tags_from_an_images_own(model):
    reading, head, loss = take(model, "tag_matching")
    pairs, own = reading.with_swapped_tags()
    unchanged = (pairs.images.states == reading.clean.images.states).flatten(1).all(dim=1)
    assert own.tolist() == unchanged.tolist() and not own.all()
    rows = zip(head.head(pairs.pooled), own[pairs.image_index], strict=True)
    assert loss == close(surprise([0, logit], int(truth)) for logit, truth in rows)


def test_masked_language_is_cross_entropy_at_the_hidden_tokens_with_tied_words(model):
    reading, head, loss = take(model, "masked_language")
    pairs, chosen = reading.with_masked_text(head.vocabulary)
    logits = head.head(pairs.fused.texts.states) @ model.network.text_embedder.words.weight.T
    assert loss == close(
        surprise(logits[r, c], reading.batch.ids[r, c]) for r, c in chosen.nonzero()
    )


@pytest.mark.parametrize("objective", ["region_features", "region_classes", "region_distributions"])
def test_masked_regions_follow_their_formulas(model, objective):
    reading, head, loss = take(model, objective)
    (pairs, chosen), terms = reading.with_masked_image, []
    for row, image in enumerate(pairs.image_index):
        for region in chosen[image].nonzero()[:, 0]:
            output = head.head(pairs.fused.images.states[row, region])
            chances = reading.classes[image, region]
            if objective == "region_features":
                guess = model.network.image_embedder.project.weight.T @ output + head.bias
                terms += (guess - reading.sight.features[image, region]) ** 2
            elif objective == "region_classes":
                terms.append(surprise(output, 1 + chances[1:].argmax()))
            else:
                terms += (p and p * (p.log() + surprise(output, c)) for c, p in enumerate(chances))
    assert loss == close(terms)
    assert torch.equal(pairs.texts.states, reading.clean.texts.states), "Only one side is masked."


def test_a_choice_competes_only_with_those_of_its_own_record(model):
    reading, head, loss = take(model, "choosing", "choice")
    scores = head.predict(reading.clean).split([len(record.choices) for record in RECORDS])
    assert loss == close(surprise(s, r.right_choice) for s, r in zip(scores, RECORDS, strict=True))


def test_referring_is_cross_entropy_over_regions_and_the_error_of_the_right_one(model):
    reading, head, loss = take(model, "referring", "referring")
    boxes, terms = cell_boxes(5), []
    for record, states in zip(RECORDS, reading.clean.fused.images.states, strict=True):
        wanted = torch.tensor([record.regions[0].box]) / 100
        right = box_iou(boxes, wanted).argmax()
        error = (boxes[right] - wanted).abs().sum()
        terms.append(surprise(head.score(states[:5])[:, 0], right) + 2 * error)
    assert loss == close(terms)


def test_distillation_blends_the_truth_with_the_teachers_opinion():
    owners = torch.tensor([[1, 10], [2, 20], [1, 30], [4, 20], [5, 50]])
    teacher, student = (Keys(*torch.randn(2, n, 4), owners[:n]) for n in (5, 2))
    truths, terms = [[0.5, 0, 0.5, 0, 0], [0, 0.5, 0, 0.5, 0]], []
    for asks, answers in (("images", "texts"), ("texts", "images")):
        keys = getattr(teacher, answers)
        for row, truth in enumerate(truths):
            own, theirs = (3 * keys @ getattr(one, asks)[row] for one in (student, teacher))
            targets = [0.6 * y + 0.4 * math.exp(-surprise(theirs, k)) for k, y in enumerate(truth)]
            terms.append(sum(target * surprise(own, k) for k, target in enumerate(targets)))
    assert distilled_loss(student, teacher, torch.tensor(3.0), 0.4).item() == close(terms)


@pytest.mark.parametrize(("unit", "share"), [("word", 0.15), ("span", 0.19)])
def test_a_words_pieces_are_masked_together(unit, share):
    words = torch.tensor([-1, *torch.arange(80) // 2, -1]).repeat(500, 1)
    _, chosen = mask_tokens(torch.full_like(words, 7), words, Vocabulary(100, 3), unit)
    assert not chosen[:, [0, -1]].any() and chosen.any(dim=1).all()
    whole = chosen[:, 1:-1:2]
    assert torch.equal(whole, chosen[:, 2:-1:2])
    assert whole.float().mean() == pytest.approx(share, abs=0.015)
    followed = whole[:, 1:][whole[:, :-1]].float().mean()
    assert followed > 0.5 if unit == "span" else followed < 0.2


def test_cells_are_masked_singly_as_a_block_or_by_their_code():
    codes = torch.randint(1, 6, (200, 65))
    classes = torch.nn.functional.one_hot(codes, 6).float()
    classes[:, 0] = 0
    boxes = cell_boxes(65).expand(200, -1, -1)
    single, block, coded = (choose_regions(boxes, classes, u) for u in ("region", "block", "code"))
    assert not (single | block | coded)[:, 0].any()
    assert single[:, 1:].float().mean() == pytest.approx(0.15, abs=0.01)
    for grid, same, own in zip(block[:, 1:].view(-1, 8, 8), coded, codes, strict=True):
        assert grid.sum() == grid.any(dim=0).sum() * grid.any(dim=1).sum() >= 9
        assert torch.equal(same[1:], own[1:] == own[same][0])


def test_half_are_swapped_and_never_for_another_positive():
    positive = torch.tensor([[True, True, False], [True, True, True]]).repeat(1000, 1)
    columns = swap_half(torch.zeros(2000, dtype=torch.int64), positive)
    assert set(columns[::2].tolist()) == {0, 2} and not columns[1::2].any()
    assert (columns[::2] == 2).float().mean() == pytest.approx(0.5, abs=0.05)


def test_a_match_is_marked_down_by_the_nearest_of_the_newest_references():
    model = tiny_model("clip", references=20).train()
    for _ in range(6):
        reading, head, _ = take(model, "matching")
    pairs, expected = reading.clean, []
    images, texts = pairs.image_embeddings, pairs.text_embeddings
    for text, image in zip(texts, images[pairs.image_index], strict=True):
        sides = texts.repeat(5, 1) @ image, torch.cat([images.repeat(6, 1), 0 * images[:2]]) @ text
        hubness = sum(fmean(sorted(cosines.tolist())[-16:]) for cosines in sides)
        expected.append(25 * (text @ image - 0.6 * hubness) - head.centre)
    torch.testing.assert_close(head.predict(pairs), torch.stack(expected), atol=1e-4, rtol=0)
