"""Generation beside transformers: python benchmarks/generation.py DATA FOLDER

FOLDER is the one that nlx.py has filled. Both sides have its captioner's weights, in float32, and
the same vocabulary of seen tokens.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median_low

import numpy as np
import torch
import transformers
from building import newest_versions, paths_of
from measuring import Measured, apart, compare, operations, timed
from tokenizers import Tokenizer

from vlops.core.preprocessing import to_pixels
from vlops.core.project import Project
from vlops.core.script import CAPTION, Cue, Decoding
from vlops.modeling.gpt2 import MATRICES, NORMS
from vlops.modeling.model import load_model
from vlops.serving.bundle import TOKENIZER, Manifest
from vlops.serving.generating import Generator
from vlops.serving.graphs import CORES
from vlops.serving.sessions import open_graph
from vlops.tasks.base import NOTHING, Encoded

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


def ours(bundle: Path, batches: list[np.ndarray]) -> Measured:
    manifest = Manifest.read(bundle).model_copy(update={"decoding": Decoding()})
    sessions = {name: open_graph(bundle / f"{name}.onnx", "cpu") for name in ("memory", "step")}
    generator = Generator(sessions, Tokenizer.from_file(str(bundle / TOKENIZER)), manifest)

    def write(states: np.ndarray) -> list[list[int]]:
        pairs = [(Encoded(one, NOTHING.embedding), NOTHING) for one in states]
        return [list(b.ids) for b in generator._continue(Cue(CAPTION), pairs, manifest.max_tokens)]

    return median_round(write, batches)


def theirs(folder: Path, batches: list[np.ndarray]) -> Measured:
    torch.set_num_threads(CORES)
    peer = transformers.GPT2LMHeadModel.from_pretrained(folder)
    return median_round(partial(generate, peer), batches)


@torch.inference_mode()
def generate(peer: transformers.GPT2LMHeadModel, states: np.ndarray) -> list[list[int]]:
    end = peer.config.eos_token_id
    start, seen = torch.full((len(states), 1), end), torch.from_numpy(states)
    ids = peer.generate(start, attention_mask=torch.ones_like(start), encoder_hidden_states=seen)
    return [row[: row.index(end) + 1] if end in row else row for row in ids[:, 1:].tolist()]


def median_round(write: Callable, batches: list[np.ndarray]) -> Measured:
    """After one that warms up."""
    rounds = [timed(lambda: list(chain(*map(write, batches)))) for _ in range(1 + ROUNDS)]
    return median_low(rounds[1:])


def main(flickr: Path, project: Project, scratch: Path) -> None:
    """From images' states to greedy captions, which must be the same on both sides."""
    root, bundle, checkpoint = paths_of(project, newest_versions(project, "captions")["float32"])
    network, manifest = load_model(checkpoint, root).network, Manifest.read(bundle)
    peer = as_gpt2(network).requires_grad_(False)
    peer.generation_config.max_new_tokens = manifest.max_tokens
    peer.save_pretrained(scratch)
    names = (flickr / "Flickr_8k.devImages.txt").read_text().split()[:PHOTOS]
    pixels = [
        to_pixels((flickr / "images" / one).read_bytes(), manifest.image_size) for one in names
    ]
    [states] = open_graph(bundle / "image.onnx", "cpu").run(
        ["states"], {"pixels": np.stack(pixels)}
    )
    # One at a time, no step is spent on a caption that has ended.
    work = [operations(partial(generate, peer, one[None])) for one in states]
    for size, count in ((1, 8), (32, PHOTOS)):
        batches = np.split(states[:count], count // size)
        sides = apart(ours, bundle, batches), apart(theirs, scratch, batches)
        texts, columns = (side.result for side in sides)
        assert texts == [network.writable[row].tolist() for row in columns]
        compare(
            f"Generation, batch {size}",
            *sides,
            count=sum(map(len, texts)),
            unit="tokens",
            target="2x transformers' generate",
            command="python benchmarks/generation.py DATA FOLDER",
            work=sum(work[:count]),
            as_trained=False,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1], "flickr8k"), Project(Path(sys.argv[2], "captions")), Path(scratch))
