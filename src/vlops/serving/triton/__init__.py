"""The Python models that run inside Triton.

Applications call the router, which has the model's name. It hands each request to a worker, which
holds one version and batches. This package is copied into each model's folder, so its modules
import one another relatively. Only a worker has `vlops`: its bundle's own copy.
"""
