"""The forward and backward passes, for a vector or a matrix of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from bpnet._basics.types import Array
from bpnet._kernels.interface import Model
from bpnet._parts.losses import Measured, Objective
from bpnet._parts.objectives import CustomLoss

# For each layer, the errors of each block after its weights: first δ, which the weights share.
Errors: TypeAlias = list[list[Array]]


class Signal(NamedTuple):
    """What went into a layer, its sums, and what came out."""

    x: Array
    z: Array
    y: Array


class Passes:
    def __init__(self, model: Model) -> None:
        self._activations = [plan.activation for plan in model.plans]
        self.weights = [plan.weights(model.parameters) for plan in model.plans]
        self._thresholds = [plan.thresholds(model.parameters) for plan in model.plans]
        self._vectors = [plan.vectors(model.parameters) for plan in model.plans]
        learning = (index for index, plan in enumerate(model.plans) if plan.blocks[0].learns)
        self._lowest_learning = next(learning, len(model.plans))

    def forward(self, x: Array, masks: Sequence[Array] = ()) -> list[Signal]:
        signals = []
        for index, activation in enumerate(self._activations):
            z = x @ self.weights[index].T + self._thresholds[index]
            y = activation.forward(z, self._vectors[index])
            signals.append(Signal(x, z, y))
            x = y * masks[index] if index < len(masks) else y
        return signals

    def measure(
        self, signals: list[Signal], targets: Array, objective: Objective, weights: Array | None
    ) -> Measured:
        """Return weighted losses and errors. A weight of zero silences even a missing target."""
        given, loss = (self._activations[-1], signals[-1].z, signals[-1].y, targets), objective.loss
        if isinstance(loss, CustomLoss):
            measured = loss.measure(*given, weights is not None and weights.shape[-1] > 1)
        else:
            measured = loss.measure(*given)
        if weights is None:
            return measured
        losses, errors = (np.where(weights, weights * each, 0) for each in measured[:2])
        return Measured(losses, errors.astype(targets.dtype), measured.by_sums)

    def backward(
        self, signals: list[Signal], errors: Array, by_sums: bool, masks: Sequence[Array] = ()
    ) -> Errors:
        """Pass the errors of the outputs, or of the last layer's sums, down the network."""
        found = [[errors] if by_sums else self._differentiate(-1, signals, errors)]
        for index in reversed(range(len(signals) - 1)):
            if index < self._lowest_learning:
                zeros = np.zeros_like(signals[index].y)
                found.append(
                    [np.zeros_like(signals[index].z), *[zeros] * len(self._vectors[index])]
                )
                continue
            errors = found[-1][0] @ self.weights[index + 1]
            if masks:
                errors *= masks[index]
            found.append(self._differentiate(index, signals, errors))
        return found[::-1]

    def _differentiate(self, index: int, signals: list[Signal], errors: Array) -> list[Array]:
        (_, z, y), vectors = signals[index], self._vectors[index]
        deltas, vector_errors = self._activations[index].backward(z, y, errors, vectors)
        return [deltas, *map(vector_errors.__getitem__, vectors)]
