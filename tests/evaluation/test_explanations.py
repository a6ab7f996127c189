"""The judges of explanations, as small models with random weights."""

import io
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
import transformers
from modeling.tiny import SMALL, TEXTS, save_aligned
from PIL import Image
from torch.nn.functional import cosine_similarity

from vlops import api
from vlops.core.errors import UsageError
from vlops.core.records import Record
from vlops.evaluation.explanations.attack import Probe, evenly, plan_attack, sameness, score_attack
from vlops.evaluation.explanations.bertscore import bertscore
from vlops.evaluation.explanations.encoder import TextEncoder
from vlops.evaluation.explanations.predictor import Predictor
from vlops.evaluation.explanations.retriever import Retriever
from vlops.evaluation.explanations.study import study_records
from vlops.modeling.tokenizer import learn_tokenizer

COLOURS = ("red", "blue")
SHAPES = ("circle", "square", "cross", "triangle", "zebras", "top")
SETTINGS = api.StudySettings(
    **dict.fromkeys(("scorer", "predictor", "embedder"), "bert"),
    **{"retriever": "Siglip", "scorer_layer": 1, "steps": 40, "learning_rate": 3e-3, "queries": 3},
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("judges")
    save_aligned(root / "Siglip", "Siglip")
    tokenizer = learn_tokenizer([*TEXTS, *SHAPES, "it is"], 128)
    config = transformers.BertConfig(vocab_size=tokenizer.get_vocab_size(), **SMALL)
    transformers.BertModel(config).save_pretrained(root / "bert")
    transformers.BertTokenizer(vocab=tokenizer.get_vocab()).save_pretrained(root / "bert")
    return root


def alone(root, text, layer=-1):
    """A text's states from transformers, with no batch and no padding."""
    model = transformers.AutoModel.from_pretrained(root / "bert")
    inputs = transformers.AutoTokenizer.from_pretrained(root / "bert")(text, return_tensors="pt")
    return model(**inputs, output_hidden_states=True).hidden_states[layer][0].detach()


def picture(digest):
    return Image.fromarray(
        np.random.default_rng(int(digest)).integers(256, size=(32, 32, 3), dtype="u1")
    )


def read(digest):
    picture(digest).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def records(numbers):
    """Only the explanation tells the answer, which goes by the photo's number."""
    return [
        Record(
            str(n),
            (str(n),),
            question=f"the {SHAPES[n // 2 % 6]}",
            answers=(COLOURS[n % 2],),
            explanations=(f"it is {COLOURS[n % 2]}",),
        )
        for n in numbers
    ]


def study(root, reply, studied=None, training=None, **changes):
    """`reply` gives an answer and an explanation for a photo's number."""
    calls = []

    def ask(probes):
        calls.append(probes)
        replies = (zip(("answer", "explanation"), reply(int(p.photo)), strict=True) for p in probes)
        return {p: {"answers": [dict(one)]} for p, one in zip(probes, replies, strict=True)}

    studied, training = studied or records(range(12)), training or records(range(20, 44))
    found = study_records(studied, training, ask, read, root, SETTINGS.model_copy(update=changes))
    [probes] = calls
    assert len(probes) == len(set(probes))
    return found


def figure(value, count):
    return {"value": pytest.approx(value, abs=1e-5), "count": count}


def test_bertscore_follows_its_formula(root):
    def f1(*texts):
        said, human = (alone(root, text, layer=1) for text in texts)
        precision, recall = (
            np.mean([max(cosine_similarity(a, b, dim=0) for b in other) for a in one[1:-1]])
            for one, other in ((said, human), (human, said))
        )
        return 2 * precision * recall / (precision + recall)

    candidates = [TEXTS[0], TEXTS[1], TEXTS[2], "", TEXTS[0]]
    references = [TEXTS[1:3], TEXTS[3:], TEXTS, TEXTS, [" "]]
    expected = [max(f1(TEXTS[0], t) for t in TEXTS[1:3]), f1(TEXTS[1], TEXTS[3]), 1, 0, 0]
    scores = bertscore(TextEncoder(root / "bert", 1), candidates, references)
    assert scores == pytest.approx(expected, abs=1e-5)


def test_the_predictor_is_seeded(root):
    def weights(seed):
        settings = SETTINGS.model_copy(update={"steps": 2, "seed": seed})
        lessons = [(("", text), text) for text in TEXTS]
        return Predictor(TextEncoder(root / "bert"), lessons, settings).head[-1].weight

    assert torch.equal(weights(0), weights(0))
    assert not torch.equal(weights(0), weights(1))


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_the_retriever_gives_its_checkpoints_cosines(tmp_path, kind):
    model, tokenizer = save_aligned(tmp_path, kind)
    if kind == "Siglip":
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id("<pad>"), length=32)
    pixels = torch.tensor(np.stack([picture(n) for n in "012"])).permute(0, 3, 1, 2) / 127.5 - 1
    outputs = [model(torch.tensor([tokenizer.encode(text).ids]), pixels) for text in TEXTS]
    expected = torch.cat([one.image_embeds @ one.text_embeds.T for one in outputs], dim=1)
    cosines = Retriever(tmp_path, read).cosines("012", TEXTS)
    np.testing.assert_allclose(cosines, expected.detach(), atol=1e-5)


