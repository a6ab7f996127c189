"""Grounding, segmentation and detection, answered by a model whose outputs are set by hand."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from vlops.core.errors import UsageError
from vlops.core.files import digest_of
from vlops.core.preprocessing import to_tokens
from vlops.core.records import Record, Region
from vlops.modeling.tokenizer import learn_tokenizer
from vlops.tasks import TASKS
from vlops.tasks.base import NOTHING, Encoded, Query
from vlops.tasks.boxes import mask_at
from vlops.tasks.detection import class_of
from vlops.tasks.precision import average_precision

SENTENCE = "a dog and a dog in snow"
TOKENIZER = learn_tokenizer([SENTENCE], 8)
LEFT, RIGHT = (0, 0, 0.4, 1), (0.6, 0, 1, 1)
# Two queries. Token 0 is [CLS], and "snow" is cut off.
DOGS = np.array([[*LEFT, 0, 0.4, 0.5, 0, 0, 0, 0, 0], [*RIGHT, 0, 0, 0, 0, 0.3, 0.3, 0, 0]])


def encode_texts(texts):
    return [Encoded(*[NOTHING.states] * 2, None, t.offsets) for t in to_tokens(TOKENIZER, texts)]


def scores(task, records, rows, labels=()):
    """`rows` gives the head's output for an image."""
    model = SimpleNamespace(
        labels={task: labels},
        encode_texts=encode_texts,
        fuse=lambda head, pairs: [rows(image.states) for image, _ in pairs],
    )
    found = {}
    for score in TASKS[task].score(model, records, lambda some: [Encoded(d, None) for d in some]):
        found.setdefault(score.metric, []).append(score.value)
    return found


def ground(*texts):
    query = Query([NOTHING], encode_texts(texts[:1]), texts, [(200, 100)])
    [result] = TASKS["grounding"].answer(SimpleNamespace(fuse=lambda *_: [DOGS]), [query])
    return [(one["words"], one["box"], round(one["confidence"], 2)) for one in result["regions"]]


def test_grounding_gives_each_box_its_words():
    expected = [("a dog", [0, 0, 80, 100], 0.9), ("a dog", [120, 0, 200, 100], 0.6)]
    assert ground(f"  {SENTENCE}") == expected
    assert ground(SENTENCE, "a dog", "a dog", "snow") == [*expected, ("snow", None, 0)]
    with pytest.raises(UsageError, match="Text 3 is not a part"):
        TASKS["grounding"].check([SENTENCE, "Dog", "a cat"])


def test_a_boxs_words_are_given_as_they_were_typed():
    for sentence in ("a man's T-shirt", "काला कुत्ता"):
        offsets = [(n, n + 1) for n in range(len(sentence))]
        query = Query([NOTHING], [Encoded(None, None, None, offsets)], [sentence], [(9, 9)])
        model = SimpleNamespace(fuse=lambda *_: np.array([[[*LEFT, *[0.05] * 15]]]))
        [result] = TASKS["grounding"].answer(model, [query])
        assert [region["words"] for region in result["regions"]] == [sentence]


def test_a_sentence_is_known_to_name_nothing_only_if_its_regions_were_sought():
    caption, task = Record("a", (digest_of(0),), "a dog"), TASKS["grounding"]
    sought = replace(caption, size=(9, 9))
    unnamed = replace(sought, regions=(Region((0, 0, 5, 5), "dog"),))
    assert task.select([caption, sought, unnamed]) == [sought]
    assert not task.merge([sought]), "It has no phrase to score."


def test_any_box_takes_one_of_a_phrases_boxes_and_merged_boxes_takes_their_hull():
    regions = (
        Region((0, 0, 40, 100), spans=((0, 5),)),
        Region((60, 0, 100, 100), spans=((0, 5), (10, 15))),
        Region((0, 0, 40, 100), spans=((10, 11), (19, 23))),
    )
    record = Record("a", (digest_of(0),), SENTENCE, regions=regions, size=(100, 100))
    found = scores("grounding", [record], lambda _: DOGS)
    assert found["any_box_r1"] == [1, 0, 1, 0]
    assert found["any_box_r5"] == [1, 1, 1, 0]
    assert found["merged_boxes_r1"] == [0, 0, 1, 0]


def test_a_records_phrase_is_scored_where_it_stands():
    second_dog = Region((60, 0, 100, 100), spans=((10, 15),))
    record = Record("a", (digest_of(0),), SENTENCE, regions=(second_dog,), size=(100, 100))
    assert scores("grounding", [record], lambda _: DOGS)["any_box_r1"] == [1]


