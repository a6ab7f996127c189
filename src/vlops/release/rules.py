"""Judging a version's scores by a gate's rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vlops.core.errors import UsageError, unknown
from vlops.release.intervals import Outcome, resample
from vlops.release.settings import FILE, Gate, Rule
from vlops.tasks import TASKS

# The share of requests that must be answered within a latency rule's time.
IN_TIME = 0.95


@dataclass(frozen=True)
class Check:
    """One rule on one metric and slice. It passes if `low` is above `threshold`."""

    rule: str
    outcome: Outcome
    task: str | None = None
    metric: str | None = None
    slice: str | None = None
    # The version's score, and the score of what it is `against`: a version, or "blind".
    value: float | None = None
    against: str | None = None
    baseline: float | None = None
    # Bounds on the difference of the two, or on the score itself if it is against nothing.
    low: float | None = None
    high: float | None = None
    threshold: float | None = None
    examples: int = 0
    more_examples: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Column:
    """One metric of one task, example by example."""

    values: NDArray[np.float64]
    blind: NDArray[np.float64]
    images: NDArray[np.str_]
    tags: list[list[str]]

    @classmethod
    def all_of(cls, scores: pa.Table) -> dict[tuple[str, str], Self]:
        """By task and metric. Two versions' columns list the same examples in the same order."""
        columns = {}
        for key in scores.group_by(["task", "metric"], use_threads=False).aggregate([]).to_pylist():
            chosen = (pc.field("task") == key["task"]) & (pc.field("metric") == key["metric"])
            rows = scores.filter(chosen).sort_by("example")
            columns[key["task"], key["metric"]] = cls(
                rows["value"].to_numpy(),
                rows["blind"].to_numpy(),
                np.array(rows["image"].to_pylist()),
                rows["tags"].to_pylist(),
            )
        return columns


