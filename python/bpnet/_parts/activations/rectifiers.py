"""ReLU and its leaky relatives."""

from __future__ import annotations

import math

import numpy as np

from bpnet._basics.settings import number
from bpnet._basics.types import Array, Data
from bpnet._files.registry import register
from bpnet._parts.activations.base import (
    DerivativeFromOutput,
    Elementwise,
    OnnxLayer,
    Vectors,
    as_real,
)
from bpnet._parts.part import with_settings


@register
class ReluFunction(DerivativeFromOutput):
    """``max(x, 0)``. Its derivative at 0 is taken as 0.

    Examples
    --------
    >>> ReluFunction().function([-3, 2])
    array([0., 2.])
    """

    core_name = "relu"
    c_expression = "x < 0 ? 0 : x"
    output_range = (0.0, math.inf)
    rectifies = True

    def function(self, x: Data) -> Array:
        return np.maximum(as_real(x), 0)

    def derivative2(self, y: Data) -> Array:
        output = as_real(y)
        return (output > 0).astype(output.dtype)

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        return layer.apply("Relu", z)


def _leaky(x: Array, slope: float | Array) -> Array:
    return np.where(x > 0, x, slope * x)[()]


def _leaky_derivative(x: Array, slope: float | Array) -> Array:
    return np.where(x > 0, np.ones_like(x), slope)[()]


def _leaky_onnx(layer: OnnxLayer, z: str, slope: str) -> str:
    # ONNX Runtime has no LeakyRelu or PRelu in float64.
    negative = layer.apply("Less", z, layer.constant(0))
    return layer.apply("Where", negative, layer.apply("Mul", z, slope), z)


@register
@with_settings
class LeakyReluFunction(DerivativeFromOutput):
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
    core_name = "leaky_relu"
    c_expression = "x < 0 ? {p} * x : x"
    rectifies = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", number("slope", self.slope, 0))

    @property
    def output_range(self) -> tuple[float, float]:
        return -math.inf if self.slope else 0.0, math.inf

    @property
    def parameter(self) -> float:
        return self.slope

    def function(self, x: Data) -> Array:
        return _leaky(as_real(x), self.slope)

    def derivative2(self, y: Data) -> Array:
        return _leaky_derivative(as_real(y), self.slope)

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        return _leaky_onnx(layer, z, layer.constant(self.slope))


@register
@with_settings
class PReluFunction(Elementwise):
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
    core_name = "prelu"
    c_expression = "x < 0 ? {slopes}[j] * x : x"
    rectifies = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", number("slope", self.slope))

    def function(self, x: Data) -> Array:
        return _leaky(as_real(x), self.slope)

    def derivative(self, x: Data) -> Array:
        return _leaky_derivative(as_real(x), self.slope)

    @property
    def first_values(self) -> dict[str, float]:
        return {"slopes": self.slope}

    def forward(self, z: Array, vectors: Vectors) -> Array:
        return _leaky(z, vectors["slopes"])

    def backward(
        self, z: Array, y: Array, errors: Array, vectors: Vectors
    ) -> tuple[Array, Vectors]:
        deltas = errors * _leaky_derivative(z, vectors["slopes"])
        return deltas, {"slopes": errors * np.minimum(z, 0)}

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        return _leaky_onnx(layer, z, layer.vectors["slopes"])
