"""Activation functions: the formulas in NumPy, and the name of each one's compiled kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

import numpy as np

from bpnet._settings import count, number
from bpnet._types import Array, Data


class Elementwise(Protocol):
    """What a user's own activation needs: two methods that map an array to an array."""

    def function(self, x: Array, /) -> Array: ...

    def derivative(self, x: Array, /) -> Array: ...


class BuiltIn:
    """An activation that the compiled kernels know."""

    _kernel: ClassVar[str]
    # Targets outside this range can never be reached.
    _range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    @property
    def _parameter(self) -> float:
        """The one number that the kernel takes."""
        return 0.0


Activation: TypeAlias = BuiltIn | Elementwise


def _real(x: Data) -> Array:
    values = np.asarray(x)
    return values if values.dtype.kind == "f" else values.astype(np.float64)


class _Smooth(BuiltIn):
    """An activation whose derivative follows from its output."""

    def function(self, x: Data) -> Array:
        """Return f(x)."""
        raise NotImplementedError

    def derivative2(self, y: Data) -> Array:
        """Return f'(x), given y = f(x)."""
        raise NotImplementedError

    def derivative(self, x: Data) -> Array:
        """Return f'(x)."""
        return self.derivative2(self.function(x))


@dataclass(frozen=True)
class _Steep(_Smooth):
    alpha: float = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", number("alpha", self.alpha, 0, math.inf, "()"))


class SigmoidFunction(_Steep):
    """The logistic function ``1 / (1 + exp(-alpha x))``, from 0 to 1.

    Parameters
    ----------
    alpha : float, default 2
        The steepness. AForge.NET's default is 2; the textbook's function has 1.

    Examples
    --------
    >>> float(SigmoidFunction().function(0))
    0.5
    """

    _kernel = "sigmoid"
    _range = (0.0, 1.0)

    @property
    def _parameter(self) -> float:
        return self.alpha

    def function(self, x: Data) -> Array:
        with np.errstate(over="ignore"):  # 1 / inf is the right answer
            return 1 / (1 + np.exp(-self.alpha * _real(x)))

    def derivative2(self, y: Data) -> Array:
        output = _real(y)
        return self.alpha * output * (1 - output)


class BipolarSigmoidFunction(_Steep):
    """``2 / (1 + exp(-alpha x)) - 1``, from -1 to 1, which is ``tanh(alpha x / 2)``.

    Parameters
    ----------
    alpha : float, default 2
        The steepness.

    Examples
    --------
    >>> float(BipolarSigmoidFunction(alpha=3).derivative(0))
    1.5
    """

    _kernel = "tanh"
    _range = (-1.0, 1.0)

    @property
    def _parameter(self) -> float:
        return self.alpha / 2

    def function(self, x: Data) -> Array:
        return np.tanh(self.alpha / 2 * _real(x))

    def derivative2(self, y: Data) -> Array:
        return self.alpha / 2 * (1 - _real(y) ** 2)


@dataclass(frozen=True)
class TanhFunction(_Smooth):
    """The hyperbolic tangent, from -1 to 1.

    Examples
    --------
    >>> float(TanhFunction().derivative(0))
    1.0
    """

    _kernel = "tanh"
    _range = (-1.0, 1.0)

    @property
    def _parameter(self) -> float:
        return 1.0

    def function(self, x: Data) -> Array:
        return np.tanh(_real(x))

    def derivative2(self, y: Data) -> Array:
        return 1 - _real(y) ** 2


@dataclass(frozen=True)
class IdentityFunction(_Smooth):
    """``f(x) = x``: the output layer for regression.

    Examples
    --------
    >>> IdentityFunction().function([-3, 2])
    array([-3.,  2.])
    """

    _kernel = "identity"

    def function(self, x: Data) -> Array:
        return +_real(x)

    def derivative2(self, y: Data) -> Array:
        return np.ones_like(_real(y))[()]


@dataclass(frozen=True)
class ExponentialFunction(_Smooth):
    """``exp(x)``: a positive output, for counts and rates under `PoissonLoss`.

    Examples
    --------
    >>> float(ExponentialFunction().function(0))
    1.0
    """

    _kernel = "exponential"

    def function(self, x: Data) -> Array:
        return np.exp(_real(x))

    def derivative2(self, y: Data) -> Array:
        return +_real(y)


