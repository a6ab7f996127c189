"""Generation beside transformers: python benchmarks/generation.py DATA FOLDER

FOLDER is the one that nlx.py has filled. Both sides have its captioner's weights, in float32, and
the same vocabulary of seen tokens.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from building import newest_versions
from measuring import timed
from results import record

from vlops.core.preprocessing import to_pixels
from vlops.core.project import Project
from vlops.core.script import CAPTION, Cue, Decoding
from vlops.modeling.gpt2 import MATRICES, NORMS
from vlops.modeling.model import load_model
from vlops.serving.bundle import Manifest
from vlops.serving.generating import Generator
from vlops.serving.graphs import CORES
from vlops.serving.sessions import open_graph
from vlops.tasks.base import NOTHING, Encoded

COMMAND = "python benchmarks/generation.py DATA FOLDER"
PHOTOS, ROUNDS = 32, 3


def as_gpt2(network) -> transformers.GPT2LMHeadModel:
    """Its ids are our columns. A caption's segment is folded into the positions."""
    end = int(network.columns[-1])
    config = transformers.GPT2Config(
        vocab_size=len(network.writable),
        n_layer=len(network.decoder.blocks),
        n_positions=len(network.positions.weight),
        add_cross_attention=True,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end),
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
    )
    cross = {"q_attn": ["query"], "c_attn": ["key", "value"], "c_proj": ["output"]}
    matrices = MATRICES | {
        f"crossattention.{theirs}": [f"cross_attention.layer.{one}" for one in ours]
        for theirs, ours in cross.items()
    }
    peer = transformers.GPT2LMHeadModel(config).eval()
    body = peer.transformer
    with torch.no_grad():
        body.wte.weight.copy_(network.words(network.writable))
        body.wpe.weight.copy_(network.positions.weight + network.segments.weight[CAPTION])
        body.ln_f.load_state_dict(network.decoder.norm.state_dict())
        for block, layer in zip(network.decoder.blocks, body.h, strict=True):
            for theirs, names in matrices.items():
                parts = list(map(block.get_submodule, names))
                layer.get_submodule(theirs).weight.copy_(torch.cat([p.weight for p in parts]).T)
                layer.get_submodule(theirs).bias.copy_(torch.cat([p.bias for p in parts]))
            for theirs, name in (NORMS | {"ln_cross_attn": "cross_attention.norm"}).items():
                layer.get_submodule(theirs).load_state_dict(block.get_submodule(name).state_dict())
    return peer


def generation(flickr: Path, root: Path) -> None:
    """From images' states to greedy captions, which must be the same on both sides."""
    model = load_model(root / "runs/captions/finetune/checkpoint", root)
    project = Project(root)
    bundle = project.store.fetch(newest_versions(project, "captions")["float32"].bundle_key)
    network, peer = model.network, as_gpt2(model.network)
    manifest = Manifest.read(bundle).model_copy(update={"decoding": Decoding()})
    sessions = {file.stem: open_graph(file, "cpu", CORES) for file in bundle.glob("*.onnx")}
    generator = Generator(sessions, model.tokenizer, manifest)
    names = (flickr / "Flickr_8k.devImages.txt").read_text().split()[:PHOTOS]
    pixels = [
        to_pixels((flickr / "images" / one).read_bytes(), manifest.image_size) for one in names
    ]
    [states] = sessions["image"].run(["states"], {"pixels": np.stack(pixels)})

    def ours(some: np.ndarray) -> list[list[int]]:
        pairs = [(Encoded(one, NOTHING.embedding), NOTHING) for one in some]
        return [list(b.ids) for b in generator._continue(Cue(CAPTION), pairs, manifest.max_tokens)]

    @torch.inference_mode()
    def theirs(some: np.ndarray) -> list[list[int]]:
        start = torch.full((len(some), 1), peer.config.bos_token_id)
        options = {"attention_mask": torch.ones_like(start), "max_new_tokens": manifest.max_tokens}
        ids = peer.generate(start, encoder_hidden_states=torch.from_numpy(some), **options)[:, 1:]
        rows, end = network.writable[ids].tolist(), int(network.writable[-1])
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    def in_batches(write: Callable, size: int, count: int) -> list[list[int]]:
        return [text for start in range(0, count, size) for text in write(states[start:][:size])]

    for size, count in ((1, 8), (32, PHOTOS)):
        sides = [partial(in_batches, write, size, count) for write in (ours, theirs)]
        # The first round warms both up.
        rounds = [list(map(timed, sides)) for _ in range(1 + ROUNDS)][1:]
        texts, peers_texts = (side.result for side in rounds[0])
        assert texts == peers_texts
        tokens = sum(map(len, texts))
        speeds = [tokens / median(one[n].seconds for one in rounds) for n in (0, 1)]
        record(
            f"Generation, batch {size}",
            ours=speeds[0],
            peer=speeds[1],
            unit="tokens/s",
            ratio=speeds[0] / speeds[1],
            target="2x transformers' generate",
            command=COMMAND,
        )


if __name__ == "__main__":
    torch.set_num_threads(CORES)
    generation(Path(sys.argv[1], "flickr8k"), Path(sys.argv[2], "captions"))
