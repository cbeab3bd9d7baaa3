"""The activations. See "Adding a part" in docs/architecture.md."""
