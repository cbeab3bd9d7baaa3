"""An estimator's network, and the `coefs_` and `intercepts_` that are views of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from operator import is_
from typing import Any

import numpy as np

import bpnet
from bpnet._types import Array

FUNCTIONS = {
    "identity": bpnet.IdentityFunction(),
    "logistic": bpnet.SigmoidFunction(alpha=1),
    "tanh": bpnet.TanhFunction(),
    "relu": bpnet.ReluFunction(),
    "softmax": bpnet.SoftmaxFunction(),
    "exp": bpnet.ExponentialFunction(),
}


def first_weights(
    sizes: Sequence[int], activation: str, dtype: type, random: np.random.RandomState
) -> tuple[list[Array], list[Array]]:
    """Draw coefficients and intercepts from the stream exactly as scikit-learn does."""
    coefs, intercepts = [], []
    for inputs, neurons in pairwise(sizes):
        limit = math.sqrt((2 if activation == "logistic" else 6) / (inputs + neurons))
        drawn: Array = random.uniform(-limit, limit, (inputs + 1, neurons)).astype(dtype)
        coefs.append(drawn[:-1])
        intercepts.append(drawn[-1])
    return coefs, intercepts


class Weights:
    """A network, with the arrays that were handed out for it."""

    def __init__(self, network: bpnet.ActivationNetwork, activations: tuple[str, str]) -> None:
        self.network = network
        self.activations = activations
        self.coefs = [layer.weights.T for layer in network.layers]
        self.intercepts = [layer.thresholds for layer in network.layers]
        self._views = self.coefs + self.intercepts

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.network, self.activations)

    def are_those_of(self, estimator: Any) -> bool:
        arrays = [*estimator.coefs_, *estimator.intercepts_]
        return (
            len(arrays) == len(self._views)
            and all(map(is_, arrays, self._views))
            and self.activations == (estimator.activation, estimator.out_activation_)
        )

    def hand_to(self, estimator: Any) -> None:
        estimator.coefs_, estimator.intercepts_ = list(self.coefs), list(self.intercepts)


def follow(estimator: Any, weights: Weights | None) -> Weights:
    """Return a network that holds the estimator's arrays: the same one, wherever they fit it."""
    coefs = [np.asarray(each) for each in estimator.coefs_]
    if not coefs or len(coefs) != len(estimator.intercepts_) or {c.ndim for c in coefs} != {2}:
        raise ValueError("coefs_ must have a matrix, and intercepts_ a vector, for each layer")
    sizes = (len(coefs[0]), *(each.shape[1] for each in coefs))
    hidden, output = activations = estimator.activation, estimator.out_activation_
    if weights is None or (weights.network._sizes, weights.activations) != (sizes, activations):
        network = bpnet.ActivationNetwork(
            FUNCTIONS[hidden],
            *sizes,
            output_function=FUNCTIONS[output],
            dtype=np.float32 if coefs[0].dtype == np.float32 else np.float64,
            seed=0,
        )
        weights = Weights(network, activations)
    # One vector, so that arrays which are views of other layers are read before any is written.
    parts = []
    for view, coef, intercept in zip(weights.coefs, coefs, estimator.intercepts_, strict=True):
        if coef.shape != view.shape or np.size(intercept) != view.shape[1]:
            raise ValueError(f"coefs_ and intercepts_ do not fit layers of sizes {sizes}")
        parts += [coef.T, intercept]
    weights.network.set_parameters(np.concatenate(parts, axis=None))
    return weights
