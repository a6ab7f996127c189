"""A model: a network, and the heads that it is trained and served by."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import nn

from vlops.core.architecture import Architecture
from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import read_json
from vlops.core.pretrained import locate
from vlops.core.settings import Settings
from vlops.modeling.adapted import Adapted
from vlops.modeling.bert import Bert
from vlops.modeling.codebook import Codebook
from vlops.modeling.detr import Detr
from vlops.modeling.encoders import image_encoder
from vlops.modeling.encoders.aligned import AlignedTexts
from vlops.modeling.encoders.backbones import ImageEncoder
from vlops.modeling.gpt2 import Gpt2
from vlops.modeling.heads import OBJECTIVES
from vlops.modeling.network import Network, Wired
from vlops.modeling.objectives import head_classes
from vlops.modeling.objectives.base import Outcome
from vlops.modeling.querying import Querying
from vlops.modeling.reading import Lesson, Push, Reading
from vlops.modeling.writing import Writing
from vlops.serving.bundle import TOKENIZER
from vlops.tasks import TASKS
from vlops.tasks.base import label_key

FORMAT = 3
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"


class Description(Settings):
    """All but the weights and the tokenizer that it takes to build a model again."""

    format: int = FORMAT
    architecture: Architecture
    # Of each pretrained model, by its name.
    revisions: dict[str, str]
    # The tasks that the model has been trained for, and the labels of those that have any.
    tasks: list[str] = []
    labels: dict[str, list[str]] = {}
    # Format 1 did not list them. It had these three, and one for each task with labels.
    heads: list[str] = ["contrastive", "matching", "masked_language"]
    # The ids of the tokens that a writer may write, if not all.
    vocabulary: list[int] = []

    def folder(self, name: str, root: Path) -> Path:
        return locate(name, root, self.revisions[name])

    def image_encoder(self, root: Path) -> ImageEncoder:
        vision, aligned = self.architecture.vision, self.architecture.aligned
        if self.architecture.draws:
            return Codebook(vision, self.architecture.codes)
        return image_encoder(vision, aligned, partial(self.folder, root=root))

    def text_encoder(self, root: Path) -> AlignedTexts:
        """Of a CLIP or SigLIP checkpoint."""
        folder = self.folder(self.architecture.vision.backbone, root)
        return AlignedTexts(folder, self.architecture.text.max_tokens)


class Model(nn.Module):
    def __init__(self, description: Description, tokenizer: Tokenizer, root: Path) -> None:
        """Pretrained models that are given as folders are relative to `root`."""
        super().__init__()
        self.description, self.tokenizer = description, tokenizer
        self.network = network = _network(description, tokenizer, root)
        labels = {TASKS[task].head: names for task, names in description.labels.items()}
        self.heads: Any = nn.ModuleDict()
        for name, make in head_classes(description.architecture).items():
            if make.labelled and name in labels:
                self.heads[name] = make(network, labels[name])
            elif name in description.heads:
                self.heads[name] = make(network)

    def forward(
        self, lesson: Lesson, push: Push | None = None, network: Any = None
    ) -> dict[str, Outcome]:
        """By objective. Each loss is times its weight. `network` may wrap the model's."""
        network = network or self.network
        # Where heads use the network differently, a draw has only one of them.
        first_head, _ = OBJECTIVES[next(iter(lesson.weights))]
        reading, outcomes = Reading(network.for_head(first_head), lesson, push), {}
        for name, weight in lesson.weights.items():
            head, method = OBJECTIVES[name]
            loss, logits = getattr(self.heads[head], method)(reading)
            outcomes[name] = Outcome(weight * loss, logits)
        return outcomes

    def save(self, folder: Path) -> None:
        """Write a checkpoint."""
        folder.mkdir(exist_ok=True)
        (folder / DESCRIPTION).write_text(self.description.model_dump_json(indent=2), "utf-8")
        self.tokenizer.save(str(folder / TOKENIZER))
        save_file({k: v.contiguous() for k, v in self.state_dict().items()}, folder / WEIGHTS)

    def inherit(self, checkpoint: Path) -> None:
        """Take a checkpoint's weights. Labels are matched by name, and new ones start afresh."""
        own, inherited = self.state_dict(), load_file(checkpoint / WEIGHTS)
        for task, old_labels in describe(checkpoint).labels.items():
            old_rows = {label_key(name): row for row, name in enumerate(old_labels)}
            head = getattr(self.heads, TASKS[task].head, None)
            for part in ("weight", "bias") if head and head.labelled else ():
                key = f"heads.{TASKS[task].head}.labels.{part}"
                old, inherited[key] = inherited[key], own[key].clone()
                for row, name in enumerate(map(label_key, self.description.labels[task])):
                    if name in old_rows:
                        inherited[key][row] = old[old_rows[name]]
        # Each head brings an asker of its own.
        keys = own.keys() | inherited.keys()
        network = {key for key in keys if re.match(r"network\.(?!askers\.)", key)}
        shapes = [{k: v.shape for k, v in weights.items()} for weights in (own, inherited)]
        if misfits := sorted(key for key in network if shapes[0].get(key) != shapes[1].get(key)):
            raise UsageError(
                f"The model to start from has another shape, first at {misfits[0]}. "
                "Use the recipe, size and backbones that it was trained with."
            )
        self.load_state_dict(inherited, strict=False)


def _network(description: Description, tokenizer: Tokenizer, root: Path) -> Network:
    architecture = description.architecture
    if architecture.aligned:
        towers = description.image_encoder(root), description.text_encoder(root)
        return Adapted(architecture, *towers)
    text, encoder = architecture.text.backbone, description.image_encoder(root)
    if architecture.writer:
        gpt2 = Gpt2(description.folder(text, root), architecture.dropout) if text else None
        return Writing(architecture, encoder, gpt2, tokenizer, description.vocabulary)
    bert = Bert(description.folder(text, root), architecture.dropout) if text else None
    if architecture.queries:
        start = architecture.queries.start
        detr = Detr(description.folder(start, root), architecture) if start else None
        return Querying(architecture, encoder, bert, tokenizer, detr, description.heads)
    return Wired(architecture, encoder, bert, tokenizer)


def describe(checkpoint: Path) -> Description:
    values = read_json(checkpoint / DESCRIPTION)
    if values["format"] > FORMAT:
        raise VlopsError(f"The checkpoint in {checkpoint} is from a newer vlops. Upgrade vlops.")
    return Description.parse(values, checkpoint / DESCRIPTION)


def load_model(checkpoint: Path, root: Path) -> Model:
    model = Model(describe(checkpoint), Tokenizer.from_file(str(checkpoint / TOKENIZER)), root)
    model.load_state_dict(load_file(checkpoint / WEIGHTS))
    return model.eval()
