"""Bayesian regularisation for Levenberg-Marquardt. See docs/algorithm.md."""
