"""Feature extraction and the one training loop."""
