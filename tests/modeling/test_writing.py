"""The writer and its decoding loop, against transformers' GPT-2."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from export.exporter import Eager
from modeling.tiny import IMAGES, RECORDS, TEXTS, batch_of, tiny_model

from vlops.core.recipes import Phase
from vlops.core.records import Record
from vlops.core.script import ANSWER, CAPTION, EXPLANATION, READ, Cue, Decoding, Script
from vlops.export.generating import MemoryGraph, StepGraph
from vlops.modeling.reading import Lesson
from vlops.modeling.stack import Stream
from vlops.serving.bundle import Manifest
from vlops.serving.decoding import Beam, perturbed
from vlops.serving.generating import Generator
from vlops.serving.runtime import _close
from vlops.tasks import TASKS
from vlops.tasks.base import NOTHING, Encoded, Query
from vlops.tasks.pictures import _png
from vlops.training.steps import Step

LONGEST = 9


@pytest.fixture(scope="module")
@torch.no_grad()
def twins(tmp_path_factory):
    """Our writer, and a GPT-2 with the same weights. Their texts end at many lengths."""
    root, tokenizer = tmp_path_factory.mktemp("gpt2"), tiny_model("nlx-gpt").tokenizer
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": tokenizer.get_vocab_size()}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.GPT2Config(
        **shape, **ends, add_cross_attention=True, initializer_range=0.3
    )
    torch.manual_seed(0)
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    gpt2.transformer.ln_f.bias += 1.3 * gpt2.transformer.wte.weight[0]
    gpt2.transformer.wte.weight[0] *= 1.5
    gpt2.save_pretrained(root / "gpt2")
    model = tiny_model("nlx-gpt", root, text={"backbone": "gpt2"})
    ids, mask = torch.arange(7)[None], torch.ones(1, 7, dtype=torch.bool)
    # Before any training, the image changes nothing.
    ours = logits_of(model.network, ids, mask, torch.randn(1, 5, 32))
    torch.testing.assert_close(ours, gpt2(ids).logits, atol=1e-4, rtol=1e-4)
    for block, theirs in zip(model.network.decoder.blocks, gpt2.transformer.h, strict=True):
        own, source = block.cross_attention.layer, theirs.crossattention
        weights = source.q_attn.weight, *source.c_attn.weight.chunk(2, 1), source.c_proj.weight
        for part, weight in zip((own.query, own.key, own.value, own.output), weights, strict=True):
            part.load_state_dict({"weight": weight.T, "bias": torch.zeros(32)})
    return model, gpt2


def logits_of(network, ids, mask, images):
    texts = network.encode_texts(network.read(ids, mask), mask)
    return network.logits(network.fuse(texts, Stream(images), torch.arange(len(ids))).texts.states)


def generator_of(model, **decoding):
    sessions = {"memory": Eager(MemoryGraph(model)), "step": Eager(StepGraph(model))}
    settings = {"tasks": [], "labels": {}, "image_size": 1, "decoding": Decoding(**decoding)}
    return Generator(sessions, model.tokenizer, Manifest(max_tokens=LONGEST - 1, **settings))


def prompts():
    random = np.random.default_rng(0)
    images = [
        Encoded(one, NOTHING.embedding) for one in random.normal(size=(4, 5, 32)).astype("f4")
    ]
    texts = [Encoded(random.integers(1, 200, n % 5), NOTHING.embedding) for n in range(14)]
    return [(images[n % 4], text) for n, text in enumerate(texts)]


def continued(generator, pairs):
    return generator._continue(Cue(CAPTION), pairs, LONGEST)


@torch.no_grad()
def test_the_stack_gives_gpt2s_logits(twins):
    model, gpt2 = twins
    ids, images = torch.randint(200, (3, 8)), torch.randn(3, 5, 32)
    mask = torch.arange(8) < torch.tensor([[8], [3], [5]])
    expected = gpt2(ids, encoder_hidden_states=images).logits[mask]
    ours = logits_of(model.network, ids, mask, images)[mask]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_cached_decoding_of_a_batch_is_uncached_decoding_of_each_text_alone(twins, beams):
    model, gpt2 = twins
    generator = generator_of(model, beams=beams)
    found = continued(generator, prompts())
    for (image, text), beam in zip(prompts(), found, strict=True):
        ids = torch.tensor([[*text.states, 0]])
        options = {"num_beams": beams, "early_stopping": beams > 1, "max_new_tokens": LONGEST}
        seen = torch.tensor(image.states)[None]
        [whole] = gpt2.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            encoder_hidden_states=seen,
            use_cache=False,
            **options,
        )
        assert list(beam.ids) == whole[ids.shape[1] :].tolist()
        logits = logits_of(model.network, whole[None], torch.ones_like(whole[None]) > 0, seen)
        chances = logits[0, ids.shape[1] - 1 : -1].log_softmax(-1)[range(len(beam.ids)), beam.ids]
        np.testing.assert_allclose(beam.log_chances, chances, atol=1e-4)
    rows = generator._sessions["step"].rows
    assert len(set(rows)) > 2, "Finished rows leave the batch."
    assert beams > 1 or sum(rows) == sum(len(beam.ids) for beam in found)


def test_a_sampled_text_is_the_same_alone_and_in_any_batch(twins):
    generator, other = (generator_of(twins[0], temperature=3, seed=seed) for seed in (0, 1))
    together = [beam.ids for beam in continued(generator, prompts())]
    assert together == [continued(generator, [pair])[0].ids for pair in prompts()]
    assert together != [beam.ids for beam in continued(other, prompts())]


def test_samples_follow_the_tempered_chances_of_the_likeliest():
    log_chances, settings = np.log([[0.64, 0.04, 0.16]] * 9000), Decoding(temperature=2, top_k=2)
    draws = perturbed(log_chances, settings, np.random.default_rng(0)).argmax(axis=1)
    np.testing.assert_allclose(np.bincount(draws) / 9000, [2 / 3, 0, 1 / 3], atol=0.02)


def test_only_the_answer_and_its_reason_are_learned_each_in_its_segment():
    model = tiny_model("nlx-gpt")
    record = Record("a", (IMAGES[0],), question="zebras", answers=("red", "blue", "blue"))
    records = [replace(record, explanations=(text,)) for text in ("a cross", "a " * 30)]
    batch = batch_of(model, "explanation", records)
    length, decode = int(batch.mask[0].sum()), model.tokenizer.decode
    assert decode(batch.ids[0].tolist()) == " zebras the answer is blue because a cross"
    assert batch.segments[0, :length].tolist() == [READ] + [ANSWER] * 5 + [EXPLANATION] * 4
    assert batch.written[0, :length].tolist() == [False] * 5 + [True] * 5
    assert batch.ids[0, length - 1] == 0
    assert batch.ids[1, -1] != 0, "What is cut does not end."

    network, outcomes = model.network, model(Lesson(batch, {"writing": 1, "writing_answers": 1}))
    words = network.read(batch.ids, batch.mask) + network.segments(batch.segments)
    images = network.encode_images(network.sight(network.look(batch.features)))
    states = network.fuse(network.encode_texts(words, batch.mask), images, batch.image_index)
    logits = network.logits(states.texts.states)[:, :-1].transpose(1, 2)
    errors = torch.nn.functional.cross_entropy(logits, batch.ids[:, 1:], reduction="none")
    torch.testing.assert_close(outcomes["writing"].loss, errors[batch.written[:, 1:]].mean())
    torch.testing.assert_close(outcomes["writing_answers"].loss, errors[:, 4:6].sum() / 2)


@pytest.mark.parametrize(
    ("text", "ends", "expected"),
    [
        ("red because a cross", True, ("red", "a cross", False)),
        ("red because a because b", True, ("red", "a because b", False)),
        ("a red circle", True, ("a red circle", "", False)),
        ("because zebras", True, ("", "zebras", False)),
        ("", True, ("", "", False)),
        ("red because a", False, ("red", "a", True)),
    ],
)
def test_every_output_has_a_defined_answer_and_explanation(text, ends, expected):
    generator = generator_of(tiny_model("nlx-gpt"))
    ids = (*generator._script.encode([text])[0], *[0] * ends)
    beam = Beam(0, 0, ids, (-0.1,) * len(ids), (np.arange(5.0),) * len(ids))
    generator._continue = lambda *_: [beam]
    [result] = TASKS["explanation"].answer(generator, [Query([NOTHING], [])])
    [answer] = result["answers"]
    assert (answer["answer"], answer["explanation"], "truncated" in result) == expected
    assert answer["confidence"] == pytest.approx(np.exp(-0.1 * (1 + len(expected[0].split()))))
    np.testing.assert_allclose(answer["attention"], [[0.1, 0.2], [0.3, 0.4]])


def test_the_likeliest_concepts_are_read_first_and_are_cut():
    script = Script(tiny_model("nlx-gpt").tokenizer, ["zebras", "red circle", "blue square"], 3)
    [opening] = script.openings(Cue(CAPTION), script.encode(["a cross"]), [np.array([0, 1, 2])])
    assert script.decode(opening[:, 0].tolist()) == "blue square red a cross"
    assert opening[:, 1].tolist() == [READ] * 5 + [CAPTION]


def test_a_learned_tokenizer_writes_back_any_text():
    script = Script(tiny_model("nlx-gpt").tokenizer)
    for text in (TEXTS[1], "Grün, 猫!", "<|endoftext|>"):
        [ids] = script.encode([text])
        assert script.end not in ids
        assert script.decode(ids) == text


@torch.no_grad()
def test_codes_and_their_features_convert_both_ways():
    model = tiny_model("dall-e", codes={"levels": [8, 3, 5, 4]})
    codebook, pixels = model.network.backbone, batch_of(model, "text_to_image", RECORDS).features
    codes = codebook.codes_of(codebook(pixels))
    assert codebook.features_of(codes).equal(codebook(pixels))
    torch.testing.assert_close(codebook.render(codes), codebook.reconstruct(pixels).clamp(0, 1))
    every = torch.arange(codebook.count)[None]
    with torch.autocast("cpu", torch.bfloat16):
        assert codebook.codes_of(codebook.features_of(every)).equal(every)


@pytest.mark.parametrize(
    ("recipe", "objective"),
    [("dall-e", "reconstruction"), ("dall-e", "drawing"), ("x-lxmert", "drawing")],
)
def test_pictures_in_pieces_have_the_gradients_of_the_whole(recipe, objective, monkeypatch):
    model, rows = tiny_model(recipe), []
    name = "cross_entropy" if objective == "drawing" else "smooth_l1_loss"
    loss = getattr(torch.nn.functional, name)

    def counted(found, wanted, **options):
        if options:  # The loss on a picture's text has none.
            rows.append(len(found))
        return loss(found, wanted, **options)

    monkeypatch.setattr(torch.nn.functional, name, counted)

    def learn(size):
        rows.clear()
        model.zero_grad()
        torch.manual_seed(0)
        phase = Phase(mix={}, steps=1, batch_size=4, learning_rate=1, micro_batch_size=size)
        losses = Step(model, phase)(Lesson(batch_of(model, "text_to_image"), {objective: 1}))
        return max(rows), losses, [one.grad for one in model.parameters()]

    (most, *whole), (most_at_once, *pieces) = learn(None), learn(1)
    torch.testing.assert_close(pieces, whole)
    assert 3 * most_at_once <= most


def test_a_golden_picture_is_compared_by_its_pixels():
    black, nearly, grey = ({"png": _png(np.full((4, 4, 3), n, "u1"))} for n in (0, 1, 9))
    assert _close(nearly, black, 5e-3)
    assert not _close(grey, black, 5e-3)
