import shutil

import numpy as np
import pytest

from vlops.core.errors import RefusedError, UsageError
from vlops.core.preprocessing import to_tokens
from vlops.serving.bundle import bundle_digest, verify_bundle
from vlops.serving.graphs import Graphs
from vlops.serving.runtime import MAX_TEXT_CHARACTERS, Request, Runtime


@pytest.fixture(scope="module")
def runtime(trained_once):
    return Runtime(trained_once.root / "runs/shop/export/bundle")


@pytest.fixture(scope="module")
def photos(trained_once):
    return [path.read_bytes() for path in sorted(trained_once.root.glob("scenes/images/*"))[:3]]


def test_an_answer_is_the_same_alone_and_in_a_batch(runtime, photos):
    mine = Request("retrieval", photos[:1], ["a red circle"])
    others = [
        Request("retrieval", photos[1:], ["a blue square " * 9]),
        Request("vqa", photos[:1], ["?"]),
    ]
    [alone], batched = runtime.answer([mine]), runtime.answer([*others, mine])[-1]
    for key in ("image_embeddings", "text_embeddings", "match"):
        np.testing.assert_allclose(batched[key], alone[key], atol=1e-4)


def test_requests_about_one_photo_share_its_encoding(runtime, photos, monkeypatch):
    requests = [Request("retrieval", [photos[n]], [f"{n} red circles"]) for n in (0, 1, 0)]
    alone = [runtime.answer([one])[0]["image_embeddings"] for one in requests]
    counts, encode = [], Graphs.encode_pixels
    monkeypatch.setattr(
        Graphs, "encode_pixels", lambda own, some: counts.append(len(some)) or encode(own, some)
    )
    together = [result["image_embeddings"] for result in runtime.answer(requests)]
    np.testing.assert_allclose(together, alone, atol=1e-4)
    assert counts == [2]


def test_labels_that_come_again_are_encoded_once(runtime, photos, monkeypatch):
    batches = [["red", "blue", "red"], ["green", "blue"], ["red"]]
    fresh = [Runtime(runtime.folder).graphs.encode_texts(texts) for texts in batches]
    encoded, encode = [], Graphs.encode_texts
    monkeypatch.setattr(
        Graphs, "encode_texts", lambda own, some: encoded.append(some) or encode(own, some)
    )
    for texts, expected in zip(batches, fresh, strict=True):
        [result] = runtime.answer([Request("retrieval", photos[:1], texts)])
        embeddings = [one.embedding for one in expected]
        np.testing.assert_allclose(result["text_embeddings"], embeddings, atol=1e-4)
    assert encoded == [["red", "blue"], ["green"], ["red"]]


def test_a_bad_request_fails_alone(runtime, photos):
    good = Request("vqa", photos[:1], ["How many?"])
    bad = [
        Request("vqa", [photos[0][:200]], ["How many?"]),
        Request("vqa", photos[:1], [" "]),
        Request("vqa", photos[:1], ["half an emoji \ud83d"]),
        Request("vqa", photos[:1], ["x" * (MAX_TEXT_CHARACTERS + 1)]),
        Request("vqa", photos, ["How many?"]),
        Request(None, photos[:1], ["How many?"]),
    ]
    *errors, result = runtime.answer([*bad, good])
    assert list(map(type, errors)) == [RefusedError] * 4 + [UsageError] * 2
    assert result == runtime.answer([good])[0]


def test_a_cut_text_is_flagged(runtime):
    short, long = runtime.answer([Request("retrieval", texts=["red " * n]) for n in (30, 31)])
    assert ("truncated" in short, long["truncated"]) == (False, True)


def test_a_typed_special_token_is_only_text(runtime):
    [encoding] = to_tokens(runtime.graphs.tokenizer, ["[MASK]"])
    assert "[MASK]" not in encoding.tokens


def test_one_changed_byte_is_found(runtime, tmp_path):
    copy = shutil.copytree(runtime.folder, tmp_path / "bundle")
    verify_bundle(copy, bundle_digest(runtime.folder))
    (copy / "pair.onnx").write_bytes((copy / "pair.onnx").read_bytes()[:-1] + b"!")
    with pytest.raises(RefusedError, match=r"altered: pair\.onnx"):
        verify_bundle(copy, bundle_digest(runtime.folder))
