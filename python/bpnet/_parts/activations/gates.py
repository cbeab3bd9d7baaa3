"""The gates of SiLU and GELU, in float64.

Each of these activations is x G(x), for a symmetric distribution function G. With a = |x| that
is max(x, 0) - a G(-a), so only the lower tail of G is needed, and nothing cancels or overflows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bpnet._basics.types import Array

# The approximate GELU's gate is the logistic function of x (LINEAR + CUBIC x²).
LINEAR, CUBIC = 1.5957691216057308, 0.07135481627260025
# Each as a short part, whose products are exact, and the rest.
_LINEAR_PARTS = 51 / 32, 0.0020191216057307117
_CUBIC_PARTS = 74821 / 2**20, -4.975523178247366e-8
_LOG_ROOT_TWO_PI_PARTS = 235 / 256, 9.697832046727417e-4
# NumPy has no erf. Φ(-a) = φ(a) / (a + P(a) / Q(a)), by a minimax fit that is good to 5e-18.
_P = (
    *(5.73956179840441e-7, 1.7218651682962527e-5, 2.538969462347405e-4, 2.3867972057329116e-3),
    *(0.015678421121342274, 0.07454004396055794, 0.25718834496184173, 0.6256445622749901),
    *(0.9880187357500813, 0.7978845608028654),
)
_Q = (
    *(5.739561798865349e-7, 1.7218651674187903e-5, 2.550448593481413e-4, 2.4212344700459505e-3),
    *(0.016182772654623583, 0.07921029101749573, 0.28704660642696306, 0.7611163550573691),
    *(1.4188829667994178, 1.6937274259607986, 1.0),
)
_LOG_TWO_PARTS = 0.6931471803691238, 1.9082149292705877e-10


class Tail(NamedTuple):
    """G(-a) = value 2^n. The power is applied last, since it underflows before a G(-a) does."""

    a: Array  # no larger than where the tail is zero, which keeps its powers finite
    value: Array
    n: Array
    density: Array  # G'(-a) / 2^n

    def gated(self, x: Array) -> Array:
        """Return x G(x)."""
        return (np.maximum(x, 0) - np.ldexp(self.a * self.value, self.n)).astype(x.dtype)

    def slope(self, x: Array) -> Array:
        """Return G(x) + x G'(x). The slopes at x and -x sum to 1."""
        left = np.ldexp(self.value - self.a * self.density, self.n)
        return np.where(x < 0, left, 1 - left).astype(x.dtype)[()]


def _magnitude(x: Array, limit: float) -> Array:
    return np.minimum(abs(x), limit, dtype=np.float64)


def _rounded(x: Array, bits: int) -> Array:
    return np.rint(x * 2.0**bits) * 2.0**-bits


def _decay(high: Array, low: Array | float) -> tuple[Array, Array]:
    """Return m and n such that exp(-high - low) = m 2^n, without rounding that sum."""
    n = np.rint(np.fmin(high, 1e3) * (-1 / math.log(2)))  # fmin keeps NaN from the integers
    return np.exp(-(n * _LOG_TWO_PARTS[0] + high + (n * _LOG_TWO_PARTS[1] + low))), n.astype(
        np.intc
    )


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    return total + coefficients[-1]


def _sigmoid_tail(a: Array, power: Array, n: Array, steepness: Array | float) -> Tail:
    """For G(-a) = 1 / (1 + exp(t)), given exp(-t) = power 2^n, and dt/da."""
    total = 1 + np.ldexp(power, n)
    value = power / total
    return Tail(a, value, n, steepness * value / total)


def logistic_tail(x: Array) -> Tail:
    a = _magnitude(x, 752)
    return _sigmoid_tail(a, *_decay(a, 0), 1)


def cubic_tail(x: Array) -> Tail:
    a = _magnitude(x, 21.75)
    high = _rounded(a, 12)
    low, square = a - high, high * high
    exact = _LINEAR_PARTS[0] + _CUBIC_PARTS[0] * square
    factor = _rounded(exact, 10)
    rest = _LINEAR_PARTS[1] + _CUBIC_PARTS[1] * square + (exact - factor) + CUBIC * low * (a + high)
    decay = _decay(high * factor, a * rest + low * factor)
    return _sigmoid_tail(a, *decay, LINEAR + 3 * CUBIC * a * a)


def normal_tail(x: Array) -> Tail:
    a = _magnitude(x, 38.75)
    high, (exact, rest) = _rounded(a, 19), _LOG_ROOT_TWO_PI_PARTS
    density, n = _decay(high * high / 2 + exact, (a - high) * (a + high) / 2 + rest)
    return Tail(a, density / (a + _polynomial(_P, a) / _polynomial(_Q, a)), n, density)
