"""Standardising the columns of inputs and targets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bpnet._arrays import Matrix
from bpnet._rows import blocks, check_rows
from bpnet._types import Array

# A spread this small beside the mean is the rounding of a constant.
_CONSTANT = 16 * np.finfo(np.float64).eps


class Scaling(NamedTuple):
    """Maps each column to ``(x - mean) / scale``. Both arrays are read-only float64."""

    mean: Array
    scale: Array


def frozen_scaling(mean: Array, scale: Array) -> Scaling:
    scaling = Scaling(np.array(mean, np.float64), np.array(scale, np.float64))
    for values in scaling:
        values.flags.writeable = False
    return scaling


def measure(name: str, matrix: Matrix) -> Scaling:
    """Return each column's mean and standard deviation; a constant column's scale is 1."""
    rows = len(matrix)
    if rows == 0:
        raise ValueError(f"{name} has no rows to take a scaling from")
    with np.errstate(all="ignore"):
        # Measuring from the first row makes a constant column's spread exactly zero.
        origin = matrix[:1][0].astype(np.float64)
        mean = origin + sum((matrix[b] - origin).sum(axis=0) for b in blocks(matrix)) / rows
        squares = sum(np.square(matrix[b] - mean).sum(axis=0) for b in blocks(matrix))
        scale = np.sqrt(squares / rows)
    if not np.isfinite(scale).all():
        check_rows(name, matrix, None, None, np.dtype(np.float64))
        column = np.flatnonzero(~np.isfinite(scale))[0]
        raise ValueError(f"column {column} of {name} is too large to scale: its variance overflows")
    return frozen_scaling(mean, np.where(scale > _CONSTANT * abs(mean), scale, 1.0))
