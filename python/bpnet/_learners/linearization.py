"""The linear algebra of Levenberg-Marquardt."""

from __future__ import annotations

import numpy as np

from bpnet._basics.types import Array

# Rows of the Cholesky factor that are substituted at a time; NumPy has no triangular solve.
_SOLVE_ROWS = 48
# The L2 factors that are tried, over the largest curvature: from its rounding up to itself.
_PENALTY_GRID = np.logspace(-15, 0, 301)


def _solve(matrix: Array, shift: float, vector: Array) -> Array:
    """Solve (matrix + shift I) x = vector; LinAlgError if that is not positive definite."""
    diagonal = matrix.diagonal().copy()
    np.fill_diagonal(matrix, diagonal + shift)
    try:
        lower = np.linalg.cholesky(matrix.T)  # symmetric, and this order spares a transpose
    finally:
        np.fill_diagonal(matrix, diagonal)
    x = vector.copy()
    blocks = [slice(start, start + _SOLVE_ROWS) for start in range(0, len(x), _SOLVE_ROWS)]
    for b in blocks:
        x[b] = np.linalg.solve(lower[b, b], x[b] - lower[b, : b.start] @ x[: b.start])
    for b in reversed(blocks):
        x[b] = np.linalg.solve(lower[b, b].T, x[b] - x[b.stop :] @ lower[b.stop :, b])
    return x


class Linearization:
    """The network's outputs as a linear function of its parameters, around where they are."""

    def __init__(self, parameters: int) -> None:
        self.descent = np.zeros(parameters)  # Jᵀe
        self.gram: Array  # JᵀJ; or JJᵀ, if that is smaller and so J is kept
        self._kept: tuple[Array, Array] | None = None

    def keep(self, jacobian: Array, residuals: Array) -> None:
        self._kept = jacobian, residuals
        self.gram = jacobian @ jacobian.T
        self.descent += residuals @ jacobian

    def add(self, jacobian: Array, residuals: Array, is_first: bool) -> None:
        if is_first:
            self.gram = jacobian.T @ jacobian
        else:
            self.gram += jacobian.T @ jacobian
        self.descent += residuals @ jacobian

    def step(self, shift: float, pull: Array) -> Array:
        """Solve (JᵀJ + shift I) step = Jᵀe − pull."""
        if self._kept is None:
            return _solve(self.gram, shift, self.descent - pull)
        jacobian, residuals = self._kept
        offset = pull / shift
        return np.asarray(
            _solve(self.gram, shift, residuals + jacobian @ offset) @ jacobian - offset
        )

    def likeliest_penalty(
        self, error: float, weights: Array, residuals: int
    ) -> tuple[float, Array]:
        """Return the L2 factor with the most evidence under this model, and the curvatures.

        MacKay's iteration finds the same factor at a minimum. Away from one it takes the
        misfit for noise, and shrinks every weight to zero.
        """
        curvatures, axes = np.linalg.eigh(self.gram)
        curvatures = np.maximum(curvatures, 0)

        factors = curvatures[-1] * _PENALTY_GRID[:, None]
        # For each factor, the least that |e|² + factor |w|² can be.
        if self._kept is None:
            gains = (self.descent @ axes - factors * (weights @ axes)) ** 2 / (curvatures + factors)
            least = 2 * error + factors[:, 0] * (weights @ weights) - gains.sum(axis=1)
        else:
            targets = (self._kept[1] + self._kept[0] @ weights) @ axes
            least = (targets**2 * factors / (curvatures + factors)).sum(axis=1)
        # −2 log evidence, with the noise's variance at its likeliest.
        cost = residuals * np.log(np.maximum(least, np.finfo(float).tiny))
        cost += np.log1p(curvatures / factors).sum(axis=1)
        return float(factors[np.argmin(cost), 0]), curvatures
