apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: triton
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: triton
                image: registry.example.com/vlops:0.1.0-gpu
                resources:
                  limits: {nvidia.com/gpu: 1}
