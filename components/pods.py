"""What every component shares: the way it calls vlops, and the pod that it runs in."""

from kfp import dsl, kubernetes

from vlops.orchestration.cluster import Cluster, Resources

# Keys of the Secret. The others may be absent, as when a role grants access to the bucket.
REQUIRED = ("VLOPS_LEDGER",)
OPTIONAL = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN")
GPU = "nvidia.com/gpu"


def vlops(*arguments):
    # Kubeflow ships a function's text alone, so it imports for itself.
    import json
    import subprocess
    import sys

    done = subprocess.run([sys.executable, "-m", "vlops", *arguments], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def add_task(name: str, function, cluster: Cluster, resources: Resources, secrets=(), /, **inputs):
    """Add a task that runs `function` to the pipeline being defined."""
    image = cluster.gpu_image if resources.gpus else cluster.image
    component = dsl.component(
        function, base_image=image, install_kfp_package=False, additional_funcs=[vlops]
    )
    component.component_spec.name = name
    task = component(**inputs).set_display_name(name)
    # Kubeflow's cache goes by names. DVC's, inside the task, goes by content.
    task.set_caching_options(False)
    if cluster.retries:
        task.set_retry(cluster.retries, backoff_duration="30s", policy="Always")

    task.set_cpu_request(str(resources.cpus))
    task.set_memory_request(resources.memory).set_memory_limit(resources.memory)
    kubernetes.empty_dir_mount(task, "shm", "/dev/shm", "Memory", resources.shared_memory)
    if resources.gpus:
        task.set_accelerator_type(GPU).set_accelerator_limit(resources.gpus)
        task.set_env_variable("VLOPS_PROCESSES", str(resources.gpus))
        kubernetes.add_toleration(task, GPU, "Exists", effect="NoSchedule")

    for name, value in (cluster.variables | {"VLOPS_IMAGE": image}).items():
        task.set_env_variable(name, value)
    for keys, optional in (((*REQUIRED, *secrets), False), (OPTIONAL, True)):
        kubernetes.use_secret_as_env(task, cluster.secret, {key: key for key in keys}, optional)
    return task
