"""scikit-learn's losses, and the figures that it reports for them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.special

import bpnet
from bpnet._data.samples import Samples
from bpnet._parts.losses import Loss


class ClippedEntropy(bpnet.CrossEntropyLoss):
    """scikit-learn reports the loss of probabilities that are clipped to machine epsilon."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        object.__setattr__(self, "_ceiling", -math.log(np.finfo(dtype).eps))

    @property
    def parameter(self) -> float:
        return float(vars(self)["_ceiling"])


def loss_named(name: str, dtype: np.dtype[Any]) -> Loss:
    if name == "log_loss":
        return ClippedEntropy(dtype)
    return {"poisson": bpnet.PoissonLoss, "squared_error": bpnet.SquaredLoss}[name]()


class Reporter:
    """Turns our mean loss on some samples into the figure that scikit-learn reports."""

    def __init__(self, loss: str, outputs: int, samples: Samples) -> None:
        rows = slice(None) if samples.order is None else samples.order
        weights = None if samples.weights is None else samples.weights[rows]
        self.rows = samples.rows
        self.total_weight = samples.rows if weights is None else float(weights.sum())
        self._factor = 1 / outputs if loss == "squared_error" else 1.0
        self._offset = 0.0
        if loss == "poisson" and samples.targets is not None and self.total_weight:
            counts = samples.targets[rows]  # the deviance is zero at a perfect fit
            floors = (scipy.special.xlogy(counts, counts) - counts).sum(axis=1)
            self._offset = float(np.average(floors, weights=weights))

    def __call__(self, mean_loss: float, penalty: float = 0.0) -> float:
        return self._factor * mean_loss + self._offset + penalty
