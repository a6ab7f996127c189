"""Objectives that ask whether a text and an image belong together."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.modeling.corruption import hard_negatives
from vlops.modeling.network import MAX_SCALE, Network
from vlops.modeling.objectives.base import Head, Outcome, spread_cross_entropy, yes_or_no
from vlops.modeling.pairs import Pairs, cosines_of
from vlops.modeling.reading import Keys, Reading
from vlops.modeling.stack import Stream, mlp

NEIGHBOURS, HUBNESS_SHARE = 16, 0.6
TRANSPORT_STEPS, TRANSPORT_BETA = 50, 0.5


class Contrastive(Head):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.log_scales = nn.Parameter(torch.tensor(network.scales).log())

    @property
    def scales(self) -> Tensor:
        return self.log_scales.exp().clamp(max=MAX_SCALE)

    def loss(self, reading: Reading) -> Outcome:
        pairs, lesson, scales = reading.clean, reading.lesson, self.scales
        levels = [scale * one for scale, one in zip(scales, pairs.all_cosines, strict=False)]
        losses = [contrastive_loss(logits, reading.batch.positive) for logits in levels]
        if lesson.keys:
            images = pairs.image_embeddings[pairs.image_index]
            own = Keys(images, pairs.text_embeddings, reading.batch.owners)
            losses[0] = distilled_loss(own, lesson.keys, scales[0], lesson.distillation)
        return Outcome(torch.stack(losses).mean(), levels[0])


class Hubness(nn.Module):
    """Some images lie close to texts that are not theirs, and some texts to many images.

    Their nearest neighbours in the training data show by how much (Chowdhury et al. 2024).
    """

    images: Tensor
    texts: Tensor

    def __init__(self, references: int, width: int) -> None:
        super().__init__()
        for name in ("images", "texts"):
            self.register_buffer(name, torch.zeros(references, width))

    def forward(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """What to take from the logits of each text, and from those of each image."""
        sides = (pairs.text_embeddings, self.images), (pairs.image_embeddings, self.texts)
        texts, images = ((own @ others.T).topk(NEIGHBOURS).values.mean(1) for own, others in sides)
        scale = HUBNESS_SHARE * pairs.network.scales[0]
        return scale * texts.float(), scale * images.float()

    def remember(self, pairs: Pairs) -> None:
        for kept, new in (
            (self.images, pairs.image_embeddings),
            (self.texts, pairs.text_embeddings),
        ):
            kept.copy_(torch.cat([new, kept])[: len(kept)])


class Matching(Head):
    """Whether a text describes an image.

    The head corrects the towers' logit rather than replacing it, so that re-ranking starts out no
    worse than the shortlist. With no fusion there is no head, and only the centre is learned.
    """

    # The towers' usual logit for a hard pair, which stands for even odds.
    centre: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        fuses = network.architecture.fusion_layers
        self.head = mlp(network.width, network.width, 1) if fuses else None
        references = network.architecture.references
        self.hubness = Hubness(references, network.embedding_width) if references else None
        self.register_buffer("centre", torch.tensor(network.scales[0] * network.even_cosine))

    def predict(self, pairs: Pairs) -> Tensor:
        logits = pairs.tower_logits(pairs.own_cosines)[:, 0]
        if self.hubness:
            of_texts, of_images = self.hubness(pairs)
            logits = logits - of_texts - of_images[pairs.image_index]
        return self._corrected(logits, pairs)

    def loss(self, reading: Reading) -> Outcome:
        """Against one hard negative for each text, and one for each image."""
        pairs, positive = reading.clean, reading.batch.positive
        logits = pairs.tower_logits(pairs.all_cosines).detach()
        if self.hubness:
            of_texts, of_images = reading.lesson.once("hubness", lambda: self._hubness(pairs))
            logits = logits - of_texts[:, None] - of_images
        texts, images = reading.lesson.once(
            "negatives", lambda: self._draw(logits, positive, pairs.image_index)
        )
        corrected = self._corrected(logits[texts, images], pairs.rematched(texts, images))
        return yes_or_no(corrected, positive[texts, images])

    def random_loss(self, reading: Reading) -> Outcome:
        """Against images drawn at random, which needs no towers."""
        assert self.head
        return yes_or_no(self.head(reading.swapped.pooled)[:, 0].float(), _matched(reading))

    @torch.no_grad()
    def _hubness(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        assert self.hubness
        marks = self.hubness(pairs)
        if self.training:
            self.hubness.remember(pairs)
        return marks

    def _draw(self, logits: Tensor, positive: Tensor, own_images: Tensor) -> tuple[Tensor, Tensor]:
        """The texts and images of the true pairs and their negatives. The centre follows them."""
        texts_a, wrong_images = hard_negatives(logits, positive)
        texts_b, wrong_texts = hard_negatives(logits.T[own_images], positive.T[own_images])
        own_texts = torch.arange(len(own_images), device=own_images.device)
        texts = torch.cat([own_texts, texts_a, wrong_texts])
        images = torch.cat([own_images, wrong_images, own_images[texts_b]])
        if self.training:
            self.centre.lerp_(logits[texts, images].mean(), 0.5)
        return texts, images

    def _corrected(self, tower_logits: Tensor, pairs: Pairs) -> Tensor:
        correction = self.head(pairs.pooled)[:, 0].float() if self.head else 0
        return tower_logits - self.centre + correction


class WordRegion(Head):
    """Draws the words and regions of true pairs together, and pushes those of others apart."""

    def __init__(self, network: Network) -> None:
        super().__init__()

    def loss(self, reading: Reading) -> Outcome:
        pairs = reading.swapped
        distances = transport_distance(pairs.fused.texts, pairs.fused_images)
        return Outcome(torch.where(_matched(reading), distances, -distances).mean())


class TagMatching(Head):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.head = mlp(network.width, network.width, 1)

    def loss(self, reading: Reading) -> Outcome:
        pairs, own = reading.with_swapped_tags()
        return yes_or_no(self.head(pairs.pooled)[:, 0].float(), own[pairs.image_index])


def contrastive_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """Cross-entropy over rows and over columns, with each target spread over its positives."""
    return (spread_cross_entropy(logits, positive) + spread_cross_entropy(logits.T, positive.T)) / 2


def distilled_loss(student: Keys, teacher: Keys, scale: Tensor, share: float) -> Tensor:
    """Contrast with a teacher's keys, of which the first are those of the student's rows."""
    positive = (student.owners[:, None] == teacher.owners[None]).any(dim=-1)
    truth, losses = F.normalize(positive.float(), p=1, dim=1), []
    for queries, theirs, keys in (
        (student.images, teacher.images, teacher.texts),
        (student.texts, teacher.texts, teacher.images),
    ):
        opinion = cosines_of(scale.detach() * theirs[: len(queries)], keys).softmax(dim=1)
        logits = cosines_of(scale * queries, keys)
        losses.append(F.cross_entropy(logits, truth.lerp(opinion, share)))
    return torch.stack(losses).mean()


def transport_distance(texts: Stream, images: Stream) -> Tensor:
    """For each pair, the cost in cosine distance of carrying its words onto its regions."""
    with torch.autocast(texts.states.device.type, enabled=False):
        words, regions = (F.normalize(side.states.float(), dim=-1) for side in (texts, images))
        costs = 1 - words @ regions.transpose(1, 2)
        return (transport_plan(costs, texts.real, images.real) * costs).sum(dim=(1, 2))


@torch.no_grad()
def transport_plan(costs: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """IPOT (Xie et al. 2020), between even masses on the rows and columns that are not padding."""
    row_mass = F.normalize(rows.float(), p=1, dim=1)[:, :, None]
    column_mass = F.normalize(columns.float(), p=1, dim=1)[:, None, :]
    kernel = (-costs / TRANSPORT_BETA).exp()
    plan, by_row = (row_mass * column_mass > 0).float(), row_mass
    for _ in range(TRANSPORT_STEPS):
        plan = kernel * plan
        by_column = column_mass / (plan * by_row).sum(dim=1, keepdim=True).clamp(min=1e-30)
        by_row = row_mass / (plan * by_column).sum(dim=2, keepdim=True).clamp(min=1e-30)
        plan = by_row * plan * by_column
    return plan


def _matched(reading: Reading) -> Tensor:
    return reading.swapped.image_index == reading.batch.image_index