def test_the_attack_asks_about_the_nearest_in_both_directions():
    cosines = np.array([[0.1, 0.9, 0.5], [0.7, 0.2, 0.3]])
    plan = plan_attack(cosines, "ab", "xyz", queries=2)
    spelled = {name: [" ".join(map("".join, q)) for q in some] for name, some in plan.items()}
    assert spelled == {
        "similar_photos": ["bx ax", "ay by"],
        "similar_questions": ["ay az ax", "bx bz by"],
    }
    assert evenly(range(10), 4) == [0, 2, 5, 7]


def test_the_attack_follows_its_formula(root):
    assert sameness(torch.tensor([[2.0, 0], [1, 0], [-1, 0]])) == pytest.approx(1 / 3)
    queries = [[Probe(str(n), question) for n in range(12)] for question in "ab"]
    said = {p: TEXTS[int(p.photo) % (4 if p.question == "a" else 3)] for q in queries for p in q}
    means = {text: alone(root, text).mean(dim=0) for text in TEXTS}

    def literal(k):
        pairs = [pair for query in queries for pair in combinations(query[:k], 2)]
        cosines = [cosine_similarity(means[said[a]], means[said[b]], dim=0) for a, b in pairs]
        return sum(max(0, float(one)) for one in cosines) * 2 / (k * (k - 1)) / len(queries)

    scores = score_attack(TextEncoder(root / "bert"), queries, said)
    assert scores == pytest.approx({5: literal(5), 10: literal(10)}, abs=1e-5)


def test_a_model_that_always_says_the_same_is_found_out(root):
    scores = study(root, lambda photo: ("Red", "it is red"))["scores"]

    assert scores["bertscore"]["filtered"] == figure(1, 6)
    assert scores["bertscore"]["unfiltered"]["value"] < 0.99
    assert scores["explain_predict"] == {"generated": figure(0.5, 12), "human": figure(1, 12)}
    directions = ["similar_photos@5", "similar_photos@10", "similar_questions@5"]
    assert scores["attack"] == dict.fromkeys(directions, figure(1, 3))


def test_a_model_that_looks_at_the_photo_is_less_biased(root):
    attack = study(root, lambda photo: ("red", TEXTS[photo % 4]), steps=0)["scores"]["attack"]

    assert attack["similar_photos@10"]["value"] < 0.99
    assert attack["similar_questions@5"] == figure(1, 3)


def test_an_answer_that_is_a_sentence_is_judged_by_bertscore(root):
    vcr = {"context": TEXTS[1], "choices": ("it is",), "right_choice": 0, "tags": ("rationale",)}
    studied = [Record(str(n), (str(n),), question="the top", **vcr) for n in range(3)]
    answers = [TEXTS[1], TEXTS[1].replace("left", "red"), "zebras"]
    found = study(root, lambda photo: (answers[photo], "it is"), studied)

    assert found["scores"] == {
        "bertscore": {
            "unfiltered": figure(1, 3),
            "filtered": figure(1, 2),
            "answer_accuracy": figure(2 / 3, 3),
        }
    }
    assert "sentences" in found["left_out"]["explain_predict"]
    assert "needs 5" in found["left_out"]["attack"]


def test_what_cannot_be_measured_is_said_and_not_scored(root):
    activities = [replace(record, question=None) for record in records(range(6))]
    found = study(root, lambda photo: ("", ""), activities, activities, retriever="absent")

    nothing = {"unfiltered": figure(0, 6), "filtered": {"value": None, "count": 0}}
    assert (found["scores"], found["unexplained"]) == ({"bertscore": nothing}, 6)
    assert "other photos" in found["left_out"]["explain_predict"]
    assert "no questions" in found["left_out"]["attack"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scorer_layer": 3}, "no layer 3"),
        ({"retriever": "bert"}, "CLIP or SigLIP"),
        ({"embedder": "Siglip"}, "like BERT"),
    ],
)
def test_a_wrong_judge_is_refused_before_anything_is_generated(root, changes, message):
    with pytest.raises(UsageError, match=message):
        study(root, pytest.fail, **changes)
