"""Each loss's value, and its error: minus its derivative."""

from __future__ import annotations

import numpy as np

from bpnet._losses import Objective
from bpnet._types import Array
from bpnet.reference._layer import Layer


def output_errors(
    objective: Objective, layer: Layer, z: Array, y: Array, target: Array
) -> tuple[Array, Array, bool]:
    """Return each output's loss and error, and whether that error is already the sum's δ."""
    kind, parameter = objective.kind, objective.parameter
    e = target - y
    if kind == "squared":
        return e * e / 2, e, False
    if kind == "absolute":
        return abs(e), np.sign(e), False
    if kind == "huber":
        clipped = np.clip(e, -parameter, parameter)
        return clipped * (e - clipped / 2), clipped, False
    if kind == "quantile":
        slope = parameter * (e > 0) + (parameter - 1) * (e < 0)
        return slope * e, slope.astype(e.dtype), False
    if kind == "perceptron":
        return abs(e), e, True
    if kind == "poisson":
        if layer.kernel == "exponential":
            return y - target * z, e, True
        return y - target * np.log(y), e / y, False
    if kind == "sigmoid_entropy":
        alpha = layer.function.alpha
        if_one = np.minimum(np.logaddexp(0, -alpha * z), parameter)
        if_zero = np.minimum(np.logaddexp(0, alpha * z), parameter)
        return target * if_one + (1 - target) * if_zero, alpha * e, True
    assert kind == "softmax_entropy"
    surprise = z.max(axis=-1, keepdims=True) - z - np.log(y.max(axis=-1, keepdims=True))
    total = target.sum(axis=-1, keepdims=True)
    return target * np.minimum(surprise, parameter), target - total * y, True
