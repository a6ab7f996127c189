"""Re-ranking a shortlist, against fusing every pair: python benchmarks/reranking.py PROJECT

PROJECT is that of flickr8k.py. Both sides are the same evaluation of the same bundle, from the
files' bytes to recall, and only the length of the shortlist differs. The photos are encoded once,
and that time is counted on both sides.
"""

import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from building import newest_versions, paths_of
from measuring import apart, operations, share_of_limit, timed
from results import record
from serving_peer import eager_runtime

from vlops import api
from vlops.core.project import Project
from vlops.data.shards import ImageStore
from vlops.evaluation.scores import for_task
from vlops.serving.graphs import Graphs
from vlops.serving.runtime import Runtime
from vlops.tasks import TASKS, retrieval

COMMAND = "python benchmarks/reranking.py PROJECT"


def compare(folder: Path, precision: str, photos: int = 200) -> None:
    project, task = Project(folder), TASKS["retrieval"]
    records = task.select(api.open_dataset(project, "flickr8k").records("test"))
    chosen = sorted({one.images[0] for one in records})[:photos]
    records = [one for one in records if one.images[0] in chosen]
    paths = paths_of(project, newest_versions(project, "flickr")[precision])
    runtime = Runtime(paths[1])
    graphs, encode = for_task(runtime, task.name, ImageStore(project))
    runtime.replay_golden()  # So that neither side pays for the graphs' first run.
    encoding, _, images = timed(lambda: dict(zip(chosen, encode(chosen), strict=True)))

    def recalls(graphs: Graphs, shortlist: int = retrieval.SHORTLIST) -> dict[str, float]:
        with patch.object(retrieval, "SHORTLIST", shortlist):
            scores = list(task.score(graphs, records, lambda some: [images[one] for one in some]))
        return {
            metric: 100 * fmean(score.value for score in scores if score.metric == metric)
            for metric in task.headline_metrics
        }

    seconds, gib, ours = timed(lambda: recalls(graphs))
    all_seconds, all_gib, theirs = timed(lambda: recalls(graphs, len(records)))
    seconds, all_seconds = encoding + seconds, encoding + all_seconds
    eager, encode = for_task(eager_runtime(*paths), task.name, ImageStore(project))
    work = len(chosen) * operations(lambda: encode(chosen[:1])) + operations(lambda: recalls(eager))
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
        matmul_share=share_of_limit(work, seconds),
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
