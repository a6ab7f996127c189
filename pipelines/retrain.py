"""The retraining pipeline: one containerized task for each stage of dvc.yaml."""

from collections.abc import Mapping, Sequence
from itertools import product

from kfp import dsl

from components.stage import collect_results, run_stage
from pipelines.promote import promote


def retrain(
    graph: Mapping[str, Sequence[str]],
    image: str,
    remote: str,
    snapshot: str,
    environments: Sequence[str] = (),
):
    """`graph` has each stage's parents, parents first. `remote` and `snapshot` become defaults.

    Each version that is registered is then offered to the `environments`.
    """
    run, collect = (
        dsl.component(function, base_image=image, install_kfp_package=False)
        for function in (run_stage, collect_results)
    )

    @dsl.pipeline(name="vlops-retrain", description="From data to a registered version")
    def pipeline(remote: str = remote, snapshot: str = snapshot) -> str:
        tasks = {}

        def outputs_of(stages):
            # As text, since Kubeflow would turn the integers in a list or dict into floats.
            return "[" + ",".join(f"{tasks[stage].output}" for stage in stages) + "]"

        for stage, parents in graph.items():
            task = run(stage=stage, remote=remote, snapshot=snapshot, upstream=outputs_of(parents))
            task.set_display_name(stage).set_env_variable("VLOPS_IMAGE", image)
            # Kubeflow's cache goes by names. DVC's, inside the task, goes by content.
            tasks[stage] = task.set_caching_options(False)
        for stage, environment in product(graph, environments):
            if stage.startswith("register@"):
                promote(image)(
                    version=stage.removeprefix("register@"),
                    environment=environment,
                    remote=remote,
                    snapshot=snapshot,
                    upstream=outputs_of([stage]),
                ).set_display_name(f"promote to {environment}")
        last = [stage for stage in graph if not any(stage in some for some in graph.values())]
        return collect(upstream=outputs_of(last)).set_caching_options(False).output

    return pipeline
