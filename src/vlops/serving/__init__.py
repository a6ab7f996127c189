"""A bundle's runtime, the Triton model and its client. Nothing here needs torch."""
