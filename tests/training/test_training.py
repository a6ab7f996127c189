import json
import logging
import re
from functools import partial

import numpy as np
import pytest
import timm
import torch

from vlops.core.architecture import Vision
from vlops.core.preprocessing import to_pixels
from vlops.core.recipes import resolve_recipe
from vlops.data.importing import add_dataset
from vlops.data.scenes import write_scenes
from vlops.data.shards import ImageStore
from vlops.modeling.model import Description
from vlops.orchestration.init import init_project
from vlops.training import loop, resume
from vlops.training.extraction import extract_features
from vlops.training.features import Encoder
from vlops.training.stage import train


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project = init_project(tmp_path_factory.mktemp("training") / "shop")
    add_dataset(project, "photos", write_scenes(project.root / "scenes", 40))
    return project


def fit(project, run, *, data="photos", start=None, steps=30, **finetune):
    stage = {"data": data, "steps": steps, "batch_size": 8, **finetune}
    settings = {"recipe": "albef", "size": "tiny", "dropout": 0.1, "finetune": stage}
    recipe = resolve_recipe(project, "shop", settings)
    description = Description(architecture=recipe.architecture, revisions={})
    return train(project, description, recipe.finetune, start=start, seed=0, run=run, title="Fit")


def add_questions(project, name, answers):
    rows = [
        {"image": f"images/0-{number:05}.png", "question": "What?", "answer": answer}
        for number, answer in enumerate(answers * 6)
    ]
    file = project.root / "scenes" / f"{name}.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    add_dataset(project, name, file)


def test_a_run_stopped_while_saving_resumes_to_the_same_weights(shop, monkeypatch, caplog):
    unbroken = fit(shop, "unbroken")
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    save_file = resume.save_file

    def tear_the_last(tensors, path, metadata):
        if int(path.name) == 30:
            path.write_bytes(b"torn")
            raise KeyboardInterrupt
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resume, "save_file", tear_the_last)
        fit(shop, "broken")
    with caplog.at_level(logging.INFO, "vlops"):
        resumed = fit(shop, "broken")
    assert "resumes after step 20 of 30" in caplog.text
    assert resumed.curve == unbroken.curve
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0
    )


def test_only_tasks_with_labels_are_trained_and_other_heads_stay_still(shop, tmp_path, caplog):
    add_questions(shop, "questions", ["None", "B+", "B+", "b+", "B-"])
    before = fit(shop, "both", steps=5).model
    before.save(tmp_path)
    with caplog.at_level(logging.INFO, "vlops"):
        model = fit(shop, "questions", data="questions", start=tmp_path, steps=4).model
    assert re.search("Fit leaves out .*retrieval.*: no labels in .* of questions", caplog.text)
    assert (model.description.tasks, model.description.labels) == (
        ["vqa"],
        {"vqa": ["B+", "B-", "None"]},
    )
    assert torch.equal(model.heads.matching.head[0].weight, before.heads.matching.head[0].weight)
    assert not torch.equal(
        model.heads.answering.head[0].weight, before.heads.answering.head[0].weight
    )


def test_a_label_keeps_its_weights_when_another_arrives(shop, tmp_path):
    add_questions(shop, "before", ["b", "c"])
    add_questions(shop, "after", ["aa", "b", "c"])
    before = fit(shop, "before", data="before", steps=2).model
    before.save(tmp_path)
    after = fit(shop, "after", data="after", start=tmp_path, steps=1, learning_rate=1e-12).model
    assert after.description.labels["vqa"] == ["aa", "b", "c"]
    old, new = (model.heads.answering.labels.weight for model in (before, after))
    torch.testing.assert_close(new[1:], old)


def test_captions_of_one_image_train_without_negatives(shop):
    image = next(r["image"] for r in map(json.loads, (shop.root / "scenes/labels.jsonl").open()))
    file = shop.root / "scenes/one.jsonl"
    file.write_text("\n".join(json.dumps({"image": image, "caption": c}) for c in ("a b", "c d")))
    add_dataset(shop, "one", file)
    assert all(0 <= point["loss"] < 10 for point in fit(shop, "one", data="one", steps=2).curve)


def test_features_are_made_once_for_each_image(shop, caplog):
    folder = shop.root / "backbone"
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    encoder = Encoder(shop, Vision(backbone="backbone", image_size=64), {"backbone": "first"})
    images = sorted(add_dataset(shop, "photos", shop.root / "scenes/labels.jsonl").dataset.images())
    early = extract_features(encoder, set(images[:30])).read(images[:30])
    with caplog.at_level(logging.INFO, "vlops"):
        features = extract_features(encoder, set(images))
    assert "10 new images, of 40" in caplog.text
    assert (features.read(images[:30]) == early).all()
    assert Encoder(shop, encoder.vision, {"backbone": "second"}).key != encoder.key


def test_batches_encoded_side_by_side_keep_their_images(shop, request):
    folder = shop.root / "shared"
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    encoder = Encoder(shop, Vision(backbone="shared", image_size=64), {"shared": "third"})
    images = sorted(add_dataset(shop, "photos", shop.root / "scenes/labels.jsonl").dataset.images())
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    features = extract_features(encoder, set(images)).read(images)
    assert torch.get_num_threads() == 2
    pixels = np.stack([to_pixels(ImageStore(shop).read(image), 64) for image in images])
    np.testing.assert_allclose(features, encoder.encode_pixels(pixels), rtol=2e-3, atol=1e-5)
