# For applications.
apiVersion: v1
kind: Service
metadata:
  name: triton
spec:
  selector: {app: triton}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
---
# Resolves to every replica, for releases and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: triton-replicas
  labels: {app: triton-replicas}
spec:
  clusterIP: None
  # A replica that is still starting must not miss a rollback unnoticed.
  publishNotReadyAddresses: true
  selector: {app: triton}
  ports:
    - {name: grpc, port: 8001}
    - {name: triton-metrics, port: 8002}
    - {name: vlops-metrics, port: 8003}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
spec:
  podSelector:
    matchLabels: {app: triton}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {vlops-client: "true"}
      ports: [{port: http}, {port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: triton-metrics}, {port: vlops-metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: triton
spec:
  selector:
    matchLabels: {app: triton-replicas}
  endpoints:
    - port: triton-metrics
      interval: 15s
      relabelings: [{targetLabel: environment, replacement: prod}]
    - port: vlops-metrics
      interval: 15s
      relabelings: [{targetLabel: environment, replacement: prod}]
