"""All the evaluations of one bundle's explanations, over one pass of generation."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

from vlops.core.errors import RefusedError, UsageError
from vlops.core.pretrained import locate
from vlops.core.project import Project
from vlops.core.records import Record, Split
from vlops.data.datasets import Dataset
from vlops.data.shards import ImageStore
from vlops.evaluation.explanations.attack import KS, Probe, evenly, plan_attack, score_attack
from vlops.evaluation.explanations.bertscore import bertscore
from vlops.evaluation.explanations.encoder import TextEncoder
from vlops.evaluation.explanations.predictor import Predictor, Reason
from vlops.evaluation.explanations.retriever import Retriever
from vlops.evaluation.explanations.settings import StudySettings
from vlops.evaluation.scores import results_of
from vlops.serving.runtime import Runtime
from vlops.tasks.base import Result, label_key
from vlops.tasks.explanation import Explanation

TASK = Explanation()
# The BERTScore from which an answer that is a sentence counts as right.
RIGHT_F1 = 0.92

Results = Mapping[Probe, Result]
# By metric, its `value` and the `count` of examples or queries behind it.
Figures = dict[str, dict[str, Any]]


def study_explanations(
    project: Project,
    bundle: Path,
    datasets: Sequence[Dataset],
    split: Split = "test",
    settings: StudySettings | None = None,
) -> dict[str, Any]:
    """The `scores` by evaluation, why any was `left_out`, and how many went `unexplained`."""
    runtime, images = Runtime(bundle), ImageStore(project)
    if TASK.name not in runtime.manifest.tasks:
        raise UsageError(
            f"This model does {' and '.join(runtime.manifest.tasks)}, and explains nothing. "
            "Train one that does, with the nlx-gpt recipe."
        )
    records, training = (
        TASK.select(record for dataset in datasets for record in dataset.records(part))
        for part in (split, "train")
    )
    if not records:
        raise RefusedError(
            f"The {split} split of {', '.join(dataset.ref for dataset in datasets)} has no "
            "answers with explanations. Add some with `vlops data add`."
        )
    ask, settings = partial(_ask, runtime, images), settings or StudySettings()
    return study_records(records, training, ask, images.read, project.root, settings)


def study_records(
    records: Sequence[Record],
    training: Sequence[Record],
    ask: Callable[[Sequence[Probe]], Results],
    read: Callable[[str], bytes],
    root: Path,
    settings: StudySettings,
) -> dict[str, Any]:
    """The same for any model that can be asked. Explain-predict learns from `training`."""
    own = list(map(_probe, records))
    photos = sorted({probe.photo for probe in own})
    questions = list(dict.fromkeys(probe.question for probe in own if probe.question))
    closed = [record for record in records if not TASK.is_open(record)]
    lessons = _lessons(training, set(photos))
    left_out = {}
    if not settings.steps:
        left_out["explain_predict"] = "`steps` is 0."
    elif not closed:
        left_out["explain_predict"] = "The answers are sentences, which no classifier predicts."
    elif not lessons:
        left_out["explain_predict"] = "The train split has no explanations of other photos."
    if not settings.queries:
        left_out["attack"] = "`queries` is 0."
    elif not questions:
        left_out["attack"] = "The records have no questions."
    elif max(len(photos), len(questions)) < min(KS):
        left_out["attack"] = f"It needs {min(KS)} photos or questions."

    # Every model is fetched and loaded first, so that a wrong name costs no time.
    scorer = TextEncoder(locate(settings.scorer, root), settings.scorer_layer)
    if "explain_predict" not in left_out:
        reader = TextEncoder(locate(settings.predictor, root))
    plan = {}
    if "attack" not in left_out:
        embedder = TextEncoder(locate(settings.embedder, root))
        pools = evenly(photos, settings.photos), evenly(questions, settings.questions)
        cosines = Retriever(locate(settings.retriever, root), read).cosines(*pools)
        plan = plan_attack(cosines, *pools, settings.queries)

    probes = [probe for queries in plan.values() for query in queries for probe in query]
    results = ask(list(dict.fromkeys([*own, *probes])))
    said = {probe: TASK.said(result) for probe, result in results.items()}
    scores = {"bertscore": _bertscores(scorer, records, results)}
    if "explain_predict" not in left_out:
        scores["explain_predict"] = _predictions(Predictor(reader, lessons, settings), closed, said)
    if plan:
        scores["attack"] = {
            f"{direction}@{k}": {"value": value, "count": len(queries)}
            for direction, queries in plan.items()
            for k, value in score_attack(embedder, queries, said).items()
        }
    return {
        "scores": scores,
        "left_out": left_out,
        "unexplained": sum(not said[probe] for probe in own),
        "settings": settings.model_dump(),
    }


def _probe(record: Record) -> Probe:
    return Probe(record.images[0], " ".join(TASK.request(record)))


def _ask(runtime: Runtime, images: ImageStore, probes: Sequence[Probe]) -> Results:
    records = [Record("", (probe.photo,), question=probe.question) for probe in probes]
    return {_probe(record): result for record, result in results_of(TASK, records, runtime, images)}


def _bertscores(scorer: TextEncoder, records: Sequence[Record], results: Results) -> Figures:
    replies = [(record, results[_probe(record)]) for record in records]
    sentences = {r: result["answers"][0]["answer"] for r, result in replies if TASK.is_open(r)}
    likeness = bertscore(scorer, [*sentences.values()], [[TASK.answer_of(r)] for r in sentences])
    close = {record: f1 >= RIGHT_F1 for record, f1 in zip(sentences, likeness, strict=True)}
    right = [close.get(record, TASK.is_right(record, result)) for record, result in replies]
    said = [TASK.said(result) for _, result in replies]
    f1s = bertscore(scorer, said, list(map(TASK.references, records)))
    figures = {"unfiltered": _mean(f1s), "filtered": _mean(list(compress(f1s, right)))}
    return figures | ({"answer_accuracy": _mean(list(close.values()))} if close else {})


def _lessons(training: Sequence[Record], studied: set[str]) -> list[tuple[Reason, str]]:
    return [
        ((_probe(record).question, explanation), label_key(TASK.answer_of(record)))
        for record in training
        if not TASK.is_open(record) and record.images[0] not in studied
        for explanation in TASK.references(record)
    ]


def _predictions(
    predictor: Predictor, records: Sequence[Record], said: Mapping[Probe, str]
) -> Figures:
    figures = {}
    for source, explanations in {
        "generated": [said[_probe(record)] for record in records],
        "human": [TASK.references(record)[0] for record in records],
    }.items():
        questions = (_probe(record).question for record in records)
        answers = predictor.predict(list(zip(questions, explanations, strict=True)))
        results = ({"answers": [{"answer": answer}]} for answer in answers)
        figures[source] = _mean(list(map(TASK.is_right, records, results, strict=True)))
    return figures


def _mean(values: Sequence[float]) -> dict[str, Any]:
    return {"value": fmean(values) if values else None, "count": len(values)}
