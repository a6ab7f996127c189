"""What every recipe promises: it trains, exports and answers for each of its tasks."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from export.exporter import exporting_each_structure_once
from modeling.tiny import RECIPES, TEXTS, save_aligned, save_detector, tiny_recipe
from PIL import Image

from vlops.core.errors import RefusedError, UsageError
from vlops.core.files import read_json
from vlops.data.datasets import open_dataset
from vlops.data.importing import add_dataset
from vlops.data.scenes import LABELS, write_scenes
from vlops.data.shards import ImageStore
from vlops.orchestration.init import init_project
from vlops.orchestration.params import save_changes
from vlops.orchestration.plans import make_plans
from vlops.orchestration.stages import run_stage
from vlops.release.rehearsal import rehearse
from vlops.serving.runtime import Request, Runtime, _close
from vlops.tasks import TASKS

BRIEFLY = {"steps": 7, "batch_size": 4}
# Export takes most of the time, and takes less for one layer and for patches than for a ResNet.
PATCHES = {"backbone": "patches", "grid": 4}
LIGHT = {"vision": PATCHES, "fusion_layers": 1}
# That, and what no recipe has at `tiny`.
SETTINGS = {
    **dict.fromkeys(("flava", "lxmert", "vilbert", "vilt"), LIGHT),
    **{name: {"fusion_layers": 1} for name in ("uniter", "villa", "x-lxmert")},
    "vlmo": {"vision": PATCHES},
    "dall-e": {"text": {"layers": 1}, "decoding": {"temperature": 1}},
    "mdetr": {"vision": PATCHES, "text": {"layers": 0}, "queries": {"merge": 2}},
    "unit": {"vision": PATCHES, "queries": {"layers": 1}},
    "nlx-gpt": {
        "vision": {"backbone": "detr", "pretrained": True, "frozen": True},
        "text": {"layers": 1},
        "writer": {"vocabulary": "seen", "concepts": 4},
        "decoding": {"beams": 2},
        "pretrain": BRIEFLY | {"mix": {"concepts": {"weight": 1}}},
    },
    "albef": LIGHT | {"pretrain": BRIEFLY | {"momentum": {"queue": 6}}},
    "clip": {"vision": PATCHES, "text": {"layers": 1}, "references": 32},
    "oscar": {
        "fusion_layers": 1,
        "vision": {
            "backbone": "detr",
            "pretrained": True,
            "frozen": True,
            "regions": {"detector": "detr", "least": 1, "most": 6},
        },
    },
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project = init_project(tmp_path_factory.mktemp("recipes") / "shop")
    add_dataset(project, "scenes", write_scenes(project.root / "scenes", 150, tasks=list(LABELS)))
    save_detector(project.root / "detr")
    with exporting_each_structure_once():
        yield project


@pytest.fixture(scope="module")
def photos(shop):
    return [path.read_bytes() for path in sorted(shop.root.glob("scenes/images/*"))[:3]]


def build(project, model, **settings):
    save_changes(project, model, settings)
    for stage in ("plan", "extract", "pretrain", "finetune", "export", "evaluate"):
        run_stage(project, stage, model)
    return Runtime(project.root / "runs" / model / "export/bundle")


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_exports_and_answers(shop, photos, name, monkeypatch):
    monkeypatch.setattr("vlops.training.device.uses_bf16", lambda device: True)
    settings = {"size": "tiny", "pretrain": BRIEFLY, "finetune": BRIEFLY, **SETTINGS.get(name, {})}
    runtime = build(shop, name, recipe=name, **settings)
    scores = read_json(shop.root / "runs" / name / "evaluate/provenance.json")["scores"]
    assert runtime.manifest.tasks == list(scores) == tiny_recipe(name).tasks
    for task in map(TASKS.get, scores):
        for metric in task.headline_metrics:
            most = 10 if metric == "cider_d" else 1
            assert all(0 <= scores[task.name][metric][key] <= most for key in ("value", "blind"))
        mine = Request(task.name, photos[: task.images_asked], task.example)
        longer = [f"{text} and a blue square" for text in task.example]
        mate = Request(task.name, photos[::-1][: task.images_asked], longer)
        [alone], [_, batched, _] = runtime.answer([mine]), runtime.answer([mate, mine, mate])
        assert _close(batched, json.loads(json.dumps(alone, allow_nan=False)), 1e-4)
        if task.head == "writing":
            assert task.said(batched) == task.said(alone)
        if task.example:
            too_long, empty = ([text, *task.example[1:]] for text in ("red " * 99, " "))
            cut, refused = runtime.answer([replace(mine, texts=one) for one in (too_long, empty)])
            assert cut["truncated"]
            assert "Text 1 needs 1 to" in str(refused)
    records = open_dataset(shop, "scenes").records("train")[:200]
    assert list(rehearse(runtime.folder, records, ImageStore(shop)).latencies) == list(scores)


@pytest.mark.parametrize(("kind", "steps"), [("CLIP", 0), ("Siglip", 2)])
def test_clip_starts_as_the_checkpoint_that_it_is_given(shop, photos, kind, steps):
    reference, tokenizer = save_aligned(shop.root / kind, kind)
    runtime = build(
        shop,
        f"from-{kind.lower()}",
        recipe="clip",
        vision={"backbone": kind, "image_size": 32},
        text={"backbone": kind, "max_tokens": 32},
        finetune={"steps": steps, "learning_rate": 1e-12},
    )
    if kind == "Siglip":
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id("<pad>"), length=32)
    picture = Image.open(min(shop.root.glob("scenes/images/*"))).resize((32, 32))
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        outputs = [reference(torch.tensor([tokenizer.encode(t).ids]), pixels) for t in TEXTS]
    texts = [text.upper() for text in TEXTS]
    found, classified = runtime.answer(
        [Request(t, photos[:1], texts) for t in runtime.manifest.tasks]
    )
    np.testing.assert_allclose(found["image_embeddings"], outputs[0].image_embeds, atol=1e-4)
    expected = torch.cat([output.text_embeds for output in outputs])
    np.testing.assert_allclose(found["text_embeddings"], expected, atol=1e-4)
    chances = torch.cat([output.logits_per_image[0] for output in outputs]).softmax(dim=0)
    [best] = classified["classes"]
    assert best["answer"] == texts[chances.argmax()]
    assert best["confidence"] == pytest.approx(chances.max().item(), abs=1e-3)


FLIPPING = {"augment": {"flip": True}}


def drawing(task, objective):
    return {"finetune": {"mix": {"odd": {"task": task, "objectives": {objective: 1}}}}}


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("albef", {"tasks": ["referring"]} | drawing("referring", "referring"), "joint or co-att"),
        ("clip", {"tasks": ["vqa"]}, "No draw trains vqa"),
        ("uniter", {"finetune": {"steps": 0}}, "No draw trains retrieval or vqa"),
        ("albef", {"fusion_layers": 0}, "needs fusion_layers"),
        ("uniter", drawing("retrieval", "answering"), "needs the labels of vqa"),
        ("uniter", drawing("choice", "contrastive"), "texts that are true of their images"),
        ("uniter", drawing("retrieval", "tag_matching"), "tags: true"),
        ("unit", drawing("vqa", "grounding"), "queries and fusion_layers"),
        ("albef", drawing("vqa", "writing"), "a model with a writer"),
        ("mdetr", drawing("vqa", "masked_language"), "no decoder or codebook"),
        ("nlx-gpt", drawing("captioning", "concepts"), "needs the labels of concepts"),
        ("nlx-gpt", {"vision": SETTINGS["nlx-gpt"]["vision"], "writer": {"concepts": 4}}, "pretr"),
        ("mdetr", {"vision": SETTINGS["nlx-gpt"]["vision"], "pretrain": FLIPPING}, "flipped"),
        ("dall-e", {"pretrain": {"steps": 0}}, "codebook has to be learned"),
        ("oscar", SETTINGS["oscar"] | {"precision": "int8"}, "finds other regions"),
        (
            "clip",
            {"vision": {"backbone": "x", "pretrained": True}, "text": {"backbone": "x"}},
            "no layers",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(shop, recipe, settings, message):
    with pytest.raises(UsageError, match=message):
        make_plans(shop, "albef", {"recipe": recipe, "size": "tiny", **settings})


def test_a_stage_or_an_objective_can_be_left_out(shop):
    captions = {"captions": {"objectives": {"masked_language": 0}}}
    settings = {"pretrain": {"mix": captions}, "finetune": {"phases": []}, "fusion_layers": 0}
    plans = make_plans(shop, "wenlan", {"recipe": "albef", "size": "tiny", **settings})
    [phase] = plans["pretrain"]["phases"]
    assert list(phase["mix"]["captions"]["objectives"]) == ["contrastive", "matching"]


def test_nothing_is_drawn_with_a_codebook_that_had_no_data_to_learn_from(project):
    for name in ("vqa", "retrieval"):
        add_dataset(project, name, write_scenes(project.root / name, 5, tasks=[name]))
    stages = {"pretrain": {"data": "vqa"}, "finetune": {"data": "retrieval"}}
    with pytest.raises(RefusedError, match="codebook has to be learned"):
        build(project, "unlearned", recipe="dall-e", size="tiny", **stages)
