"""The smooth relatives of ReLU."""

from __future__ import annotations

import math

import numpy as np

from bpnet._basics.settings import flag, number
from bpnet._basics.types import Array, Data
from bpnet._files.registry import register
from bpnet._parts.activations.base import CLayer, Elementwise, Formula, OnnxLayer, as_real, c_loop
from bpnet._parts.activations.gates import (
    CUBIC,
    LINEAR,
    Tail,
    cubic_tail,
    logistic_tail,
    normal_tail,
)
from bpnet._parts.part import with_settings


class _Gated(Elementwise):
    """``x G(x)``, for a symmetric distribution function G."""

    rectifies = True

    def _tail(self, x: Array) -> Tail:
        raise NotImplementedError

    def function(self, x: Data) -> Array:
        sums = as_real(x)
        return self._tail(sums).gated(sums)

    def derivative(self, x: Data) -> Array:
        sums = as_real(x)
        return self._tail(sums).slope(sums)


@register
@with_settings
class GeluFunction(_Gated):
    """``x Φ(x)``, where Φ is the standard normal distribution function.

    Parameters
    ----------
    approximate : bool, default False
        True takes ``(1 + tanh(sqrt(2 / π) (x + 0.044715 x³))) / 2`` for Φ, as PyTorch's
        ``GELU(approximate="tanh")`` does.

    Examples
    --------
    >>> GeluFunction().function([-1, 2]).round(4)
    array([-0.1587,  1.9545])
    """

    approximate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "approximate", flag("approximate", self.approximate))

    @property
    def output_range(self) -> tuple[float, float]:
        return -0.17004075057125406 if self.approximate else -0.16997120747990366, math.inf

    @property
    def formula(self) -> Formula:
        return Formula("tanh_gelu" if self.approximate else "gelu", 0.0)

    def _tail(self, x: Array) -> Tail:
        return cubic_tail(x) if self.approximate else normal_tail(x)

    def to_c(self, layer: CLayer) -> str:
        if self.approximate:
            return c_loop(layer, "x / (1 + exp{f}(-x * ({c} + {d} * x * x)))", c=LINEAR, d=CUBIC)
        return c_loop(layer, "x / 2 * erfc{f}(-{c} * x)", c=math.sqrt(0.5))

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        apply, constant = layer.apply, layer.constant
        if self.approximate:
            cubic = apply("Mul", apply("Mul", z, z), constant(CUBIC))
            gate = apply("Sigmoid", apply("Mul", z, apply("Add", cubic, constant(LINEAR))))
            return apply("Mul", z, gate)
        if layer.dtype != np.float32:
            raise ValueError(
                "ONNX Runtime has no float64 Erf, which GeluFunction() needs: "
                "export with dtype=np.float32"
            )
        gate = apply("Add", apply("Erf", apply("Div", z, constant(math.sqrt(2)))), constant(1))
        return apply("Mul", apply("Mul", z, constant(0.5)), gate)


@register
class SiluFunction(_Gated):
    """``x / (1 + exp(-x))``, also called swish.

    Examples
    --------
    >>> SiluFunction().function([-1, 2]).round(4)
    array([-0.2689,  1.7616])
    """

    core_name = "silu"
    c_expression = "x / (1 + exp{f}(-x))"
    output_range = (-0.2784645427610738, math.inf)

    def _tail(self, x: Array) -> Tail:
        return logistic_tail(x)

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        return layer.apply("Mul", z, layer.apply("Sigmoid", z))


@register
@with_settings
class EluFunction(Elementwise):
    """``x`` where it is positive, else ``alpha (exp(x) - 1)``.

    Parameters
    ----------
    alpha : float, default 1
        How far below zero it levels off; not negative.

    Examples
    --------
    >>> EluFunction().function([-1, 2]).round(4)
    array([-0.6321,  2.    ])
    """

    alpha: float = 1.0
    core_name = "elu"
    c_expression = "x < 0 ? {p} * expm1{f}(x) : x"
    rectifies = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", number("alpha", self.alpha, 0))

    @property
    def output_range(self) -> tuple[float, float]:
        return -self.alpha, math.inf

    @property
    def parameter(self) -> float:
        return self.alpha

    def function(self, x: Data) -> Array:
        sums = as_real(x)
        return np.maximum(sums, 0) + self.alpha * np.expm1(np.minimum(sums, 0))

    def derivative(self, x: Data) -> Array:
        sums = as_real(x)
        return np.where(sums > 0, 1, self.alpha * np.exp(np.minimum(sums, 0)))[()]

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        apply, constant = layer.apply, layer.constant
        if layer.dtype == np.float32:
            return apply("Elu", z, alpha=self.alpha)
        # ONNX Runtime has no float64 Elu. exp(z) - 1 = tanh(z / 2) (exp(z) + 1) does not cancel.
        tanh = apply("Tanh", apply("Mul", z, constant(0.5)))
        curve = apply("Mul", tanh, apply("Add", apply("Exp", z), constant(1)))
        negative = apply("Less", z, constant(0))
        return apply("Where", negative, apply("Mul", curve, constant(self.alpha)), z)


@register
class SoftplusFunction(Elementwise):
    """``log(1 + exp(x))``: a positive output that grows like ``x``.

    Examples
    --------
    >>> SoftplusFunction().function([-1, 2]).round(4)
    array([0.3133, 2.1269])
    """

    core_name = "softplus"
    c_expression = "(x < 0 ? 0 : x) + log1p{f}(exp{f}(-fabs{f}(x)))"
    output_range = (0.0, math.inf)
    rectifies = True

    def function(self, x: Data) -> Array:
        sums = as_real(x)
        return np.maximum(sums, 0) + np.log1p(np.exp(-abs(sums)))

    def derivative(self, x: Data) -> Array:
        sums = as_real(x)
        return np.exp(np.minimum(sums, 0)) / (1 + np.exp(-abs(sums)))

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        apply = layer.apply
        if layer.dtype == np.float32:
            return apply("Softplus", z)
        # ONNX Runtime has no float64 Softplus. The last term is what rounding took from `total`.
        small, one = apply("Exp", apply("Neg", apply("Abs", z))), layer.constant(1)
        total = apply("Add", small, one)
        lost = apply("Div", apply("Sub", small, apply("Sub", total, one)), total)
        return apply("Add", apply("Relu", z), apply("Add", apply("Log", total), lost))
