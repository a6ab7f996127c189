"""A model: a wiring of the blocks, and the objectives that it is trained and served by."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import read_json
from vlops.core.pretrained import locate
from vlops.core.recipes import Architecture
from vlops.core.settings import Settings
from vlops.modeling.backbones import Backbone
from vlops.modeling.bert import Bert
from vlops.modeling.corruption import Vocabulary
from vlops.modeling.objectives import (
    Answering,
    Batch,
    Contrastive,
    MaskedLanguage,
    Matching,
    Objective,
    Pairs,
)
from vlops.modeling.towers import Towers
from vlops.tasks.base import label_key

FORMAT = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
MASK_TOKEN = "[MASK]"


class Description(Settings):
    """All but the weights and the tokenizer that it takes to build a model again."""

    format: int = FORMAT
    architecture: Architecture
    # Of each pretrained backbone, by its name.
    revisions: dict[str, str]
    # The tasks that the model has been trained for, and the labels of those that have any.
    tasks: list[str] = []
    labels: dict[str, list[str]] = {}

    def folder(self, backbone: str, root: Path) -> Path:
        return locate(backbone, root, self.revisions[backbone])

    def backbone(self, root: Path) -> Backbone:
        vision = self.architecture.vision
        return Backbone(vision, self.folder(vision.backbone, root) if vision.pretrained else None)


class Model(nn.Module):
    def __init__(self, description: Description, tokenizer: Tokenizer, root: Path) -> None:
        """Pretrained backbones that are given as folders are relative to `root`."""
        super().__init__()
        self.description, self.tokenizer = description, tokenizer
        architecture = description.architecture
        text = architecture.text.backbone
        bert = Bert(description.folder(text, root), architecture.dropout) if text else None
        vocabulary = Vocabulary(tokenizer.get_vocab_size(), tokenizer.get_vocab()[MASK_TOKEN])
        self.network = Towers(architecture, description.backbone(root), bert, vocabulary.size)
        width = self.network.width
        objectives: dict[str, Objective] = {
            "contrastive": Contrastive(),
            "matching": Matching(width),
            "masked_language": MaskedLanguage(width, vocabulary),
        }
        if answers := description.labels.get("vqa"):
            objectives["answering"] = Answering(width, len(answers))
        self.objectives = objectives
        self.heads = nn.ModuleDict(objectives)

    def forward(
        self, batch: Batch, weights: Mapping[str, float], network: Towers | None = None
    ) -> dict[str, Tensor]:
        """The named objectives' losses, each times its weight. `network` may wrap the model's."""
        network = network or self.network
        images = network.encode_images(batch.features)
        texts = network.encode_texts(batch.ids, batch.mask)
        pairs = Pairs(network, images, texts, batch.image_index)
        return {
            name: weight * self.objectives[name].loss(pairs, batch)
            for name, weight in weights.items()
        }

    def save(self, folder: Path) -> None:
        """Write a checkpoint."""
        folder.mkdir(exist_ok=True)
        (folder / DESCRIPTION).write_text(self.description.model_dump_json(indent=2), "utf-8")
        self.tokenizer.save(str(folder / TOKENIZER))
        save_file({k: v.contiguous() for k, v in self.state_dict().items()}, folder / WEIGHTS)

    def inherit(self, checkpoint: Path) -> None:
        """Take a checkpoint's weights. Labels are matched by name, and new ones start afresh."""
        own, inherited = self.state_dict(), load_file(checkpoint / WEIGHTS)
        old_labels = describe(checkpoint).labels.get("vqa", [])
        old_rows = {label_key(name): row for row, name in enumerate(old_labels)}
        for key in ("heads.answering.labels.weight", "heads.answering.labels.bias"):
            if key in inherited and key in own:
                old, inherited[key] = inherited[key], own[key].clone()
                for row, name in enumerate(map(label_key, self.description.labels["vqa"])):
                    if name in old_rows:
                        inherited[key][row] = old[old_rows[name]]
        network = {key for key in own.keys() | inherited.keys() if key.startswith("network.")}
        shapes = [{k: v.shape for k, v in weights.items()} for weights in (own, inherited)]
        if misfits := sorted(key for key in network if shapes[0].get(key) != shapes[1].get(key)):
            raise UsageError(
                f"The model to start from has another shape, first at {misfits[0]}. "
                "Use the recipe, size and backbones that it was trained with."
            )
        self.load_state_dict(inherited, strict=False)


def describe(checkpoint: Path) -> Description:
    values = read_json(checkpoint / DESCRIPTION)
    if values["format"] > FORMAT:
        raise VlopsError(f"The checkpoint in {checkpoint} is from a newer vlops. Upgrade vlops.")
    return Description.parse(values, checkpoint / DESCRIPTION)


def load_model(checkpoint: Path, root: Path) -> Model:
    model = Model(describe(checkpoint), Tokenizer.from_file(str(checkpoint / TOKENIZER)), root)
    model.load_state_dict(load_file(checkpoint / WEIGHTS))
    return model.eval()
