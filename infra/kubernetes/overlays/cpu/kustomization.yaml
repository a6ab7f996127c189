apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: vlops, newName: registry.example.com/vlops, newTag: 0.1.0}
