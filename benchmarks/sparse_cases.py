"""A classifier whose inputs are wide and nearly all zero."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.cases import Array, Case

VALUES = 50  # in a row
ROWS = 20_000


@dataclass(frozen=True)
class SparseCase(Case):
    dtype: str = "float32"
    classify: bool = True

    @property
    def rate(self) -> float:
        return 1e-3 if self.rule == "adam" else 0.01

    @property
    def rows(self) -> int:
        """Fewer where the dense layers above the first are large."""
        dense = self.weights - self.sizes[0] * self.sizes[1]
        return min(ROWS, max(256, 10**9 // (dense + 1)))

    @cached_property
    def inputs(self) -> Any:
        """One column from each of as many bands as there are values, so none comes twice."""
        rng, band = np.random.default_rng(0), self.sizes[0] // VALUES
        columns = rng.integers(band, size=(self.rows, VALUES)) + band * np.arange(VALUES)
        values = rng.normal(size=columns.size) / math.sqrt(VALUES)
        starts = VALUES * np.arange(self.rows + 1, dtype=np.int32)
        parts = values.astype(self.dtype), columns.ravel().astype(np.int32), starts
        return scipy.sparse.csr_array(parts, shape=(self.rows, self.sizes[0]))

    @cached_property
    def targets(self) -> Array:
        scores = self.inputs @ np.random.default_rng(1).normal(size=(self.sizes[0], self.sizes[-1]))
        scores[:, 0] += 1
        return np.asarray(scores == scores.max(axis=1, keepdims=True), self.dtype)
