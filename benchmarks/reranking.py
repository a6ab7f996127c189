"""Re-ranking a shortlist, against fusing every pair: python benchmarks/reranking.py PROJECT

PROJECT is that of flickr8k.py. Both sides are the same evaluation of the same bundle, from the
files' bytes to recall, and only the length of the shortlist differs. The photos are encoded once,
and that time is counted on both sides.
"""

import sys
import time
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from building import newest_versions
from measuring import apart, peak_gib
from results import record

from vlops import api
from vlops.core.project import Project
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import for_task
from vlops.serving.runtime import Runtime
from vlops.tasks import TASKS, retrieval

COMMAND = "python benchmarks/reranking.py PROJECT"


def compare(folder: Path, precision: str, photos: int = 200) -> None:
    project, task = Project(folder), TASKS["retrieval"]
    records = task.select(api.open_dataset(project, "flickr8k").records("test"))
    chosen = sorted({one.images[0] for one in records})[:photos]
    records = [one for one in records if one.images[0] in chosen]
    runtime = Runtime(project.store.fetch(newest_versions(project, "flickr")[precision].bundle_key))
    graphs, encode = for_task(runtime, task.name, ImageStore(project))
    runtime.replay_golden()  # So that neither side pays for the graphs' first run.
    started = time.perf_counter()
    images = dict(zip(chosen, encode(chosen), strict=True))
    encoding = time.perf_counter() - started

    def evaluate(shortlist: int) -> tuple[float, float, dict[str, float]]:
        started = time.perf_counter()
        with patch.object(retrieval, "SHORTLIST", shortlist):
            scores = list(task.score(graphs, records, lambda some: [images[one] for one in some]))
        recalls = {
            metric: 100 * fmean(score.value for score in scores if score.metric == metric)
            for metric in task.headline_metrics
        }
        return encoding + time.perf_counter() - started, peak_gib(), recalls

    seconds, gib, ours = evaluate(retrieval.SHORTLIST)
    all_seconds, all_gib, theirs = evaluate(len(records))
    title = f"Re-ranking, {len(chosen)} photos, {precision}"
    record(
        f"{title}: time",
        ours=seconds,
        peer=all_seconds,
        unit=f"s for {len(records)} captions, beside fusing every pair",
        ratio=all_seconds / seconds,
        target="5x",
        ours_gib=gib,
        peer_gib=all_gib,
        command=COMMAND,
    )
    for metric, value in ours.items():
        record(
            f"{title}: {metric}",
            ours=value,
            peer=theirs[metric],
            unit="%, beside fusing every pair",
            ratio=value / theirs[metric],
            target="at most half a point lower",
            command=COMMAND,
        )


if __name__ == "__main__":
    for precision in ("float32", "int8"):
        apart(compare, Path(sys.argv[1]), precision)
