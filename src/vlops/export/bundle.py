"""From a checkpoint to a bundle."""

import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from PIL import Image

from vlops.core.code import PACKAGE, code_files
from vlops.core.errors import RefusedError, VlopsError
from vlops.core.files import atomic
from vlops.core.preprocessing import to_pixels
from vlops.core.progress import progress
from vlops.core.script import Decoding
from vlops.export.generating import MemoryGraph, RefineGraph, RenderGraph, StepGraph
from vlops.export.graphs import Graph, ImageGraph, PairGraph, QueryGraph, TextGraph
from vlops.export.quantize import quantize_image_graph
from vlops.export.writing import check_graph, write_graph
from vlops.modeling.model import Model, load_model
from vlops.serving.bundle import GOLDEN_IMAGE, RUNTIME, TOKENIZER, Golden, Manifest, Precision
from vlops.serving.runtime import Runtime, golden_request
from vlops.tasks import TASKS

RUNTIME_LIBRARIES = ("onnxruntime", "tokenizers", "pillow")
# Made up, since a bundle must hold nobody's photo or words.
GOLDEN_TEXT = "What colour is the café's sign at the top left?"


def export_bundle(
    checkpoint: Path,
    root: Path,
    tasks: Sequence[str],
    folder: Path,
    precision: Precision = "float32",
    decoding: Decoding | None = None,
) -> None:
    """Write a bundle for those of `tasks` that the checkpoint was trained for."""
    model = load_model(checkpoint, root)
    description = model.description
    served = [task for task in tasks if task in description.tasks]
    if not served:
        raise RefusedError(f"The model has not been trained for {' or '.join(tasks)}.")
    heads = [TASKS[task].head for task in served]
    graphs, writer = graphs_of(model, heads, root), description.architecture.writer
    concept_tokens = writer.concepts if writer and "concepts" in description.labels else 0
    named = [*served, *["concepts"] * bool(concept_tokens)]
    manifest = Manifest(
        tasks=served,
        labels={task: labels for task, labels in description.labels.items() if task in named},
        image_size=description.architecture.vision.image_size,
        max_tokens=description.architecture.text.max_tokens,
        embedding_scale=model.heads.contrastive.scales[0].item() if "contrastive" in heads else 1,
        precision=precision,
        decoding=decoding or Decoding(),
        concept_tokens=concept_tokens,
        picture_cells=model.network.tokens - 1 if description.architecture.draws else 0,
        libraries={name: version(name) for name in RUNTIME_LIBRARIES},
    )
    torch.manual_seed(0)
    with atomic(folder) as draft, progress("Exporting", len(graphs)) as advance:
        draft.mkdir()
        for graph in graphs:
            write_graph(graph, draft / f"{graph.name}.onnx")
            check_graph(graph, draft / f"{graph.name}.onnx")
            advance()
        model.tokenizer.save(str(draft / TOKENIZER))
        _copy_runtime(draft / RUNTIME / "vlops")
        _golden_image().save(draft / GOLDEN_IMAGE)
        if precision == "int8":
            pixels = to_pixels((draft / GOLDEN_IMAGE).read_bytes(), manifest.image_size)
            quantize_image_graph(draft / "image.onnx", pixels)
        manifest.seal(draft)
        manifest.model_copy(update={"golden": _golden_results(draft)}).seal(draft)


def graphs_of(model: Model, heads: Sequence[str], root: Path) -> list[Graph]:
    architecture = model.description.architecture
    if architecture.draws and architecture.writer:
        return [StepGraph(model), RenderGraph(model)]
    if architecture.draws:
        return [TextGraph(model, heads, root), RefineGraph(model), RenderGraph(model)]
    if architecture.writer:
        return [ImageGraph(model, heads, root), MemoryGraph(model), StepGraph(model)]
    encoders = [ImageGraph(model, heads, root), TextGraph(model, heads, root)]
    if architecture.queries:
        return [*encoders, *(QueryGraph(model, head) for head in dict.fromkeys(heads))]
    return [graph for graph in (*encoders, PairGraph(model, heads)) if graph.outputs]


def _copy_runtime(package: Path) -> None:
    for file in code_files("serving"):
        copy = package / file.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _golden_image() -> Image.Image:
    ramp = Image.linear_gradient("L")
    return Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L")))


def _golden_results(folder: Path) -> list[Golden]:
    runtime, image = Runtime(folder, "cpu"), (folder / GOLDEN_IMAGE).read_bytes()
    golden = []
    for task in runtime.manifest.tasks:
        [result] = runtime.answer([golden_request(task, image, GOLDEN_TEXT)])
        if isinstance(result, VlopsError):
            raise result
        golden.append(Golden(task=task, text=GOLDEN_TEXT, result=result))
    return golden
