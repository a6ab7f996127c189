"""The stages, and running them by DVC or Kubeflow."""
