"""One layer's forward and backward steps, for a vector or a matrix of rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from bpnet._activations import kernel_of, leaky, leaky_derivative
from bpnet._layout import LayerPlan
from bpnet._types import Array


class Layer:
    def __init__(self, plan: LayerPlan, parameters: Array) -> None:
        self.plan = plan
        self.function: Any = plan.function
        self.kernel = kernel_of(plan.function)
        self.weights = plan.weights(parameters)
        self.thresholds = plan.thresholds(parameters)
        self.slopes = plan.slopes(parameters)
        self.span = slice(plan.weights_at, plan.slopes_at + self.slopes.size)

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return the sums z and the outputs y."""
        z = x @ self.weights.T + self.thresholds
        if self.kernel == "softmax":
            powers = np.exp(z - z.max(axis=-1, keepdims=True))
            return z, powers / powers.sum(axis=-1, keepdims=True)
        if self.kernel == "maxout":
            return z, self._by_piece(z).max(axis=-1)
        if self.kernel == "prelu":
            return z, leaky(z, self.slopes)
        if self.kernel is None:  # a user's function may write to its argument
            return z, np.asarray(self.function.function(z.copy()), z.dtype)
        return z, self.function.function(z)

    def backward(self, z: Array, y: Array, errors: Array) -> tuple[Array, Array | None]:
        """Turn the outputs' errors into the sums' errors δ and, under PReLU, the slopes'."""
        if self.kernel == "softmax":
            return y * (errors - (errors * y).sum(axis=-1, keepdims=True)), None
        if self.kernel == "maxout":
            pieces = self._by_piece(z)
            won = pieces.argmax(axis=-1)[..., None] == np.arange(pieces.shape[-1])
            return np.where(won, errors[..., None], 0).reshape(z.shape), None
        if self.kernel == "prelu":
            return errors * leaky_derivative(z, self.slopes), errors * np.minimum(z, 0)
        if self.kernel is None:
            return errors * np.asarray(self.function.derivative(z.copy()), z.dtype), None
        return errors * self.function.derivative2(y), None

    def _by_piece(self, z: Array) -> Array:
        return z.reshape(*z.shape[:-1], self.plan.neurons, self.function.pieces)
