apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - triton.yaml
  - network.yaml
  - watcher.yaml
configMapGenerator:
  - name: triton
    files:
      - environments.yaml
