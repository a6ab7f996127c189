from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlops.core.records import Record
from vlops.tasks import TASKS
from vlops.tasks.base import Encoded
from vlops.tasks.retrieval import first_correct
from vlops.tasks.vqa import credit, normalize_answer


class Lookup:
    """A model whose every image and text has a given vector, and whose logits are products."""

    def __init__(self, vectors, labels=()):
        self.vectors, self.labels = vectors, {"vqa": labels}

    def encode_texts(self, names):
        return [Encoded(None, np.array(self.vectors[name], np.float32)) for name in names]

    def fuse(self, head, pairs):
        products = np.array([image.embedding * text.embedding for image, text in pairs])
        return products.sum(axis=1) if head == "matching" else products


def means(task, model, records, column="value"):
    scores = list(TASKS[task].score(model, records, model.encode_texts))
    metrics = {score.metric for score in scores}
    return {m: fmean(getattr(s, column) for s in scores if s.metric == m) for m in metrics}


@given(st.lists(st.booleans(), min_size=4, max_size=12))
def test_credit_is_the_mean_over_leaving_each_answer_out(agrees):
    others = (agrees[:left] + agrees[left + 1 :] for left in range(len(agrees)))
    assert credit("two", ["2" if one else "3" for one in agrees]) == pytest.approx(
        fmean(min(1, sum(o) / 3) for o in others)
    )


@pytest.mark.parametrize(
    ("typed", "normal"),
    [
        ("The Two dogs.", "2 dogs"),
        ("1,000", "1000"),
        ("dont know", "don't know"),
        ("t-shirt", "t shirt"),
        ("3.5", "3.5"),
        ("-5", "-5"),
        ("A", "a"),
    ],
)
def test_answers_are_normalised(typed, normal):
    assert normalize_answer(typed) == normal


def test_a_teams_own_labels_are_kept_apart():
    assert [credit("B+", [label]) for label in ("b+ ", "B-", "B")] == [1, 0, 0]
    assert credit("0", ["None"]) == 0


def test_answers_are_compared_by_name_and_unknown_ones_are_wrong():
    vectors = {"i": [0, 1, 0], "j": [0, 0, 1], "k": [1, 0, 0], "?": [1, 1, 1]}
    model = Lookup(vectors, labels=["x", "y", "z"])
    records = [Record(i, (i,), question="?", answers=(a,)) for i, a in ("iy", "jz", "kw")]
    assert means("vqa", model, records[:2]) == {"accuracy": 1}
    assert means("vqa", model, records[:2], "blind") == {"accuracy": 0}
    assert means("vqa", model, records) == {"accuracy": pytest.approx(2 / 3)}


def test_recall_agrees_with_sorting_every_pair():
    rng = np.random.default_rng(0)
    images = rng.normal(size=(40, 8))
    texts = images.repeat(3, axis=0) + rng.normal(size=(120, 8))
    vectors = {f"i{n}": v for n, v in enumerate(images)} | {f"t{n}": v for n, v in enumerate(texts)}
    records = [Record(str(n), (f"i{n // 3}",), caption=f"t{n}") for n in range(120)]
    scores, similarity = means("retrieval", Lookup(vectors), records), images @ texts.T
    for k in (1, 5, 10):
        to_text = fmean(i in np.argsort(-similarity[i])[:k] // 3 for i in range(40))
        to_image = fmean(t // 3 in np.argsort(-similarity[:, t])[:k] for t in range(120))
        assert scores[f"image_to_text_r{k}"] == pytest.approx(to_text)
        assert scores[f"text_to_image_r{k}"] == pytest.approx(to_image)
    assert means("retrieval", Lookup(vectors), records, "blind")["text_to_image_r1"] < 0.1


def test_a_caption_that_images_share_is_right_for_each():
    model = Lookup({"i": [1, 0], "j": [1, 0], "k": [0, 1], "dog": [1, 0], "cat": [0, 1]})
    records = [Record(i, (i,), caption=c) for i, c in (("i", "dog"), ("j", "dog"), ("k", "cat"))]
    assert set(means("retrieval", model, records).values()) == {1}


@pytest.mark.parametrize("constant", [0.0, np.nan])
def test_constant_scores_rank_last(constant):
    assert first_correct(np.full((4, 4), constant), np.eye(4, dtype=bool)).tolist() == [3] * 4
