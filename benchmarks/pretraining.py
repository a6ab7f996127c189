"""A pretraining step beside VisualBERT's: python benchmarks/pretraining.py DATA

Both read the same stored regions and Flickr8k captions, with AdamW. VisualBERT has no text tower,
so `uniter` is given none: all of its layers are joint, and are trained.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from building import build
from flickr8k import add_captions
from measuring import DEVICE, ON_GPU, SIZE, Measured, apart, compare, operations, timed
from torch.utils.data import DataLoader

from vlops import api
from vlops.core.files import read_json
from vlops.core.recipes import Phase
from vlops.modeling.corruption import mask_tokens, swap_half
from vlops.modeling.model import Model, load_model
from vlops.tasks import TASKS
from vlops.training.batches import Examples, Mixer, shuffled_batches
from vlops.training.device import mixed_precision
from vlops.training.feature_store import Features
from vlops.training.loop import train_phase

# One round of the recipe's mix.
ROUND = 6
PHOTOS, BATCHES, STEPS = (1024, (64, 1024), 8 * ROUND) if ON_GPU else (64, (16, 64), 2 * ROUND)
SAME_SHAPE = {
    "small": {"text": {"layers": 0, "frozen_layers": 0}, "fusion_layers": 6},
    # As many regions in each photo as is usual for VisualBERT, whatever the detector's weights.
    "base": {"vision": {"regions": {"least": 36, "most": 36}}},
}


def load(root: Path) -> tuple[Model, Examples]:
    project, stages = api.Project(root), root / "runs/speed"
    model = load_model(stages / "pretrain/checkpoint", root).to(DEVICE)
    features = Features(project, read_json(stages / "extract/provenance.json")["encoder"])
    records = api.open_dataset(project, "flickr").records("train")
    return model, Examples(TASKS["retrieval"], records, model, features, project.state)


def ours(root: Path, size: int) -> Measured:
    (model, examples), store = load(root), api.Project(root).store
    [planned] = read_json(root / "runs/speed/pretrain/provenance.json")["plan"]["phases"]

    def train(steps: int) -> None:
        phase = Phase(**planned | {"steps": steps, "batch_size": size, "max_epochs": 100})
        mixer = Mixer(phase, {"retrieval": examples}, 0)
        train_phase(model, phase, mixer, seed=0, store=store, run="timed", title="uniter")

    train(ROUND if ON_GPU else 1)
    measured = timed(lambda: train(STEPS))
    return measured._replace(result=operations(lambda: train(ROUND)) * STEPS / ROUND)


def visualbert(root: Path, size: int) -> Measured:
    """As its documentation has it: padded to the batch's longest, with labels for both losses."""
    model, examples = load(root)
    network = model.network.cpu()
    config = transformers.VisualBertConfig(
        vocab_size=network.vocabulary.size,
        hidden_size=network.width,
        visual_embedding_dim=network.feature_width,
        num_hidden_layers=len(network.fusion.blocks),
        num_attention_heads=12,
        intermediate_size=4 * network.width,
        attention_probs_dropout_prob=0,
    )
    peer = transformers.VisualBertForPreTraining(config).to(DEVICE).train()
    optimizer = torch.optim.AdamW(peer.parameters(), fused=True)

    def inputs(rows) -> dict[str, torch.Tensor]:
        batch = examples.batch(rows)
        index = swap_half(batch.image_index, batch.positive)
        regions = network.sight(batch.features).select(index)
        ids, chosen = mask_tokens(batch.ids, batch.words, network.vocabulary)
        unscored = torch.full(regions.mask.shape, -100)
        return {
            "input_ids": ids,
            "attention_mask": batch.mask.long(),
            "visual_embeds": regions.features,
            "visual_attention_mask": regions.mask.long(),
            "labels": torch.cat([batch.ids.masked_fill(~chosen, -100), unscored], dim=1),
            "sentence_image_labels": (index != batch.image_index).long(),
        }

    def train(steps: int) -> None:
        epochs = (shuffled_batches(len(examples), size, 0, epoch) for epoch in range(steps))
        order = [rows for batches in epochs for rows in batches][:steps]
        workers = {"num_workers": 8, "multiprocessing_context": "fork"} if ON_GPU else {}
        for batch in DataLoader(order, None, collate_fn=inputs, pin_memory=ON_GPU, **workers):
            batch = {name: one.to(DEVICE, non_blocking=True) for name, one in batch.items()}
            with mixed_precision(DEVICE):
                loss = peer(**batch | {"visual_embeds": batch["visual_embeds"].float()}).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 5)
            optimizer.step()
            optimizer.zero_grad()

    train(ROUND if ON_GPU else 1)
    return timed(lambda: train(STEPS))


def prepare(data: Path, root: Path) -> None:
    project = api.init_project(root, "uniter", "speed")
    add_captions(project, data / "flickr8k", {"train": (PHOTOS, 5), "test": (10, 5)})
    briefly = {"pretrain": {"steps": ROUND, "batch_size": 4}}
    settings = {"recipe": "uniter", "size": SIZE, **SAME_SHAPE[SIZE], **briefly}
    build(project, "speed", settings, "pretrain")


def main(data: Path, root: Path) -> None:
    apart(prepare, data, root)
    for size in BATCHES:
        sides = [apart(side, root, size) for side in (ours, visualbert)]
        compare(
            f"Pretraining on stored features, batch {size:,}",
            *sides,
            count=STEPS * size,
            unit="samples",
            target="2x",
            command="python benchmarks/pretraining.py DATA",
            work=sides[0].result,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
