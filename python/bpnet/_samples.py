"""A training set whose shapes fit a network.

Shapes are checked here, once. Values are checked by the kernels as they read each block;
when they refuse one, `Samples.check` finds it and says what is wrong.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpnet._arrays import Matrix, Sparse, as_array, as_matrix, column_names, contiguous
from bpnet._rows import check_rows
from bpnet._types import Array, Data

if TYPE_CHECKING:
    from bpnet._losses import Objective
    from bpnet._network import ActivationNetwork


class Samples(NamedTuple):
    """Rows to learn from. The vectors are contiguous, and `order` may repeat or omit rows."""

    inputs: Matrix
    targets: Matrix | None  # either these, with a column for each output,
    labels: Array | None  # or a class number (intp) for each row
    weights: Array | None  # float64
    order: Array | None  # intp
    names: tuple[str, ...] | None

    @property
    def rows(self) -> int:
        return len(self.inputs if self.order is None else self.order)

    def row_numbers(self) -> Array:
        return np.arange(len(self.inputs)) if self.order is None else self.order

    def check(self, network: ActivationNetwork, objective: Objective) -> None:
        """Raise a ValueError for the first value that cannot be learned from."""
        order, dtype = self.order, network.dtype
        if order is not None:
            _check_indices("order", order, len(self.inputs), "row numbers")
        check_rows("inputs", self.inputs, order, network.input_scaling, dtype)
        if self.targets is not None:
            scaling, low, high = network.output_scaling, objective.low, objective.high
            check_rows("targets", self.targets, order, scaling, dtype, low, high)
        if self.labels is not None:
            _check_indices("targets", self.labels, network.outputs_count, "class labels")


def _check_indices(name: str, values: Array, limit: int, what: str) -> None:
    good = (values >= 0) & (values < limit) & (values == np.floor(values))
    if not good.all():
        index = np.argmin(good)
        raise ValueError(
            f"{name} must be {what}: whole numbers from 0 to {limit - 1}, "
            f"got {values[index]} at index {index}"
        )


def _as_indices(name: str, values: Array, limit: int, what: str) -> Array:
    if values.dtype.kind != "i":  # the cast could hide a fraction or wrap around
        _check_indices(name, values.astype(np.float64), limit, what)
    return contiguous(values, np.intp)


def check_names(network: ActivationNetwork, data: Data) -> tuple[str, ...] | None:
    """Return the names of `data`'s columns, if it has any, once they match the network's."""
    if type(data) is np.ndarray:
        return None
    names, expected = column_names(data), network.input_names
    if names is None and hasattr(data, "iloc") and data.index.inferred_type == "string":
        names = tuple(data.index)  # one row of a DataFrame
    if names is not None and expected is not None and names != expected:
        fault = "in another order" if sorted(names) == sorted(expected) else "that differ"
        raise ValueError(
            f"the inputs have columns {fault}: expected {list(expected)}, got {list(names)}"
        )
    return names


def wrong_shape(name: str, shape: tuple[int, ...], width: int, expected: str) -> ValueError:
    hint = ""
    if len(shape) == 1 and width == 1:
        hint = ". For many samples of one value each, pass x[:, None]"
    elif len(shape) == 2 and shape[0] == width:
        hint = ". Samples are rows, so it may need transposing"
    return ValueError(f"{name} must be {expected}, got shape {shape}{hint}")


def as_inputs(data: Data, width: int) -> Matrix:
    matrix = as_matrix("inputs", data)
    if matrix.ndim != 2 or matrix.shape[1] != width:
        if matrix.shape == (0,):
            raise ValueError("inputs has no rows")
        raise wrong_shape("inputs", matrix.shape, width, f"a matrix of shape (rows, {width})")
    return matrix


def as_targets(data: Data, rows: int, width: int, labelled: bool = False) -> Matrix:
    """Return a column for each output or, if `labelled` allows it, one column of labels."""
    matrix = as_matrix("targets", data)
    shape = matrix.shape
    if len(shape) == 1 and not isinstance(matrix, Sparse):
        matrix = matrix[:, None]
    if matrix.ndim != 2 or not (matrix.shape[1] == width or (labelled and matrix.shape[1] == 1)):
        expected = f"({rows}, {width})" + (f" or ({rows},)" if labelled or width == 1 else "")
        hint = ". Class labels need a SoftmaxFunction() output" if len(shape) == 1 else ""
        raise ValueError(f"targets must have shape {expected}, got {shape}{hint}")
    if shape[0] != rows:
        raise ValueError(f"inputs has {rows} rows, but targets has {shape[0]}")
    return matrix


def as_weights(data: Data, rows: int) -> Array:
    weights = as_array("sample_weight", data)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    weights = contiguous(weights, np.float64)
    if not (weights.min() >= 0 and weights.max() < np.inf):
        index = np.argmin((weights >= 0) & (weights < np.inf))
        raise ValueError(
            f"sample_weight must be finite and not negative, got {weights[index]} at index {index}"
        )
    return weights


def as_order(data: Data, rows: int) -> Array:
    order = as_array("order", data)
    if order.dtype.kind == "b":
        raise TypeError("order must be row numbers, got booleans: pass np.flatnonzero(mask)")
    if order.ndim != 1:
        raise ValueError(f"order must be a vector of row numbers, got shape {order.shape}")
    if len(order) == 0:
        raise ValueError("order has no rows to learn from")
    return _as_indices("order", order, rows, "row numbers")


def as_samples(
    network: ActivationNetwork,
    inputs: Data,
    targets: Data,
    sample_weight: Data = None,
    order: Data = None,
) -> Samples:
    names = check_names(network, inputs)
    first, last = network._layout.plans[0], network._layout.plans[-1]
    matrix = as_inputs(inputs, first.inputs)
    rows = len(matrix)
    if rows == 0:
        raise ValueError("inputs has no rows to learn from")
    wanted = as_targets(targets, rows, last.neurons, network._takes_labels)
    weights = None if sample_weight is None else as_weights(sample_weight, rows)
    order = None if order is None else as_order(order, rows)
    if wanted.shape[1] == last.neurons:
        return Samples(matrix, wanted, None, weights, order, names)
    labels = _as_indices("targets", wanted[:][:, 0], last.neurons, "class labels")
    return Samples(matrix, None, labels, weights, order, names)


def as_row(name: str, data: Data, *widths: int) -> Array:
    """Return one sample's values as a matrix of one row. A lone number is a vector of one."""
    vector = as_array(name, data)
    if vector.ndim > 1 or vector.size not in widths:
        raise wrong_shape(name, vector.shape, 0, f"a vector of length {widths[0]}")
    return vector.reshape(1, -1)


def as_target_row(network: ActivationNetwork, target: Data) -> Array:
    width = network.outputs_count
    return as_row("target", target, width, 1 if network._takes_labels else width)


def as_sample(network: ActivationNetwork, input: Data, target: Data) -> Samples:
    check_names(network, input)
    row = as_row("input", input, network.inputs_count)
    return as_samples(network, row, as_target_row(network, target))
