#!/bin/sh
# Prints an overlay's manifests: sh infra/kubernetes/render.sh gpu | kubectl apply -n NAMESPACE -f -
# kustomize cannot wrap a file in a resource, so the alert rules are added here.
set -eu
cd "$(dirname "$0")"
kubectl kustomize "overlays/${1:?Name an overlay: cpu or gpu}"
cat <<END
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vlops
spec:
$(sed 's/^/  /' ../prometheus/rules.yml)
END
