"""Activations whose outputs each depend on several sums."""

from __future__ import annotations

import numpy as np

from bpnet._basics.settings import count
from bpnet._basics.types import Array
from bpnet._files.registry import register
from bpnet._parts.activations.base import (
    Activation,
    CLayer,
    OnnxLayer,
    Vectors,
)
from bpnet._parts.part import with_settings


@register
@with_settings
class MaxoutFunction(Activation):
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
    core_name = "maxout"
    rectifies = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "pieces", count("pieces", self.pieces))

    @property
    def sums_per_neuron(self) -> int:
        return self.pieces

    def _by_neuron(self, z: Array) -> Array:
        return z.reshape(*z.shape[:-1], z.shape[-1] // self.pieces, self.pieces)

    def forward(self, z: Array, vectors: Vectors) -> Array:
        return self._by_neuron(z).max(axis=-1)

    def backward(
        self, z: Array, y: Array, errors: Array, vectors: Vectors
    ) -> tuple[Array, Vectors]:
        won = self._by_neuron(z).argmax(axis=-1)[..., None] == np.arange(self.pieces)
        return np.where(won, errors[..., None], 0).reshape(z.shape), {}

    def to_c(self, layer: CLayer) -> str:
        return f"""\
for (long j = 0; j < {layer.neurons}; j++) {{
    const {layer.real} *pieces = z + j * {self.pieces};
    {layer.real} largest = pieces[0];
    for (long k = 1; k < {self.pieces}; k++) largest = pieces[k] > largest ? pieces[k] : largest;
    z[j] = largest;
}}"""

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        pieces = layer.apply(
            "Reshape", z, layer.constant([0, layer.neurons, self.pieces], np.int64)
        )
        return layer.apply("ReduceMax", pieces, axes=[2], keepdims=0)


@register
class SoftmaxFunction(Activation):
    """``exp(x) / sum(exp(x))`` over a layer: the probabilities of exclusive classes.

    Examples
    --------
    >>> bpnet.ActivationNetwork(SoftmaxFunction(), 2, 4).compute([0, 0])
    array([0.25, 0.25, 0.25, 0.25])
    """

    core_name = "softmax"
    is_distribution = True
    output_range = (0.0, 1.0)

    def forward(self, z: Array, vectors: Vectors) -> Array:
        powers = np.exp(z - z.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def backward(
        self, z: Array, y: Array, errors: Array, vectors: Vectors
    ) -> tuple[Array, Vectors]:
        return y * (errors - (errors * y).sum(axis=-1, keepdims=True)), {}

    def to_c(self, layer: CLayer) -> str:
        each = f"for (long j = 0; j < {layer.neurons}; j++)"
        return f"""\
{layer.real} largest = z[0], total = 0;
{each} largest = z[j] > largest ? z[j] : largest;
{each} total += z[j] = exp{layer.suffix}(z[j] - largest);
{each} z[j] /= total;"""

    def to_onnx(self, layer: OnnxLayer, z: str) -> str:
        return layer.apply("Softmax", z)
