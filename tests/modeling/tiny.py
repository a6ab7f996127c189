"""Untrained models at `tiny`, batches for them, and small checkpoints with random weights."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from vlops.core.files import digest_of
from vlops.core.project import TEMPLATE, Project
from vlops.core.recipes import recipe_files, resolve_recipe
from vlops.core.records import Record, Region
from vlops.modeling.model import Description, Model
from vlops.modeling.objectives import head_classes
from vlops.modeling.tokenizer import learn_tokenizer, learn_writers_tokenizer
from vlops.tasks import TASKS
from vlops.training.batches import Examples

RECIPES = list(recipe_files(Project(TEMPLATE)))
DECODERS = ["dall-e", "mdetr", "nlx-gpt", "unit", "x-lxmert"]
ENCODERS = [name for name in RECIPES if name not in DECODERS]
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXTS = ["a red circle", "a blue square at the top left", "zebras", "a red circle and a blue cross"]
IMAGES = [digest_of(n) for n in range(4)]
RECORDS = [
    Record(
        str(n),
        (IMAGES[n % 3],),
        caption=text,
        question=text,
        answers=("yes" if n % 2 else "no",),
        label="yes" if n % 2 else "no",
        choices=tuple(TEXTS[: 2 + n % 3]),
        right_choice=n % 2,
        regions=(Region((14 * n, 5, 14 * n + 40, 55), spans=((0, 1),)),),
        size=(100, 100),
    )
    for n, text in enumerate(TEXTS)
]


class Pixels:
    """Stands for stored features: noise, the same each time for an image."""

    def __init__(self, size):
        self.size = size

    def read(self, digests):
        sources = (np.random.default_rng(int(digest[:8], 16)) for digest in digests)
        blocks = np.stack([one.integers(256, size=(4, 4, 3), dtype="u1") for one in sources])
        return blocks.repeat(self.size // 4, axis=1).repeat(self.size // 4, axis=2)


def tiny_recipe(name, **settings):
    return resolve_recipe(Project(TEMPLATE), "m", {"recipe": name, "size": "tiny", **settings})


def tiny_model(name, root=Path(), **settings):
    """With every head."""
    architecture = tiny_recipe(name, **settings).architecture
    description = Description(
        architecture=architecture,
        revisions=dict.fromkeys(architecture.checkpoints, ""),
        labels={task.name: ["no", "yes"] for task in TASKS.values() if task.labelled},
        heads=list(head_classes(architecture)),
    )
    torch.manual_seed(0)
    learn = learn_writers_tokenizer if architecture.writer else learn_tokenizer
    return Model(description, learn(TEXTS, 16), root).eval()


def batch_of(model, task="retrieval", records=RECORDS):
    pixels = Pixels(model.description.architecture.vision.image_size)
    examples = Examples(TASKS[task], records, model, pixels, Path(tempfile.gettempdir()))
    return examples.batch(range(len(records)))


def save_checkpoint(model, folder):
    model.eval().save_pretrained(folder)
    normalization = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(normalization))
    return model


def save_detector(folder):
    """A DETR whose queries differ in what they find and in how sure they are."""
    torch.manual_seed(0)
    stages = {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(**stages, out_features=["stage2"]),
        id2label=dict(enumerate(["circle", "blue square", "cross", "a", "b", "c", "d", "e"])),
        **{"d_model": 32, "num_queries": 9, "encoder_layers": 1, "decoder_layers": 1},
        **{"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3},
    )
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():
        model.model.query_position_embeddings.weight.normal_(std=4)
        # The background is made as likely as it takes for a third of the queries to pass.
        logits = model.eval()(
            torch.tensor(Pixels(64).read(IMAGES)).permute(0, 3, 1, 2) / 127.5 - 1
        ).logits
        odds = logits[..., :-1].exp()
        needed = (odds.amax(dim=-1) / 0.2 - odds.sum(dim=-1)).clamp(min=1e-9).log() - logits[
            ..., -1
        ]
        model.class_labels_classifier.bias[-1] += needed.quantile(0.67)
    return save_checkpoint(model, folder)


def save_aligned(folder, kind):
    """A CLIP or a SigLIP, whose tokenizer knows the words of TEXTS."""
    torch.manual_seed(0)
    words = ["<unk>", "<pad>", "<s>", *sorted({*" ".join(TEXTS).split()}), "</s>"]
    words += "green yellow purple black triangle right bottom".split()
    ids = {word: number for number, word in enumerate(words)}
    text = {"vocab_size": len(ids), "max_position_embeddings": 32, "eos_token_id": ids["</s>"]}
    config = getattr(transformers, f"{kind}Config")(
        text_config=SMALL | text | {"bos_token_id": ids["<s>"]},
        vision_config=SMALL | {"image_size": 32, "patch_size": 8},
        **({"projection_dim": 24} if kind == "CLIP" else {}),
    )
    model = save_checkpoint(transformers.AutoModel.from_config(config), folder)
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", ids["</s>"])]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return model, tokenizer
