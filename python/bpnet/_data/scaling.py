"""Standardising the columns of inputs and targets."""

from __future__ import annotations

import numpy as np

from bpnet._basics.types import Array, Data
from bpnet._data.arrays import Matrix, as_finite
from bpnet._data.rows import Scaling, blocks, check_rows

# A spread this small beside the mean is the rounding of a constant.
_CONSTANT = 16 * np.finfo(np.float64).eps


def frozen_scaling(mean: Array, scale: Array) -> Scaling:
    scaling = Scaling(np.array(mean, np.float64), np.array(scale, np.float64))
    for values in scaling:
        values.flags.writeable = False
    return scaling


def as_scaling(given: Data, width: int) -> Scaling:
    """Return a pair of a mean and a scale for each column, checked and read-only."""
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(f"a scaling must be (mean, scale) or None, got {given!r:.80}")
    mean, scale = (
        as_finite(name, values, (width,), np.dtype(np.float64))
        for name, values in zip(Scaling._fields, given, strict=True)
    )
    if (scale < np.finfo(np.float64).tiny).any():  # the engines multiply by its inverse
        raise ValueError(f"each scale must be positive, got {scale.min():g}")
    return frozen_scaling(mean, scale)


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
