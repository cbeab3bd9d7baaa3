"""Per-sample learning as plain loops, written out for one shape and compiled by Numba."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numba
import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.peers import compiled_rows
from benchmarks.timing import Contestant

# Larger networks take seconds to compile, and JAX was well ahead on those that we tried.
MOST_WEIGHTS = 150_000


class Layer(NamedTuple):
    """Where a layer lies in the flat parameters `p`, and in the flat outputs `y` and errors `e`."""

    inputs: int
    neurons: int
    start: int
    place: int

    @property
    def by_neuron(self) -> bool:
        """The longer side of the weights is contiguous, so that the inner loop is vectorised."""
        return self.inputs > self.neurons

    @property
    def pairs(self) -> str:
        i, j = f"i in range({self.inputs})", f"j in range({self.neurons})"
        return f"for {j}:\n for {i}:\n " if self.by_neuron else f"for {i}:\n for {j}:\n "

    @property
    def weight(self) -> str:
        offset = f"j * {self.inputs} + i" if self.by_neuron else f"i * {self.neurons} + j"
        return f"{self.start} + {offset}"

    @property
    def threshold(self) -> str:
        return f"{self.start + self.inputs * self.neurons} + j"

    @property
    def input(self) -> str:
        return f"y[{self.place - self.inputs} + i]" if self.place else "x[row, i]"


def layers_of(case: Case) -> list[Layer]:
    layers, start, place = [], 0, 0
    for inputs, neurons in pairwise(case.sizes):
        layers.append(Layer(inputs, neurons, start, place))
        start, place = start + (inputs + 1) * neurons, place + neurons
    return layers


def forward(layer: Layer) -> Iterator[str]:
    y, each = f"y[{layer.place} + j]", f"for j in range({layer.neurons}):"
    term = f"p[{layer.weight}] * {layer.input}"
    if layer.by_neuron:
        yield f"{each}\n s = p[{layer.threshold}]"
        yield f" for i in range({layer.inputs}): s += {term}\n {y} = s"
    else:
        yield f"{each} {y} = p[{layer.threshold}]"
        yield f"{layer.pairs} {y} += {term}"
    yield f"{each} {y} = 1 / (1 + np.exp(-{y}))"


def backward(case: Case, layer: Layer, is_last: bool) -> Iterator[str]:
    def move(index: str, gradient: str) -> str:
        step = f"{case.rate * (1 - case.momentum)} * {gradient}"
        if not case.momentum:
            return f"p[{index}] += {step}"
        carried = f"{case.rate * case.momentum} * u[{index}]"
        return f"d = {carried} + {step}; u[{index}] = d; p[{index}] += d"

    y, e = f"y[{layer.place} + j]", f"e[{layer.place} + j]"
    each, below = f"for j in range({layer.neurons}):", f"e[{layer.place - layer.inputs} + i]"
    yield f"{each} {e} = {f'(t[row, j] - {y})' if is_last else e} * {y} * (1 - {y})"
    if layer.place:
        yield f"for i in range({layer.inputs}): {below} = 0"
        yield f"{layer.pairs} {below} += p[{layer.weight}] * {e}"
    yield f"{layer.pairs} {move(layer.weight, f'{e} * {layer.input}')}"
    yield f"{each} {move(layer.threshold, e)}"


def compile_epoch(case: Case) -> Any:
    layers = layers_of(case)
    last, size = layers[-1], sum(case.sizes[1:])
    steps = [line for layer in layers for line in forward(layer)]
    steps += [line for layer in layers[::-1] for line in backward(case, layer, layer is last)]
    # The compiler knows that arrays made within the function overlap nothing.
    source = [
        "def epoch(state, x, t):",
        " p, u = state[0].copy(), state[1].copy()",
        f" y, e = np.empty({size}), np.empty({size})",
        " for row in range(len(x)):",
        *(f"  {line}" for line in "\n".join(steps).splitlines()),
        " for k in range(len(p)): state[0, k] = p[k]; state[1, k] = u[k]",
    ]
    names: dict[str, Any] = {"np": np}
    exec("\n".join(source), names)
    return numba.njit(names["epoch"], fastmath=True, error_model="numpy")


def learning(case: Case) -> Contestant | None:
    if case.weights > MOST_WEIGHTS:
        return None
    rows = compiled_rows(case)
    x, t = case.inputs[:rows], case.targets[:rows]
    blocks: list[Array] = []
    for layer, weights in zip(layers_of(case), case.first_weights(), strict=True):
        blocks += [weights.T if layer.by_neuron else weights, np.zeros(layer.neurons)]
    parameters = np.concatenate([block.ravel() for block in blocks])
    state, epoch = np.stack([parameters, np.zeros_like(parameters)]), compile_epoch(case)

    def outputs() -> Array:
        y = x
        for layer in layers_of(case):
            end = layer.start + layer.inputs * layer.neurons
            order: Any = "F" if layer.by_neuron else "C"
            weights = state[0, layer.start : end].reshape(layer.inputs, -1, order=order)
            y = 1 / (1 + np.exp(-y @ weights - state[0, end : end + layer.neurons]))
        return y

    return Contestant(lambda: epoch(state, x, t), rows, outputs)
