"""The checked way into `compute`, for networks and for single layers."""

from __future__ import annotations

import numpy as np

from bpnet._arrays import Matrix, Sparse, as_matrix
from bpnet._engine import Engine, Model
from bpnet._rows import check_rows
from bpnet._samples import wrong_shape
from bpnet._types import Array, Data


def as_vector_or_rows(model: Model, x: Data) -> Matrix:
    width = model.plans[0].inputs
    inputs = as_matrix("x", x)
    if inputs.shape == () and width == 1 and not isinstance(inputs, Sparse):
        return inputs.reshape(1)
    if inputs.ndim not in (1, 2) or inputs.shape[-1] != width:
        expected = f"a vector of length {width} or a matrix of shape (rows, {width})"
        raise wrong_shape("x", inputs.shape, width, expected)
    return inputs


def check_inputs(model: Model, rows: Matrix) -> None:
    check_rows("x", rows, None, model.input_scaling, model.parameters.dtype)


def compute(engine: Engine, model: Model, x: Data) -> Array:
    inputs = as_vector_or_rows(model, x)
    if inputs.ndim == 1 and not isinstance(inputs, Sparse):
        output = engine.compute_row(inputs)
        if output is not None:
            return output
        check_inputs(model, inputs[None])
        raise ValueError("x changed while it was being read")
    outputs = np.empty((len(inputs), model.plans[-1].neurons), model.parameters.dtype)
    if not engine.compute(inputs, outputs):
        check_inputs(model, inputs)
    return outputs
