"""Small real bundles, written by hand, that name the colour of a noisy picture."""

import io
import json
import shutil
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from vlops.core.code import PACKAGE, code_files
from vlops.data.datasets import open_dataset
from vlops.data.importing import add_dataset
from vlops.ledger.chain import Ledger
from vlops.ledger.versions import add_version
from vlops.serving import bundle
from vlops.serving.runtime import Request, Runtime

MODEL = "colours"
COLOURS = ["red", "green", "blue"]
QUESTION = "What colour is it?"
WORDS = ["[UNK]", *COLOURS, "boom"]
TASKS = ("retrieval", "vqa")

# Each graph's `table` and `bias` are added as initializers.
GRAPHS = {
    "image": """(uint8[B,8,8,3] pixels) => (float[B,1,3] states, float[B,3] embedding)
        <int64[2] sides = {1, 2}, int64[1] one = {1}> {
        values = Cast<to=1>(pixels)
        colour = ReduceMean<keepdims=0>(values, sides)
        seen = MatMul(colour, table)
        states = Unsqueeze(seen, one)
        embedding = LpNormalization(seen) }""",
    "text": """(int64[B,L] ids, bool[B,L] mask) => (float[B,L,3] states, float[B,3] embedding)
        <int64 zero = {0}> {
        states = Gather(table, ids)
        first = Gather<axis=1>(states, zero)
        embedding = LpNormalization(first) }""",
    "pair": """(float[I,1,3] image_states, int64[P] image_index, float[P,L,3] text_states,
        bool[P,L] mask) => (float[P] matching, float[P,3] answering)
        <int64 zero = {0}, int64[1] one = {1}> {
        images = Gather<axis=1>(image_states, zero)
        image = Gather(images, image_index)
        text = Gather<axis=1>(text_states, zero)
        both = Mul(image, text)
        matching = ReduceSum<keepdims=0>(both, one)
        answering = Add(image, bias) }""",
}
DAWDLE = """
import time
answer = Runtime.answer
Runtime.answer = lambda self, some: time.sleep("boom" in str(some)) or answer(self, some)
"""


@cache
def picture(colour, seed=0, light=1.0):
    pixels = np.random.default_rng(seed).uniform(0, 150, (8, 8, 3))
    pixels[..., COLOURS.index(colour)] += 100
    file = io.BytesIO()
    image = Image.fromarray((pixels * light).astype(np.uint8))
    image.resize((32, 32), Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def question(colour="red", seed=0, light=1.0, text=QUESTION):
    return Request("vqa", [picture(colour, seed, light)], [text])


def add_pictures(project, count, first_seed=0, light=1.0, name=MODEL, replace=False, **fields):
    folder = project.root / f"delivery-{name}-{first_seed}"
    folder.mkdir()
    records = []
    for seed in range(first_seed, first_seed + count):
        colour = COLOURS[seed % 3]
        (folder / f"{seed}.png").write_bytes(picture(colour, seed, light))
        labels = {"caption": colour, "question": QUESTION, "answer": colour}
        records.append({"image": f"{seed}.png", "tags": [colour], **labels, **fields})
    (folder / "labels.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return add_dataset(project, name, folder / "labels.jsonl", replace=replace).dataset


def write_bundle(folder, salt=0, sees=(1, 1, 1), bias=(0, 0, 0), tasks=TASKS, fault=None):
    """`sees` scales each channel and `bias` favours an answer. Faults:

    load: a graph is not ONNX. run: any text fails. word: the word "boom" fails. nan: no numbers.
    slow: in Triton, that word takes a second.
    """
    folder.mkdir(parents=True)
    words = np.vstack([np.ones(3), np.eye(3), np.ones(3)])
    _write_graph(folder, "image", table=np.diag(sees) / 50)
    _write_graph(folder, "text", table=words[:-1] if fault == "word" else words)
    _write_graph(folder, "pair", bias=bias)
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / bundle.TOKENIZER))
    (folder / bundle.GOLDEN_IMAGE).write_bytes(picture("red"))
    (folder / "salt").write_text(str(salt))
    for source in code_files("serving"):
        copy = folder / bundle.RUNTIME / "vlops" / source.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    manifest = bundle.Manifest(tasks=tasks, labels={"vqa": COLOURS}, image_size=8, max_tokens=16)
    manifest.seal(folder)
    results = Runtime(folder).answer([Request(t, [picture("red")], ["red"]) for t in tasks])
    golden = [bundle.Golden(task=t, text="red", result=results[n]) for n, t in enumerate(tasks)]
    if fault == "load":
        (folder / "pair.onnx").write_text("not a graph")
    elif fault == "run":
        _write_graph(folder, "text", table=words[:1])
    elif fault == "slow":
        with (folder / bundle.RUNTIME / "vlops/serving/runtime.py").open("a") as code:
            code.write(DAWDLE)
    elif fault == "nan":
        _write_graph(folder, "pair", bias=[np.nan] * 3)
    manifest.model_copy(update={"golden": golden}).seal(folder)


def register(project, model=MODEL, parent=None, trained_on=MODEL, **traits):
    """Register a new version, and return its NAME@N."""
    ledger = Ledger.of(project)
    draft = project.state / "draft"
    write_bundle(draft, salt=len(ledger.entries()), **traits)
    digest = bundle.bundle_digest(draft)
    with project.store.writing(f"bundles/{digest}") as target:
        draft.rename(target)
    data = {
        stage: {dataset.ref: dataset.digest}
        for stage, name in (("finetune", trained_on), ("evaluate", MODEL))
        for dataset in [open_dataset(project, name)]
    }
    facts = {"checkpoint": "", "scores": {}, "provenance": {}}
    return add_version(
        ledger, model, digest, parent=parent, datasets={"pretrain": {}, **data}, **facts
    ).ref


def _write_graph(folder, name, **arrays):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} {name} {GRAPHS[name]}")
    for key, values in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), key))
    onnx.save(model, folder / f"{name}.onnx")