def test_a_premise_is_asked_before_its_hypothesis():
    record = Record("a", text="An animal moves.", context="A dog runs.", label="entailment")
    assert TASKS["text"].request(record) == ["A dog runs.", "An animal moves."]


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 1])
def test_a_mask_is_encoded_as_pycocotools_does(share):
    inside = np.random.default_rng(0).random((70, 90)) < share
    expected = rle.encode(np.asfortranarray(inside, "u1"))
    found = mask_at(np.where(inside, 1, -1).astype("f4"), (90, 70))
    assert found == {"size": [70, 90], "counts": expected["counts"].decode()}


def test_a_mask_is_scored_against_the_union_of_its_things():
    halves = [np.kron(one, np.ones((4, 4))).astype("f4") - 0.5 for one in ([[1, 0]], [[0, 1]])]
    masks = [mask_at(half, (8, 4))["counts"] for half in halves]
    regions = tuple(Region((0, 0, 4, 4), spans=((0, 3),), mask=mask) for mask in masks)
    record = Record("a", (digest_of(0),), "dog", regions=regions, size=(8, 4))
    for logits, expected in (([1, 1, 1, 1], 1), ([1, -1, 1, -1], 0.5), ([-1] * 4, 0)):
        row = np.array([*LEFT, 1, *logits], "f4")
        assert scores("segmentation", [record], lambda _, row=row: row)["mask_iou"] == [expected]


def photos(random):
    for number in range(12):
        starts = random.integers(60, size=(number % 4, 2)).tolist()
        regions = [
            Region((x, y, x + 30, y + 40), "ab"[n % 2], crowd=number == 7, attributes=("red",))
            for n, (x, y) in enumerate(starts)
        ]
        yield Record(str(number), (digest_of(number),), regions=tuple(regions), size=(100, 100))


def test_the_truth_scores_1():
    records = {record.images[0]: record for record in photos(np.random.default_rng(0))}

    def truth(image):
        things = records[image].regions
        return np.array(
            [[*np.divide(t.box, 100), t.label == "a", 1, t.label == "b"] for t in things]
        )

    found = scores("detection", list(records.values()), truth, ["a", "attribute: red", "B"])
    assert found["image_ap"] == [1] * 12
    assert found["map"] == found["ap50"] == [pytest.approx(1)]
    assert set(found["attributes"]) == {1}


def test_map_is_that_of_pycocotools_on_coco_files():
    random = np.random.default_rng(1)
    records, truth, found, results = list(photos(random)), [], [], []
    for image, record in enumerate(records):
        results.append({"regions": []})
        for region in (*record.regions, *record.regions, Region((0, 0, 30, 40), "a")):
            (x, y), score = (region.box[:2] + random.normal(0, 4, 2)).tolist(), random.random()
            box = [x, y, x + 30, y + 40]
            results[-1]["regions"].append({"box": box, "words": region.label, "confidence": score})
            names = {"image_id": image, "category_id": ord(region.label)}
            found.append(names | {"bbox": [x, y, 30, 40], "score": score})
        for region in record.regions:
            names = {"id": 1 + len(truth), "image_id": image, "category_id": ord(region.label)}
            shape = {"bbox": [*region.box[:2], 30, 40], "area": 1200, "iscrowd": region.crowd}
            truth.append(names | shape)
    coco = COCO()
    coco.dataset = {"annotations": truth, "images": [{"id": n} for n in range(12)], "info": {}}
    coco.dataset["categories"] = [{"id": ord(name)} for name in "ab"]
    coco.createIndex()
    judge = COCOeval(coco, coco.loadRes(found), "bbox")
    for step in (judge.evaluate, judge.accumulate, judge.summarize):
        step()
    ours = average_precision(records, results, class_of)
    assert 0 < ours.mean < ours.at_half < 1
    assert [ours.mean, ours.at_half] == pytest.approx(judge.stats[:2])


def test_a_photo_with_nothing_in_it_is_right_unless_a_box_is_sure():
    empty = [Record("a", size=(9, 9))] * 3
    boxes = [[{"box": [0, 0, 5, 5], "words": "a", "confidence": one}] for one in (0.2, 0.9)]
    results = [{"regions": some} for some in ([], *boxes)]
    assert average_precision(empty, results, class_of).by_image == [1, 1, 0]
