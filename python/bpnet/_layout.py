"""Where each weight lives in a network's one buffer.

The layout is the same for every kernel and CPU. Gradients and learners' state share it.
Padding is always zero, and `flatten` keeps it away from users and files.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bpnet._activations import Activation, kernel_of, pieces_of
from bpnet._types import Array

# A cache line, which is also the widest vector.
_LINE_BYTES = 64
# Rows that are a multiple of this apart fall into the same few cache sets.
_COLLIDING_BYTES = 512
# The source rows that a transposing copy has open at once.
_STRIP = 256
# How much work a row for each neuron must save to pay for summing across vector lanes.
_BY_NEURON_GAIN = 1.5


class LayerPlan(NamedTuple):
    """One layer's function, sizes and offsets, in elements."""

    function: Activation
    inputs: int
    neurons: int
    sums: int  # neurons × Maxout pieces
    # The matrix has a row for each input; or for each sum, if that wastes fewer lanes.
    by_neuron: bool
    stride: int
    # Offsets into the parameters. Slopes always have room, so that functions can change.
    weights_at: int
    thresholds_at: int
    slopes_at: int
    # Offsets into a trace, which holds one sample's sums and outputs, or their errors.
    sums_at: int
    outputs_at: int

    @property
    def parameters_count(self) -> int:
        """The number of parameters, without padding."""
        return self.sums * (self.inputs + 1 + (kernel_of(self.function) == "prelu"))

    def weights(self, buffer: Array) -> Array:
        rows = buffer[self.weights_at : self.thresholds_at].reshape(-1, self.stride)
        return rows[:, : self.inputs] if self.by_neuron else rows[:, : self.sums].T

    def thresholds(self, buffer: Array) -> Array:
        return buffer[self.thresholds_at : self.thresholds_at + self.sums]

    def slopes(self, buffer: Array) -> Array:
        learned = self.neurons if kernel_of(self.function) == "prelu" else 0
        return buffer[self.slopes_at : self.slopes_at + learned]

    def traced_sums(self, trace: Array) -> Array:
        return trace[self.sums_at : self.sums_at + self.sums]

    def traced_outputs(self, trace: Array) -> Array:
        return trace[self.outputs_at : self.outputs_at + self.neurons]


class Layout:
    """The plans of a network's layers, and the buffers that follow them."""

    def __init__(
        self, functions: Sequence[Activation], sizes: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        self.dtype = dtype
        self._line = _LINE_BYTES // dtype.itemsize
        self.size = self.trace_size = 0
        self.plans = tuple(map(self._place, functions, sizes, sizes[1:]))
        self.count = sum(plan.parameters_count for plan in self.plans)

    def _padded(self, count: int) -> int:
        return -(-count // self._line) * self._line

    def _place(self, function: Activation, inputs: int, neurons: int) -> LayerPlan:
        sums = neurons * pieces_of(function)
        work_by_neuron = sums * (self._padded(inputs) + 2 * self._line)
        by_neuron = sums == 1 or inputs * self._padded(sums) >= _BY_NEURON_GAIN * work_by_neuron
        rows, stride = (sums, self._padded(inputs)) if by_neuron else (inputs, self._padded(sums))
        if stride * self.dtype.itemsize % _COLLIDING_BYTES == 0:
            stride += self._line
        thresholds_at = self.size + rows * stride
        plan = LayerPlan(
            function,
            inputs,
            neurons,
            sums,
            by_neuron,
            stride,
            weights_at=self.size,
            thresholds_at=thresholds_at,
            slopes_at=thresholds_at + self._padded(sums),
            sums_at=self.trace_size,
            outputs_at=self.trace_size + self._padded(sums),
        )
        self.size = plan.slopes_at + 3 * self._padded(neurons)
        self.trace_size = plan.outputs_at + 4 * self._padded(neurons)
        return plan

    def zeros(self, size: int) -> Array:
        """Return `size` zeros that start on a cache line."""
        spare = np.zeros(size + self._line, self.dtype)
        start = -spare.ctypes.data % _LINE_BYTES // self.dtype.itemsize
        return spare[start : start + size]

    def _views(self, buffer: Array) -> Iterator[Array]:
        """Yield the parameters in their public order."""
        for plan in self.plans:
            yield plan.weights(buffer)
            yield plan.thresholds(buffer)
            if kernel_of(plan.function) == "prelu":
                yield plan.slopes(buffer)

    def flatten(self, buffer: Array) -> Array:
        vector = np.empty(self.count, self.dtype)
        for view, part in self._matched(buffer, vector):
            _copy(part, view)
        return vector

    def unflatten(self, vector: Array, buffer: Array) -> None:
        for view, part in self._matched(buffer, vector):
            _copy(view, part)

    def _matched(self, buffer: Array, vector: Array) -> Iterator[tuple[Array, Array]]:
        start = 0
        for view in self._views(buffer):
            yield view, vector[start : start + view.size].reshape(view.shape)
            start += view.size


def _copy(target: Array, source: Array) -> None:
    """Copy, and if that transposes a large matrix, do it in strips that stay in the cache."""
    if target.size < _STRIP**2 or target.ndim == 1:
        target[...] = source
        return
    if target.strides[0] < target.strides[1]:
        target, source = target.T, source.T
    for first in range(0, target.shape[1], _STRIP):
        target[:, first : first + _STRIP] = source[:, first : first + _STRIP]
