"""Activations, losses and initializers. Each is one class, with all of its formulas."""
