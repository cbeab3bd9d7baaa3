"""Losses, and which output layers each one makes sense on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from bpnet._activations import Activation, BuiltIn, kernel_of
from bpnet._settings import number

# Targets that were scaled into a range in float32 can miss it by about this much.
_ROUNDING = 1e-6


class Loss:
    """A measure of error, summed over outputs and samples. Below, ``e = target - y``."""

    _kernel: ClassVar[str]

    @property
    def _parameter(self) -> float:
        """The one number that the kernel takes."""
        return 0.0


@dataclass(frozen=True)
class SquaredLoss(Loss):
    """``e ** 2 / 2``: the default, except on a softmax output.

    Examples
    --------
    >>> zero = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
    >>> zero.gradient([[0]], [3], SquaredLoss())[0]
    4.5
    """

    _kernel = "squared"


@dataclass(frozen=True)
class CrossEntropyLoss(Loss):
    """``-target log(y)`` on a softmax output, where it is the default.

    On a sigmoid output it is binary: ``-target log(y) - (1 - target) log(1 - y)``. Both are
    computed from the weighted sums, so they stay finite when the output saturates.

    Examples
    --------
    >>> undecided = bpnet.ActivationNetwork(bpnet.SigmoidFunction(), 1, 1)
    >>> round(undecided.gradient([[0]], [1], CrossEntropyLoss())[0], 4)
    0.6931
    """

    _kernel = "cross_entropy"

    @property
    def _parameter(self) -> float:
        """The most that ``-log(y)`` counts for in the reported loss."""
        return math.inf


@dataclass(frozen=True)
class AbsoluteLoss(Loss):
    """``abs(e)``: fits the median, so outliers pull little.

    Examples
    --------
    >>> zero = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
    >>> zero.gradient([[0]], [3], AbsoluteLoss())[0]
    3.0
    """

    _kernel = "absolute"


@dataclass(frozen=True)
class HuberLoss(Loss):
    """``e ** 2 / 2`` up to ``abs(e) = delta``, and ``delta (abs(e) - delta / 2)`` beyond.

    Examples
    --------
    >>> zero = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
    >>> zero.gradient([[0]], [3], HuberLoss(delta=1))[0]
    2.5
    """

    delta: float = 1.0
    _kernel = "huber"

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", number("delta", self.delta, 0, math.inf, "()"))

    @property
    def _parameter(self) -> float:
        return self.delta


@dataclass(frozen=True)
class QuantileLoss(Loss):
    """``max(quantile e, (quantile - 1) e)``: fits that quantile of the targets.

    Examples
    --------
    >>> zero = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
    >>> zero.gradient([[0]], [4], QuantileLoss(0.75))[0]
    3.0
    """

    quantile: float
    _kernel = "quantile"

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantile", number("quantile", self.quantile, 0, 1, "()"))

    @property
    def _parameter(self) -> float:
        return self.quantile


@dataclass(frozen=True)
class PoissonLoss(Loss):
    """``y - target log(y)``: for counts, on an `ExponentialFunction` output.

    Examples
    --------
    >>> one = bpnet.ActivationNetwork(bpnet.ExponentialFunction(), 1, 1)
    >>> one.gradient([[0]], [3], PoissonLoss())[0]
    1.0
    """

    _kernel = "poisson"


class PerceptronLoss(Loss):
    """The perceptron's rule as a loss: it reports ``abs(e)``, and δ is ``e`` itself."""

    _kernel = "perceptron"


class Objective(NamedTuple):
    """A loss paired with an output layer, in the kernels' terms."""

    kind: str
    parameter: float
    # The range that targets must lie in, rounding allowed for.
    low: float
    high: float
    sums_to_one: bool = False


def check_loss(name: str, loss: object) -> Loss | None:
    if loss is not None and not isinstance(loss, Loss):
        raise TypeError(f"{name} must be a loss such as SquaredLoss(), got {loss!r}")
    return loss


def default_loss(output: Activation) -> Loss:
    return CrossEntropyLoss() if kernel_of(output) == "softmax" else SquaredLoss()


def require_gradient(functions: Sequence[Activation]) -> None:
    for index, function in enumerate(functions):
        if kernel_of(function) == "step":
            raise ValueError(
                f"layer {index} has {function!r}, whose gradient is zero: train a single such "
                "layer with PerceptronLearning, or use a smooth function like SigmoidFunction()"
            )


def pair(loss: Loss | None, output: Activation, outputs_count: int) -> Objective:
    """Pair a loss, or the default one, with an output layer; refuse what makes no sense."""
    loss = check_loss("loss", loss) or default_loss(output)
    kind, kernel = loss._kernel, kernel_of(output)
    low, high = output._range if kernel and isinstance(output, BuiltIn) else BuiltIn._range
    if kernel == "softmax" and outputs_count == 1:
        raise ValueError(
            "a softmax over one neuron is always 1: give each class a neuron, "
            "or use SigmoidFunction() with CrossEntropyLoss()"
        )
    if kind == "cross_entropy":
        if kernel not in {"softmax", "sigmoid"}:
            raise ValueError(f"{loss!r} needs a softmax or sigmoid output, got {output!r}")
        kind = f"{kernel}_entropy"
    if kind == "poisson":
        if kernel not in {"exponential", None}:
            raise ValueError(f"{loss!r} needs an ExponentialFunction() output, got {output!r}")
        low = 0.0
    return Objective(kind, loss._parameter, low - _ROUNDING, high + _ROUNDING)
