# All that a replica needs to know. `repository` must be the same as in the project's own file.
prod:
  host: 0.0.0.0
  service: triton-replicas:8001
  repository: s3://my-bucket/models
