"""Objectives of a writer: its next token, and the concepts that it is told of first."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.script import ANSWER
from vlops.modeling.objectives.base import Head, Outcome
from vlops.modeling.reading import Reading
from vlops.modeling.stack import mlp
from vlops.modeling.writing import Writing

# Each concept starts out as rare.
CONCEPT_BIAS = -6.0


class NextToken(Head):
    """The vocabulary is projected only where a token is written."""

    def __init__(self, network: Writing) -> None:
        super().__init__()

    def loss(self, reading: Reading[Writing]) -> Outcome:
        logits, errors, _ = self._errors(reading)
        return Outcome(errors.mean(), logits)

    def answer_loss(self, reading: Reading[Writing]) -> Outcome:
        """On the answer alone, which is otherwise a small part of a long explanation's loss."""
        _, errors, segments = self._errors(reading)
        return Outcome((errors * (segments == ANSWER)).sum() / len(reading.batch.ids))

    def _errors(self, reading: Reading[Writing]) -> tuple[Tensor, Tensor, Tensor]:
        """For each written token: the logits, the loss, and the segment that it follows."""
        if "errors" not in reading.shared:
            batch, network = reading.batch, reading.network
            assert batch.written is not None and batch.segments is not None
            # Validation data can have tokens that the model may not write. They have no loss.
            columns = network.columns[batch.ids[:, 1:]]
            before = (batch.written[:, 1:] & (columns >= 0)).nonzero(as_tuple=True)
            logits = network.logits(reading.clean.fused.texts.states[before])
            errors = F.cross_entropy(logits, columns[before], reduction="none")
            reading.shared["errors"] = logits, errors, batch.segments[before]
        return reading.shared["errors"]


class ConceptFinding(Head):
    """It reads the backbone's own features, so training the writer does not move what it finds."""

    labelled = True

    def __init__(self, network: Writing, labels: Sequence[str]) -> None:
        super().__init__()
        width = network.feature_width
        self.first_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp, self.pool = mlp(width, width // 2, width), nn.Linear(width, 1)
        self.labels = nn.Linear(width, len(labels))
        nn.init.constant_(self.labels.bias, CONCEPT_BIAS)

    def forward(self, features: Tensor) -> Tensor:
        features = self.first_norm(features)
        states = self.norm(features + self.mlp(features))
        return self.labels((self.pool(states).softmax(dim=1) * states).sum(dim=1)).float()

    def loss(self, reading: Reading[Writing]) -> Outcome:
        logits = self(reading.sight.features)[reading.batch.image_index]
        errors = F.binary_cross_entropy_with_logits(logits, reading.batch.targets, reduction="sum")
        return Outcome(errors / len(logits))
