"""Builds each recipe at `base`, from the real checkpoints: python benchmarks/shapes.py [RECIPE]

It checks each shape against the paper's, and counts the parameters that training holds.
"""

import sys
from pathlib import Path

import torch

from vlops.core.pretrained import revision_of
from vlops.core.project import TEMPLATE, Project
from vlops.core.recipes import recipe_files, resolve_recipe
from vlops.modeling.encoders.aligned import aligned_tokenizer
from vlops.modeling.model import Description, Model
from vlops.modeling.tokenizer import learn_writers_tokenizer, pretrained_tokenizer

# Layers of the text tower, above the image encoder, and of fusion; then an image's tokens and
# their width. All are 768 wide, with 12 heads and feed-forward layers of 3,072.
PAPERS = {
    "uniter": (0, 0, 12, 1 + 100, 2048),
    "villa": (0, 0, 12, 1 + 100, 2048),
    "oscar": (0, 0, 12, 1 + 50, 2048),
    "vilt": (0, 0, 12, 1 + 12 * 12, 768),
    "vlmo": (0, 0, 12, 1 + 14 * 14, 768),
    "lxmert": (9, 5, 5, 1 + 36, 2048),
    "vilbert": (6, 0, 6, 1 + 36, 2048),
    "albef": (6, 0, 6, 1 + 16 * 16, 768),
    "flava": (12, 0, 6, 1 + 14 * 14, 768),
}
# The layers and width of each stack, by its name.
DECODERS = {
    "mdetr": {"text_stack": (12, 768), "fusion": (6, 256), "decoder": (6, 256)},
    "unit": {"text_stack": (12, 768), "image_stack": (6, 256), "decoder": (6, 768)},
    "nlx-gpt": {"decoder": (6, 768)},
    "dall-e": {"decoder": (12, 768)},
    "x-lxmert": {"text_stack": (9, 768), "image_stack": (5, 768), "fusion": (5, 768)},
}


def build(name: str) -> Model:
    settings = {"recipe": name, "size": "base"}
    architecture = resolve_recipe(Project(TEMPLATE), name, settings).architecture
    revisions = {one: revision_of(one, Path()) for one in architecture.checkpoints}
    description = Description(architecture=architecture, revisions=revisions, heads=[])
    load = aligned_tokenizer if architecture.aligned else pretrained_tokenizer
    text = architecture.text
    if text.backbone:
        tokenizer = load(description.folder(text.backbone, Path()), text.max_tokens)
    else:
        tokenizer = learn_writers_tokenizer([], text.max_tokens)
    return Model(description, tokenizer, Path()).eval()


def main(*names: str) -> None:
    for name in names or recipe_files(Project(TEMPLATE)):
        network = build(name).network
        if name == "clip":
            towers = network.backbone.model.config, network.text_backbone.model.config
            assert {(t.num_hidden_layers, t.hidden_size) for t in towers} == {(12, 768)}
        elif name in DECODERS:
            for part, shape in DECODERS[name].items():
                blocks = network.get_submodule(part).blocks
                assert (len(blocks), blocks[0].attention.layer.query.in_features) == shape, name
        else:
            stacks = network.text_stack, network.image_stack, network.fusion
            shape = (
                *(len(stack.blocks) for stack in stacks),
                network.tokens,
                network.feature_width,
            )
            assert shape == PAPERS[name], (name, shape)
            for block in (block for stack in stacks for block in stack.blocks):
                widths = block.feed_forward.layer[0].weight.shape
                assert (block.attention.layer.heads, *widths) == (12, 3072, 768), name
        print(f"{name}: {sum(p.numel() for p in network.parameters()) / 1e6:.0f}M parameters")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
