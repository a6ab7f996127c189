"""Five epochs of nlx-gpt beside transformers' Trainer: python benchmarks/fine_tuning.py DATA

Each side goes from photos and e-SNLI-VE's texts to saved weights. They train the same layers over
the same vocabulary, in batches of the same size. The peer encodes the photos at every step.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from building import add_rows
from measuring import DEVICE, ON_GPU, SIZE, Measured, apart, compare, operations, timed
from nlx import hypotheses

from vlops import api
from vlops.core.files import write_json
from vlops.core.preprocessing import pad, to_pixels
from vlops.modeling.model import load_model
from vlops.orchestration.stages import run_stage
from vlops.training.device import uses_bf16

EPOCHS, BATCH = 5, 32
RECORDS = 1024 if ON_GPU else 96
# VQA-X has about one question for a photo, and e-SNLI-VE about fourteen hypotheses.
FOR_A_PHOTO = (1, 14)


def ours(root: Path, rows: list[dict], images: Path) -> Measured:
    project = api.init_project(root, "nlx-gpt", "tuned")
    add_rows(project, "nli", rows, images)
    stages = {"pretrain": {"steps": 0}, "finetune": {"max_epochs": EPOCHS, "batch_size": BATCH}}
    settings = {"recipe": "nlx-gpt", "size": SIZE, **stages}
    write_json(root / "params.yaml", {"models": {"tuned": settings}})
    stages = ("plan", "extract", "pretrain", "finetune")
    return timed(lambda: [run_stage(project, stage, "tuned") for stage in stages])


def work_of(root: Path, photos: int) -> int:
    """The counter sees only its own thread, so one photo stands for extraction."""
    description = load_model(root / "runs/tuned/finetune/checkpoint", root).description
    size, encoder = description.architecture.vision.image_size, description.image_encoder(root)
    blank = torch.zeros(1, size, size, 3, dtype=torch.uint8)
    training = operations(lambda: run_stage(api.Project(root), "finetune", "tuned"))
    assert training
    return training + photos * operations(lambda: encoder(blank))


class Explainer(torch.nn.Module):
    """NLX-GPT's way: transformers' models, padded batches, and the frozen encoder in the loop."""

    def __init__(self, description, root: Path, vocabulary: int) -> None:
        super().__init__()
        self.encoder = description.image_encoder(root).requires_grad_(False)
        text = description.architecture.text
        options = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
        # On a CPU in bf16, fused attention's backward pass is the slower.
        options["attn_implementation"] = "eager" if uses_bf16(DEVICE) and not ON_GPU else "sdpa"
        self.gpt2 = transformers.GPT2LMHeadModel.from_pretrained(
            description.folder(text.backbone, root), add_cross_attention=True, **options
        )
        self.gpt2.resize_token_embeddings(vocabulary)
        self.gpt2.transformer.wte.requires_grad_(not text.frozen_layers)
        for name, weight in self.gpt2.transformer.h[: text.frozen_layers].named_parameters():
            weight.requires_grad_("cross" in name)

    def forward(self, pixels, ids, mask, labels):
        seen = self.encoder.eval()(pixels)
        return self.gpt2(ids, attention_mask=mask, encoder_hidden_states=seen, labels=labels)


def trainer(root: Path, rows: list[dict], images: Path) -> Measured:
    model = load_model(root / "runs/tuned/finetune/checkpoint", root)
    description, tokenizer, columns = model.description, model.tokenizer, model.network.columns
    size, vocabulary = description.architecture.vision.image_size, len(model.network.writable)
    del model

    def collate(batch: list[dict]) -> dict[str, torch.Tensor]:
        pixels = [to_pixels((images / row["image"]).read_bytes(), size) for row in batch]
        asked = [tokenizer.encode(f"{row['text']} the answer is").ids for row in batch]
        said = [tokenizer.encode(f"{r['label']} because {r['explanation']}").ids for r in batch]
        texts = [np.array([*a, 0, *b, 0]) for a, b in zip(asked, said, strict=True)]
        ids, mask = map(torch.from_numpy, pad(texts))
        ids = columns[ids].clamp(min=0)
        read = torch.arange(ids.shape[1]) <= torch.tensor([[len(one)] for one in asked])
        labels = ids.masked_fill(read | ~mask, -100)
        return {
            "pixels": torch.tensor(np.stack(pixels)),
            "ids": ids,
            "mask": mask,
            "labels": labels,
        }

    def train() -> None:
        arguments = transformers.TrainingArguments(
            root / "peer",
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH,
            bf16=uses_bf16(DEVICE),
            use_cpu=not ON_GPU,
            optim="adamw_torch_fused",
            dataloader_num_workers=min(8, os.cpu_count() // 2),
            dataloader_persistent_workers=True,
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        peer = Explainer(description, root, vocabulary)
        transformers.Trainer(peer, arguments, collate, rows).train()
        peer.gpt2.save_pretrained(root / "peer")

    torch.multiprocessing.set_start_method("fork", force=True)
    return timed(train)


def main(flickr: Path) -> None:
    by_photo: dict[str, list] = {}
    for row in hypotheses(flickr):
        by_photo.setdefault(row["image"], []).append(row | {"split": "train"})
    for each in FOR_A_PHOTO:
        rows = [row for some in by_photo.values() for row in some[:each]][:RECORDS]
        with tempfile.TemporaryDirectory() as root:
            sides = [apart(side, Path(root), rows, flickr / "images") for side in (ours, trainer)]
            work = apart(work_of, Path(root), len({row["image"] for row in rows}))
        compare(
            f"Fine-tuning on {len(rows):,} records, {each} a photo",
            *sides,
            count=EPOCHS * len(rows),
            unit="samples",
            target="3x",
            command="python benchmarks/fine_tuning.py DATA",
            work=work,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1], "flickr8k"))
