"""The retraining pipeline: one containerized task for each stage of dvc.yaml."""

from collections.abc import Mapping, Sequence
from functools import partial

from kfp import dsl

from components.pods import add_task
from components.stage import register_model, run_stage, start_run, validate_data
from pipelines.promote import promote
from vlops.orchestration.cluster import Cluster, Resources

COMPONENTS = {"validate": validate_data, "register": register_model}


def retrain(
    graph: Mapping[str, Sequence[str]],
    resources: Mapping[str, Resources],
    environments: Mapping[str, str],
    cluster: Cluster,
    run: str,
    remote: str,
    snapshot: str,
):
    """`graph` has each stage's parents, parents first. `snapshot` becomes a default.

    Each registered version is offered to the `environments`, which map to their key's variable.
    """
    shared = {"run": run, "remote": remote}
    steps = {stage: step(stage, resources[stage], cluster, **shared) for stage in graph}
    promotions = {name: promote(cluster, key) for name, key in environments.items()}

    @dsl.pipeline(name="vlops-retrain")
    def pipeline(newest_data: bool = False, changes: str = "", snapshot: str = snapshot):
        """From data to a registered version.

        Args:
            newest_data: Train on the newest data, in place of the snapshot's.
            changes: Settings for this run, as in `shop.finetune.steps=500 shop.seed=2`.
            snapshot: The project's settings, recipes, contracts and data, as stored on the remote.
        """
        asked = {"snapshot": snapshot, "newest_data": newest_data, "changes": changes}
        settled = add_task("start", start_run, cluster, Resources(), **shared, **asked).output
        tasks = {}
        for stage, parents in graph.items():
            task = tasks[stage] = steps[stage](snapshot=settled).set_display_name(stage)
            task.set_caching_options(False).after(*(tasks[parent] for parent in parents))
            if stage.startswith("register@"):
                for name, promotion in promotions.items():
                    version = task.outputs["Output"]
                    offer = promotion(
                        version=version, environment=name, remote=remote, snapshot=settled
                    )
                    offer.set_display_name(f"promote to {name}").set_caching_options(False)

    return pipeline


def step(stage: str, resources: Resources, cluster: Cluster, **inputs: str):
    """What to call with a snapshot, to add the stage to a pipeline."""
    component, inputs["stage"] = COMPONENTS.get(stage.split("@")[0], run_stage), stage
    if not (resources.gpus and cluster.gpu_image and component is run_stage):
        without_gpus = resources.model_copy(update={"gpus": 0})
        return partial(add_task, stage, component, cluster, without_gpus, **inputs)

    # A pipeline of its own, since a task cannot wait for one that is under a condition.
    @dsl.pipeline(name="gpu-if-needed")
    def group(snapshot: str):
        asked = inputs | {"snapshot": snapshot}
        found = add_task(f"find {stage}", run_stage, cluster, Resources(), compute=False, **asked)
        with dsl.If(found.outputs["Output"] == "missing"):
            add_task(stage, run_stage, cluster, resources, **asked)

    return group
