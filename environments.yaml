# Where models are served, and what a version must show to go live there.
# docs/releases.md in vlops's repository lists every setting.

# The embedded Triton, which `vlops serve` runs on this machine.
local:
  ports: {http: 8000, grpc: 8001, triton_metrics: 8002, vlops_metrics: 8003, prometheus: 8004}
  gate:
    margin: 0.03

# prod:
#   service: triton-replicas.vlops.svc:8001
#   repository: s3://my-bucket/models
#   prometheus: http://prometheus.monitoring.svc:9090
#   device: cuda
#   automatic: true
#   canary: {shares: [0.05, 0.25, 0.5], seconds: 300}
#   watch: {new_records: 1000}
#   gate:
#     slices: [night]
#     rules:
#       - {rule: floor, task: vqa, metric: accuracy, value: 0.7}
#       - {rule: latency, value: 250}