@dataclass(frozen=True)
class Judge:
    gate: Gate
    model: str
    tasks: Sequence[str]
    candidate: Mapping[tuple[str, str], Column]
    # The live version and the best earlier ones, by NAME@N.
    rivals: Mapping[str, Mapping[tuple[str, str], Column]]
    live: str | None
    # By task, the milliseconds that each of some requests took.
    latencies: Mapping[str, NDArray[np.float64]]

    def checks(self) -> list[Check]:
        rules = [
            *[Rule(rule="beats_blind")] * self.gate.beats_blind,
            Rule(rule="loses_at_most", value=self.gate.margin),
            *(rule for rule in self.gate.rules if rule.model in (None, self.model)),
        ]
        scored = {task for task, _ in self.candidate}
        checks = [
            Check("has_labels", "inconclusive", task, note="the test data has no labels for it")
            for task in self.tasks
            # Zero-shot labels are the caller's own, and retrieval has tested the same embeddings.
            if scored.isdisjoint([task, *TASKS[task].also_learns_from])
        ]
        for rule in rules:
            checks += self._apply(rule)
        return [*checks, *self._watch_other_slices()]

    def _apply(self, rule: Rule) -> Iterator[Check]:
        # A rule for every model may be about a task that this one lacks.
        if rule.task not in (None, *(known := self.tasks if rule.model else TASKS)):
            raise UsageError(f"{FILE}: {unknown('task', str(rule.task), known)}")
        if rule.rule == "latency":
            tasks = (task for task in self.latencies if rule.task in (None, task))
            yield from (self._latency(task, rule.value) for task in tasks)
            return
        for key in self._metrics(rule):
            for tag in [rule.slice] if rule.slice else [None, *self.gate.slices]:
                yield from self._compare(rule, key, tag, self.gate.confidence)

    def _metrics(self, rule: Rule) -> list[tuple[str, str]]:
        keys = [(task, metric) for task, metric in self.candidate if rule.task in (None, task)]
        if rule.metric is None:
            return [key for key in keys if key[1] in TASKS[key[0]].headline_metrics]
        if keys and rule.metric not in (names := {metric for _, metric in keys}):
            raise UsageError(f"{FILE}: {unknown('metric', rule.metric, names)}")
        keys = [key for key in keys if key[1] == rule.metric]
        for task, _ in (key for key in keys if self.candidate[key].images[0] == ""):
            raise UsageError(
                f"{FILE}: {rule.metric} is one figure for the whole test set, with no interval to "
                f"judge by. Use {' or '.join(TASKS[task].headline_metrics)}."
            )
        if keys and rule.metric == "cider_d" and rule.value > (10 if rule.rule == "floor" else 1):
            raise UsageError(
                f"{FILE}: a rule takes cider_d unscaled, so write {rule.value / 100:g}."
            )
        return keys

    def _compare(
        self, rule: Rule, key: tuple[str, str], tag: str | None, confidence: float
    ) -> Iterator[Check]:
        column = self.candidate[key]
        rows = np.array([tag is None or tag in tags for tags in column.tags])
        blank = Check(rule.rule, "inconclusive", *key, tag)
        if not rows.any():
            yield replace(blank, note="no test record has this tag")
        elif not np.isfinite(column.values[rows]).all():
            yield replace(blank, outcome="fail", note="the score is not a number")
        else:
            threshold = -rule.value if rule.rule == "loses_at_most" else rule.value
            values, images = column.values[rows], column.images[rows]
            for against, baseline in self._baselines(rule, key).items():
                check = replace(blank, against=against, threshold=threshold)
                other = None if baseline is None else baseline[rows]
                yield self._settle(check, values, other, images, confidence)

    def _baselines(self, rule: Rule, key: tuple[str, str]) -> Mapping[str | None, NDArray | None]:
        if rule.rule == "floor":
            return {None: None}
        if rule.rule == "beats_blind":
            return {"blind": self.candidate[key].blind}
        scores = {ref: rival[key].values for ref, rival in self.rivals.items() if key in rival}
        refs = [self.live]
        if rule.rule == "loses_at_most" and scores:
            refs.append(max(scores, key=lambda ref: (scores[ref].mean(), ref == self.live)))
        return {ref: scores[ref] for ref in refs if ref in scores}

    def _latency(self, task: str, limit: float) -> Check:
        in_time = (self.latencies[task] <= limit).astype(float)
        check = Check("latency", "inconclusive", task, f"within_{limit:g}_ms", threshold=IN_TIME)
        return self._settle(check, in_time, None, np.arange(len(in_time)), self.gate.confidence)

    def _watch_other_slices(self) -> Iterator[Check]:
        """Tags that no rule names can stop a version only by a clear loss against the live one."""
        rule = Rule(rule="loses_at_most", value=self.gate.margin)
        slices = [
            (key, tag)
            for key in self._metrics(rule)
            for tag in sorted({tag for tags in self.candidate[key].tags for tag in tags})
            if tag not in self.gate.slices
        ]
        for key, tag in slices:
            # Among many slices, one would look bad by chance at the usual confidence.
            confidence = 1 - (1 - self.gate.confidence) / len(slices)
            for check in self._compare(rule, key, tag, confidence):
                if check.against == self.live:
                    # A clear loss on too few images to fail by stays inconclusive.
                    if check.high is not None and check.high >= -rule.value:
                        check = replace(check, outcome="pass", more_examples=None)
                    yield replace(check, rule="no_clear_loss")

    def _settle(
        self, check: Check, values: NDArray, other: NDArray | None, images: NDArray, level: float
    ) -> Check:
        if other is None:
            interval = resample(values, images, level)
        else:
            interval = resample(values - other, images, level, worst=-1)
        limits = check.threshold or 0.0, self.gate.min_images
        outcome = interval.judge(*limits)
        return replace(
            check,
            outcome=outcome,
            value=float(values.mean()),
            baseline=None if other is None else float(other.mean()),
            low=interval.low,
            high=interval.high,
            examples=interval.examples,
            more_examples=interval.examples_to_settle(*limits)
            if outcome == "inconclusive"
            else None,
        )
