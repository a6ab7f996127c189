"""Explain-predict: can a reader who sees no image tell the answer from the explanation?"""

from collections.abc import Sequence
from itertools import chain, count, islice

import torch
from torch import nn
from torch.nn import functional as F

from vlops.core.progress import batched_with_progress, progress
from vlops.evaluation.explanations.encoder import TextEncoder, token_batch
from vlops.evaluation.explanations.settings import StudySettings
from vlops.training.device import best_device

DROPOUT = 0.2
TEXTS_AT_ONCE = 256

# A question and an explanation.
Reason = tuple[str, str]


class Predictor:
    """Making one fine-tunes `encoder`, on reasons that each come with their answer."""

    def __init__(
        self, encoder: TextEncoder, lessons: Sequence[tuple[Reason, str]], settings: StudySettings
    ) -> None:
        self.encoder = encoder
        self.answers = sorted({answer for _, answer in lessons})
        width = encoder.model.config.hidden_size
        with torch.random.fork_rng():
            torch.manual_seed(settings.seed)
            self.head = nn.Sequential(
                nn.Linear(width, width),
                nn.ReLU(),
                nn.Dropout(DROPOUT),
                nn.Linear(width, len(self.answers)),
            )
            self._train(lessons, settings)

    @torch.no_grad()
    def predict(self, reasons: Sequence[Reason]) -> list[str]:
        columns: list[int] = []
        for some in batched_with_progress("Predicting answers", reasons, TEXTS_AT_ONCE):
            summaries = torch.stack([one[0] for one in self.encoder.states(some)])
            columns += self.head(summaries.to(best_device())).argmax(dim=1).tolist()
        return [self.answers[column] for column in columns]

    def _train(self, lessons: Sequence[tuple[Reason, str]], settings: StudySettings) -> None:
        network = nn.ModuleList([self.encoder, self.head]).to(best_device()).train()
        optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, settings.steps)
        columns = {answer: column for column, answer in enumerate(self.answers)}
        order = chain.from_iterable(torch.randperm(len(lessons)).tolist() for _ in count())
        with progress("Training explain-predict", settings.steps) as advance:
            for _ in range(settings.steps):
                batch = [lessons[row] for row in islice(order, settings.batch_size)]
                ids, mask = token_batch(self.encoder.tokenizer, [reason for reason, _ in batch])
                targets = ids.new_tensor([columns[answer] for _, answer in batch])
                F.cross_entropy(self.head(self.encoder(ids, mask)[:, 0]), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                advance()
        network.eval()
