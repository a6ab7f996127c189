# Run with `promtool test rules infra/prometheus/rules_test.yml`. Every series here is made up.
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: Drift needs a lasting change, and enough requests
    interval: 1m
    input_series:
      - {series: 'vlops_reference_share{model="a",version="1",signal="brightness",bin="0"}', values: 0.5x120}
      - {series: 'vlops_reference_share{model="a",version="1",signal="brightness",bin="1"}', values: 0.5x120}
      - {series: 'vlops_observed_total{model="a",version="1",signal="brightness",bin="0"}', values: 0+50x50 2600+100x70}
      - {series: 'vlops_observed_total{model="a",version="1",signal="brightness",bin="1"}', values: 0+50x50 2500x70}
      - {series: 'vlops_reference_share{model="quiet",version="1",signal="brightness",bin="0"}', values: 0.2x120}
      - {series: 'vlops_observed_total{model="quiet",version="1",signal="brightness",bin="0"}', values: 0+1x120}
    alert_rule_test:
      - {eval_time: 85m, alertname: VlopsDrift}
      - eval_time: 110m
        alertname: VlopsDrift
        exp_alerts:
          - exp_labels: {severity: warning, model: a, version: "1", signal: brightness}
            exp_annotations: {summary: "a@1: brightness has drifted"}

  - name: A model's failures count, and its clients' do not
    interval: 1m
    input_series:
      - {series: 'vlops_requests_total{model="a",version="1",outcome="ok"}', values: 0+100x20}
      - {series: 'vlops_requests_total{model="a",version="1",outcome="failed"}', values: 0x20}
      - {series: 'vlops_requests_total{model="a",version="1",outcome="bad_request"}', values: 0+900x20}
      - {series: 'vlops_requests_total{model="a",version="2",outcome="ok"}', values: 0+100x20}
      - {series: 'vlops_requests_total{model="a",version="2",outcome="failed"}', values: 0+2x20}
      - {series: 'vlops_requests_total{model="a",version="2",outcome="bad_request"}', values: 0+900x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: VlopsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: a, version: "2"}
            exp_annotations: {summary: a@2 fails over 1% of good requests}

  - name: Slow answers and long queues
    interval: 1m
    input_series:
      - {series: 'vlops_request_seconds_bucket{model="a",version="3",le="2.5"}', values: 0+90x20}
      - {series: 'vlops_request_seconds_bucket{model="a",version="3",le="5.0"}', values: 0+100x20}
      - {series: 'vlops_request_seconds_bucket{model="a",version="3",le="+Inf"}', values: 0+100x20}
      - {series: 'nv_inference_request_success{model="a.v3",version="0"}', values: 0+100x20}
      - {series: 'nv_inference_queue_duration_us{model="a.v3",version="0"}', values: 0+200000000x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: VlopsSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: a, version: "3"}
            exp_annotations: {summary: a@3 takes over 2.5 s for 5% of requests}
      - eval_time: 15m
        alertname: VlopsQueueing
        exp_alerts:
          - exp_labels: {severity: warning, model: a, version: "3"}
            exp_annotations: {summary: Requests wait over 1 s for a@3}

  - name: Replicas that are down or disagree, but not a canary
    interval: 1m
    input_series:
      - {series: 'up{environment="prod",instance="one"}', values: 0x10}
      - {series: 'up{environment="prod",instance="two"}', values: 1x10}
      - {series: 'vlops_traffic_share{model="a",version="1",instance="one"}', values: 1x10}
      - {series: 'vlops_traffic_share{model="a",version="2",instance="two"}', values: 1x10}
      - {series: 'vlops_traffic_share{model="b",version="1",instance="one"}', values: 0.75x10}
      - {series: 'vlops_traffic_share{model="b",version="2",instance="one"}', values: 0.25x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: VlopsReplicaDown
        exp_alerts:
          - exp_labels: {severity: critical, environment: prod, instance: one}
            exp_annotations: {summary: one cannot be scraped}
      - eval_time: 8m
        alertname: VlopsReplicasDisagree
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations: {summary: Replicas serve different versions of a}

  - name: GPUs
    interval: 1m
    input_series:
      - {series: 'nv_gpu_memory_total_bytes{instance="one"}', values: 100x40}
      - {series: 'nv_gpu_memory_used_bytes{instance="one"}', values: 50x20 95x20}
      - {series: 'nv_gpu_utilization{instance="one"}', values: 0.99x40}
      - {series: 'nv_gpu_utilization{instance="two"}', values: 0.6x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: VlopsGpuMemoryFull}
      - eval_time: 35m
        alertname: VlopsGpuMemoryFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: one}
            exp_annotations: {summary: A GPU of one has under 10% of its memory free}
      - eval_time: 35m
        alertname: VlopsGpuSaturated
        exp_alerts:
          - exp_labels: {severity: warning, instance: one}
            exp_annotations: {summary: A GPU of one is over 95% busy}