@dataclass(frozen=True)
class ReluFunction(_Smooth):
    """``max(x, 0)``. Its derivative at 0 is taken as 0.

    Examples
    --------
    >>> ReluFunction().function([-3, 2])
    array([0., 2.])
    """

    _kernel = "relu"

    def function(self, x: Data) -> Array:
        return np.maximum(_real(x), 0)

    def derivative2(self, y: Data) -> Array:
        output = _real(y)
        return (output > 0).astype(output.dtype)


def leaky(x: Array, slope: float | Array) -> Array:
    return np.where(x > 0, x, slope * x)[()]


def leaky_derivative(x: Array, slope: float | Array) -> Array:
    return np.where(x > 0, np.ones_like(x), slope)[()]


@dataclass(frozen=True)
class LeakyReluFunction(_Smooth):
    """``x`` where it is positive, else ``slope x``.

    Parameters
    ----------
    slope : float, default 0.01
        The slope left of zero; not negative.

    Examples
    --------
    >>> LeakyReluFunction(0.1).function([-3, 2])
    array([-0.3,  2. ])
    """

    slope: float = 0.01
    _kernel = "leaky_relu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", number("slope", self.slope, 0))

    @property
    def _parameter(self) -> float:
        return self.slope

    def function(self, x: Data) -> Array:
        return leaky(_real(x), self.slope)

    def derivative2(self, y: Data) -> Array:
        return leaky_derivative(_real(y), self.slope)


@dataclass(frozen=True)
class PReluFunction(BuiltIn):
    """A leaky ReLU in which each neuron learns its own slope, kept in ``layer.slopes``.

    Parameters
    ----------
    slope : float, default 0.25
        The slope that every neuron starts from, and that the methods here use.

    Examples
    --------
    >>> PReluFunction().function([-4, 2])
    array([-1.,  2.])
    """

    slope: float = 0.25
    _kernel = "prelu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", number("slope", self.slope))

    def function(self, x: Data) -> Array:
        """Return f(x)."""
        return leaky(_real(x), self.slope)

    def derivative(self, x: Data) -> Array:
        """Return f'(x)."""
        return leaky_derivative(_real(x), self.slope)


@dataclass(frozen=True)
class MaxoutFunction(BuiltIn):
    """Each neuron gives the largest of several weighted sums.

    Parameters
    ----------
    pieces : int, default 2
        The sums for each neuron. Their rows of ``layer.weights`` are adjacent.

    Examples
    --------
    >>> bpnet.ActivationNetwork(MaxoutFunction(3), 5, 2).layers[0].weights.shape
    (6, 5)
    """

    pieces: int = 2
    _kernel = "maxout"

    def __post_init__(self) -> None:
        object.__setattr__(self, "pieces", count("pieces", self.pieces))


@dataclass(frozen=True)
class SoftmaxFunction(BuiltIn):
    """``exp(x) / sum(exp(x))`` over a layer: the probabilities of exclusive classes.

    Examples
    --------
    >>> bpnet.ActivationNetwork(SoftmaxFunction(), 2, 4).compute([0, 0])
    array([0.25, 0.25, 0.25, 0.25])
    """

    _kernel = "softmax"
    _range = (0.0, 1.0)


class Step(_Smooth):
    """A jump at zero. It is flat elsewhere, so only `PerceptronLearning` can train it."""

    _kernel = "step"

    @property
    def _parameter(self) -> float:
        return self._range[0]

    def function(self, x: Data) -> Array:
        sums = _real(x)
        return np.where(sums >= 0, np.ones_like(sums), self._range[0])[()]

    def derivative2(self, y: Data) -> Array:
        return np.zeros_like(_real(y))[()]


@dataclass(frozen=True)
class ThresholdFunction(Step):
    """1 where ``x >= 0``, else 0.

    Examples
    --------
    >>> ThresholdFunction().function([-1, 0, 1])
    array([0., 1., 1.])
    """

    _range = (0.0, 1.0)


@dataclass(frozen=True)
class SignFunction(Step):
    """+1 where ``x >= 0``, else -1.

    Examples
    --------
    >>> SignFunction().function([-1, 0, 1])
    array([-1.,  1.,  1.])
    """

    _range = (-1.0, 1.0)


def kernel_of(function: Activation) -> str | None:
    """Name a built-in's kernel. A user's subclass has none: it may change the formula."""
    if isinstance(function, BuiltIn) and type(function).__module__ == __name__:
        return function._kernel
    return None


def pieces_of(function: Activation) -> int:
    return function.pieces if isinstance(function, MaxoutFunction) else 1
