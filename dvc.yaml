# The only definition of the stages. They repeat over the models in params.yaml, and the Kubeflow
# pipeline is built from their graph. `plan` resolves settings, data and code into a file for each
# stage, so that a stage reruns only when something that decides its result has changed.
# `meta.resources` is what a stage's task asks of Kubernetes.
stages:
  plan:
    foreach: ${models}
    do:
      cmd: vlops stage plan ${key}
      always_changed: true
      params:
        - models.${key}
      outs:
        - runs/${key}/plan
  validate:
    foreach: ${models}
    do:
      cmd: vlops stage validate ${key}
      meta:
        resources: {cpus: 2, memory: 8Gi}
      deps:
        - runs/${key}/plan/validate.json
      outs:
        - runs/${key}/validate
  extract:
    foreach: ${models}
    do:
      cmd: vlops stage extract ${key}
      meta:
        resources: {cpus: 4, memory: 16Gi, shared_memory: 2Gi, gpus: 1}
      deps:
        - runs/${key}/plan/extract.json
        - runs/${key}/validate/results.json
      outs:
        - runs/${key}/extract
  pretrain:
    foreach: ${models}
    do:
      cmd: vlops stage pretrain ${key}
      meta:
        resources: {cpus: 4, memory: 16Gi, shared_memory: 2Gi, gpus: 1}
      deps:
        - runs/${key}/plan/pretrain.json
        - runs/${key}/extract/pretrain.json
      outs:
        - runs/${key}/pretrain/checkpoint
        - runs/${key}/pretrain/provenance.json
      metrics:
        - runs/${key}/pretrain/metrics.json
      plots:
        - runs/${key}/pretrain/curve.json: {x: step, y: loss}
  finetune:
    foreach: ${models}
    do:
      cmd: vlops stage finetune ${key}
      meta:
        resources: {cpus: 4, memory: 16Gi, shared_memory: 2Gi, gpus: 1}
      deps:
        - runs/${key}/plan/finetune.json
        - runs/${key}/extract/finetune.json
        - runs/${key}/pretrain/checkpoint
      outs:
        - runs/${key}/finetune/checkpoint
        - runs/${key}/finetune/provenance.json
      metrics:
        - runs/${key}/finetune/metrics.json
      plots:
        - runs/${key}/finetune/curve.json: {x: step, y: loss}
  export:
    foreach: ${models}
    do:
      cmd: vlops stage export ${key}
      meta:
        resources: {cpus: 2, memory: 8Gi}
      deps:
        - runs/${key}/plan/export.json
        - runs/${key}/finetune/checkpoint
      outs:
        - runs/${key}/export
  evaluate:
    foreach: ${models}
    do:
      cmd: vlops stage evaluate ${key}
      meta:
        resources: {cpus: 4, memory: 8Gi}
      deps:
        - runs/${key}/plan/evaluate.json
        - runs/${key}/export/bundle
      outs:
        - runs/${key}/evaluate/scores.parquet
        - runs/${key}/evaluate/provenance.json
      metrics:
        - runs/${key}/evaluate/metrics.json
  register:
    foreach: ${models}
    do:
      cmd: vlops stage register ${key}
      always_changed: true
      deps:
        - runs/${key}/plan/register.json
        - runs/${key}/validate/provenance.json
        - runs/${key}/extract/provenance.json
        - runs/${key}/pretrain/provenance.json
        - runs/${key}/finetune/provenance.json
        - runs/${key}/finetune/checkpoint
        - runs/${key}/export
        - runs/${key}/evaluate/provenance.json
        - runs/${key}/evaluate/metrics.json
      outs:
        - runs/${key}/register
