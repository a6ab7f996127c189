# Every target needs an `environment` label that holds its name in environments.yaml.
groups:
  - name: vlops
    rules:
      - record: vlops:observed
        expr: >
          sum by (environment, model, version, task, signal, bin)
            (increase(vlops_observed_total[30m]))

      # The share of recent requests that would have to change bins to be spread like the version's
      # held-out records: 0 is the same, and 1 is nothing in common. Too few requests give no value.
      - record: vlops:drift
        expr: >
          sum without (bin) (abs(
            vlops:observed / ignoring (bin) group_left () (sum without (bin) (vlops:observed) >= 200)
            - max by (environment, model, version, task, signal, bin) (vlops_reference_share)
          )) / 2

      # Triton knows version 3 of `shop` as the model `shop.v3`.
      - record: vlops:queue_seconds
        expr: >
          label_replace(label_replace(
            sum by (environment, model) (rate(nv_inference_queue_duration_us{model=~".+\\.v\\d+"}[5m]))
            / (sum by (environment, model) (rate(nv_inference_request_success[5m])) > 0) / 1e6,
          "version", "$1", "model", ".+\\.v(\\d+)"), "model", "$1", "model", "(.+)\\.v\\d+")

      - alert: VlopsDrift
        expr: vlops:drift > 0.3
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}@{{ $labels.version }}: {{ $labels.signal }} has drifted"

      # Clients' bad requests are not the model's failures, and are left out.
      - alert: VlopsFailing
        expr: >
          sum by (environment, model, version)
            (rate(vlops_requests_total{outcome=~"failed|overloaded"}[5m]))
          / sum by (environment, model, version)
            (rate(vlops_requests_total{outcome!="bad_request"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }}@{{ $labels.version }} fails over 1% of good requests"

      - alert: VlopsSlow
        expr: >
          histogram_quantile(0.95,
            sum by (environment, model, version, le) (rate(vlops_request_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}@{{ $labels.version }} takes over 2.5 s for 5% of requests"

      - alert: VlopsQueueing
        expr: vlops:queue_seconds > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 1 s for {{ $labels.model }}@{{ $labels.version }}"

      - alert: VlopsReplicaDown
        expr: up{environment!=""} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      # Where replicas agree, a model's shares add up to 1.
      - alert: VlopsReplicasDisagree
        expr: >
          sum by (environment, model)
            (max by (environment, model, version) (vlops_traffic_share)) > 1.001
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Replicas serve different versions of {{ $labels.model }}"

      - alert: VlopsGpuMemoryFull
        expr: nv_gpu_memory_used_bytes / nv_gpu_memory_total_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.instance }} has under 10% of its memory free"

      - alert: VlopsGpuSaturated
        expr: avg_over_time(nv_gpu_utilization[5m]) > 0.95
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.instance }} is over 95% busy"
