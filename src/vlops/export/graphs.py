"""The graphs that encode images, encode texts, and fuse pairs of the two."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.model import Model
from vlops.modeling.pairs import Pairs, boxes_of_tokens
from vlops.modeling.stack import ABSENT, Stream

SHORTEST_TEXT = 2


class Graph(nn.Module):
    # Of its file, and of its entry in MAX_BATCH.
    name: str
    kind: str
    # Each input, and the names of those of its leading dimensions that may vary.
    inputs: dict[str, tuple[str, ...]]
    outputs: Sequence[str] = ("states", "unit_embedding")

    def __init__(self, model: Model, heads: Sequence[str]) -> None:
        """`heads` are those of the tasks that are served, in their order."""
        super().__init__()
        self.model, self.architecture = model, model.description.architecture
        # Embedding may take a pass of its own. If no head uses it, a state takes its place.
        self.embeds = not {"matching", "contrastive"}.isdisjoint(heads)
        self.regions_vary = bool(self.architecture.vision.detector or self.architecture.tags)
        self.ranks_regions = self.regions_vary or not {"referring", "segmenting"}.isdisjoint(heads)
        self.heads, queries = heads, self.architecture.queries
        self.takes_task = bool(queries and queries.task_embeddings)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        """Random inputs of this size."""
        raise NotImplementedError

    def network_for(self, task: Sequence[Tensor]) -> Any:
        """If the encoders are told the task, `task` holds its number among those served."""
        network: Any = self.model.network
        if not task:
            return network
        askers = [network.askers[head] for head in self.heads]
        cues = {side: torch.stack([one.cues[side] for one in askers]) for side in ("image", "text")}
        return network.asked_by(SimpleNamespace(cues={k: v[task[0]] for k, v in cues.items()}))

    def sample_task(self) -> list[Tensor]:
        return [torch.randint(len(self.heads), [1])] * self.takes_task


class ImageGraph(Graph):
    name = kind = "image"

    def __init__(self, model: Model, heads: Sequence[str], root: Path) -> None:
        super().__init__(model, heads)
        frozen = self.architecture.vision.frozen
        self.frozen = model.description.image_encoder(root) if frozen else nn.Identity()
        self.inputs = {"pixels": ("images",), **({"task": ()} if self.takes_task else {})}
        if self.ranks_regions and not self.architecture.queries:
            self.outputs = (*self.outputs, "boxes", "real")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        pixels, network = tensors[0], self.network_for(tensors[1:])
        sight = network.sight(network.look(self.frozen(pixels)))
        images = network.encode_images(sight)
        embeddings = network.embed_images(images) if self.embeds else images.states[:, 0]
        if "concepts" in self.model.heads:
            embeddings = self.model.heads.concepts(sight.features)
        outputs = images.states, embeddings, boxes_of_tokens(sight.boxes, images), images.real
        return outputs[: len(self.outputs)]

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        size = self.architecture.vision.image_size
        return torch.randint(256, (rows, size, size, 3), dtype=torch.uint8), *self.sample_task()


class TextGraph(Graph):
    name = kind = "text"

    def __init__(self, model: Model, heads: Sequence[str], root: Path) -> None:
        super().__init__(model, heads)
        self.inputs = dict.fromkeys(("ids", "mask"), ("texts", "length"))
        self.inputs |= {"task": ()} if self.takes_task else {}
        is_stored = self.architecture.stores_texts
        self.frozen = model.description.text_encoder(root) if is_stored else None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        (ids, mask), network = tensors[:2], self.network_for(tensors[2:])
        texts = network.encode_texts((self.frozen or network.read)(ids, mask), mask)
        embeddings = network.embed_texts(texts) if self.embeds else texts.states[:, 0]
        return texts.states, embeddings

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        ids = torch.randint(self.model.tokenizer.get_vocab_size(), (rows, length))
        return ids, ragged_mask(rows, length), *self.sample_task()


class PairGraph(Graph):
    name = kind = "pair"

    def __init__(self, model: Model, heads: Sequence[str]) -> None:
        super().__init__(model, heads)
        # Embeddings are compared outside any graph.
        self.outputs = [head for head in heads if head != "contrastive"]
        images = ("images", "regions") if self.regions_vary else ("images",)
        texts = ("pairs",) if self.architecture.aligned else ("pairs", "length")
        self.inputs = {
            "image_index": ("pairs",),
            "image_embeddings": ("images",),
            "text_embeddings": ("pairs",),
            "text_states": texts,
            "mask": texts,
            "image_states": images,
            "image_mask": images,
            **({"boxes": images} if "referring" in heads else {}),
        }

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        images = Stream(given["image_states"], given["image_mask"] if self.regions_vary else None)
        texts = Stream(given["text_states"], given["mask"])
        boxes = given.get("boxes", torch.empty(0))
        pairs = Pairs(self.model.network, images, boxes, texts, given["image_index"])
        pairs.image_embeddings = given["image_embeddings"]
        pairs.text_embeddings = given["text_embeddings"]
        return tuple(self.model.heads[head].predict(pairs) for head in self.outputs)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        network, images = self.model.network, (rows + 1) // 2
        # Where their number varies, there are few regions with a short text and many with a long.
        tokens = length + 1 if self.regions_vary else network.tokens
        length = 1 if self.architecture.aligned else length
        size = network.embedding_width if self.embeds else network.width
        real = ragged_mask(images, tokens) | (not self.regions_vary)
        return (
            torch.randint(images, (rows,)),
            F.normalize(torch.randn(images, size)),
            F.normalize(torch.randn(rows, size)),
            torch.randn(rows, length, network.width),
            ragged_mask(rows, length),
            torch.randn(images, tokens, network.width),
            real,
            torch.rand(images, tokens, 2, 2).sort(dim=2).values.flatten(2) * real[..., None],
        )[: len(self.inputs)]


class QueryGraph(Graph):
    """A decoder of queries, and one head."""

    kind = "decoder"

    def __init__(self, model: Model, head: str) -> None:
        super().__init__(model, [head])
        self.name, self.outputs = head, [head]
        images = {"image_index": ("pairs",), "image_states": ("images",)}
        texts = dict.fromkeys(("text_states", "mask"), ("pairs", "length"))
        self.inputs = {
            **({} if head == "classifying_text" else images),
            **({} if head == "detecting" else texts),
        }

    def forward(self, *tensors: Tensor) -> tuple[Tensor]:
        given, unused = dict(zip(self.inputs, tensors, strict=True)), torch.empty(0)
        images = Stream(given["image_states"]) if "image_states" in given else ABSENT
        texts = Stream(given["text_states"], given["mask"]) if "mask" in given else ABSENT
        network = self.model.network.for_head(self.name)
        pairs = Pairs(network, images, unused, texts, given.get("image_index", unused))
        return (self.model.heads[self.name].predict(pairs),)

    def sample(self, rows: int, length: int) -> tuple[Tensor, ...]:
        network: Any = self.model.network
        images, words = (rows + 1) // 2, network.project_words[0].out_features
        tensors = {
            "image_index": torch.randint(images, (rows,)),
            "image_states": torch.randn(images, network.tokens - 1, self.architecture.width),
            "text_states": torch.randn(rows, length, words),
            "mask": ragged_mask(rows, length),
        }
        return tuple(tensors[name] for name in self.inputs)


def ragged_mask(rows: int, length: int) -> Tensor:
    lengths = torch.randint(min(SHORTEST_TEXT, length), length + 1, (rows, 1))
    lengths[0] = length
    return torch.arange(length) < lengths
