import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from vlops.tasks.text_metrics import bleu, cider_d, rouge_l, words


def corpus(seed):
    """Few words, so that phrases recur. Odd seeds write short, which BLEU penalises."""
    draw = random.Random(seed)

    def sentence(shortest, longest):
        return " ".join(draw.choices("a red dog runs".split(), k=draw.randint(shortest, longest)))

    candidates = ["", "unseen words", *(sentence(1, 7 if seed % 2 else 20) for _ in range(40))]
    return candidates, [[sentence(1, 15) for _ in range(draw.randint(1, 5))] for _ in candidates]


@pytest.mark.parametrize("seed", range(4))
def test_the_metrics_agree_with_pycocoevalcap(seed):
    candidates, references = corpus(seed)
    theirs = dict(enumerate(references)), {n: [text] for n, text in enumerate(candidates)}

    assert bleu(candidates, references) > 0.01
    assert bleu(candidates, references) == pytest.approx(Bleu().compute_score(*theirs)[0][3])
    assert rouge_l(candidates, references) == pytest.approx(Rouge().compute_score(*theirs)[1])
    assert cider_d(candidates, references) == pytest.approx(Cider().compute_score(*theirs)[1])


def test_case_and_punctuation_do_not_count():
    candidates = ["A dog runs, fast.", "Two cats sit there!"]
    references = [["a dog runs fast"], ["two cats sit there ."]]

    assert bleu(candidates, references) == 1
    assert rouge_l(candidates, references) == [1, 1]
    assert cider_d(candidates, references) == pytest.approx([10, 10])


def test_nothing_scores_zero():
    assert (bleu([], []), rouge_l([], []), cider_d([], [])) == (0, [], [])
    empty = ["", "...", "a dog", "a cat"], [["a dog"], [""], ["?"], []]
    assert (bleu(*empty), rouge_l(*empty), cider_d(*empty)) == (0, [0] * 4, [0] * 4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('The man\'s "T-shirt" isn\u2019t red.', "the man 's t-shirt is n't red"),
        ("The dog 's toys , is n't it ?", "the dog 's toys is n't it"),
        ("One cannot -- or can't -- 'sit'", "one can not or ca n't sit"),
        ("1,000 cats,dogs & 3.5% at 10:30", "1,000 cats dogs & 3.5 % at 10:30"),
        ("„Ein Ma\u0308dchen“ läuft über die Straße…", "ein mädchen läuft über die straße"),
        ("कुत्ता दौड़ता है।", "कुत्ता दौड़ता है"),
    ],
)
def test_words(text, expected):
    assert words(text) == expected.split()


def test_text_without_spaces_is_scored_by_character():
    assert rouge_l(["一只狗在草地上跑。"], [["一只狗在草地上奔跑。"]])[0] > 0.9
