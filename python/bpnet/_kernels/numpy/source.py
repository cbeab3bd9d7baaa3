"""The row source: the user's rows as a network sees them, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bpnet._basics.types import Array
from bpnet._data.rows import Scaling, block_rows, prepare, spans
from bpnet._data.samples import SUM_TOLERANCE, Samples
from bpnet._kernels.interface import Model
from bpnet._parts.losses import Objective

# Fewer rows than this at a time would slow the matrix products down.
_LEAST_BLOCK = 256


class Refused(Exception):
    """The data has a value that cannot be learned from."""


def in_range(targets: Array, objective: Objective) -> bool:
    """A NaN passes, and then shows in the loss unless its weight is zero."""
    if objective.sums_to_one and (abs(targets.sum(axis=-1) - 1) > SUM_TOLERANCE).any():
        return False
    return not ((targets < objective.low) | (targets > objective.high)).any()


class Source:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._dtype = model.parameters.dtype
        widest = max(plan.inputs + plan.sums for plan in model.plans)
        self.block_rows = max(_LEAST_BLOCK, block_rows(widest))

    def inputs(self, rows: Array) -> Array:
        return prepare(rows, self._model.input_scaling, self._dtype)

    def outputs(self, y: Array) -> Array:
        scaling = self._model.output_scaling
        return y if scaling is None else (y * scaling.scale + scaling.mean).astype(self._dtype)

    def targets(
        self, samples: Samples, rows: slice | Array, objective: Objective
    ) -> tuple[Array, Array]:
        """Return some rows' targets, and a column of their weights or one for each output."""
        given, weights = samples.answers[rows], samples.sample_weight
        weights = np.ones((len(given), 1)) if weights is None else weights[rows]
        weights = weights.reshape(len(given), -1)
        if samples.targets is None:
            targets = given[:, None] == np.arange(self._model.plans[-1].neurons)
            if not targets.any(axis=-1).all():
                raise Refused
            return np.asarray(targets, self._dtype), weights
        are_gradients = objective.kind == "given_gradient"
        targets = prepare(given, None if are_gradients else self._model.output_scaling, self._dtype)
        if not in_range(targets, objective):
            present = samples.target_weights()
            if present is None or not in_range(np.where(present[rows], targets, np.nan), objective):
                raise Refused
        return targets, weights

    def read(
        self, samples: Samples, rows: slice | Array, objective: Objective
    ) -> tuple[Array, Array, Array]:
        """Return the inputs, targets and weights of some rows."""
        self._model.poll()
        if not isinstance(rows, slice) and (rows.min() < 0 or rows.max() >= len(samples.inputs)):
            raise Refused
        x = self.inputs(samples.inputs[rows])
        if not np.isfinite(x).all():
            raise Refused
        return x, *self.targets(samples, rows, objective)

    def blocks(
        self, samples: Samples, objective: Objective, batch: slice | Array | None = None
    ) -> Iterator[tuple[Array, Array, Array]]:
        order = samples.order if batch is None else batch
        if isinstance(order, slice):
            order = np.arange(order.start, order.stop)
        for rows in spans(len(samples.inputs), self.block_rows, order):
            yield self.read(samples, rows, objective)

    def plain_row(self, row: object, width: int, scaling: Scaling | None) -> Array | None:
        if type(row) is not np.ndarray or row.shape != (width,) or row.dtype.kind not in "biuf":
            return None
        values = prepare(row, scaling, self._dtype)
        return values if np.isfinite(values).all() else None
