"""The one training loop, and `train`, which is built on it."""
