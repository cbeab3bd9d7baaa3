"""Layers and neurons: views of a network's buffers, made on demand."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bpnet._activations import Activation, PReluFunction
from bpnet._arrays import as_finite
from bpnet._computing import compute
from bpnet._engine import Model, make_engine
from bpnet._initializers import Initializer, check_initializer, default_initializer
from bpnet._layout import LayerPlan
from bpnet._samples import as_row
from bpnet._types import Array, Data, Seed

if TYPE_CHECKING:
    from bpnet._network import ActivationNetwork


def _assign(name: str, view: Array, data: Data) -> None:
    values = as_finite(name, data, view.shape, view.dtype)
    if view.flags.writeable:
        view[...] = values
    elif values.any():
        raise ValueError("this network was built with thresholds=False, so they must stay zero")


class ActivationLayer:
    """One layer of a network, found in ``network.layers``. Its arrays are live.

    Examples
    --------
    >>> layer = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 2, 1).layers[0]
    >>> layer.weights = [[2, 3]]
    >>> layer.thresholds[0] = 1
    >>> layer.compute([1, 1])
    array([6.])
    """

    __slots__ = ("_index", "_network")

    def __init__(self, network: ActivationNetwork, index: int) -> None:
        self._network = network
        self._index = index

    def __repr__(self) -> str:
        sizes = f"{self.inputs_count} inputs, {self._plan.neurons} neurons"
        return f"<ActivationLayer: {sizes}, {self.activation_function!r}>"

    @property
    def _plan(self) -> LayerPlan:
        return self._network._layout.plans[self._index]

    @property
    def inputs_count(self) -> int:
        return self._plan.inputs

    @property
    def activation_function(self) -> Activation:
        return self._plan.function

    @property
    def neurons(self) -> tuple[ActivationNeuron, ...]:
        return tuple(ActivationNeuron(self, index) for index in range(self._plan.neurons))

    @property
    def weights(self) -> Array:
        """Neurons × inputs. Under Maxout, each neuron has an adjacent row for each piece."""
        return self._plan.weights(self._network._parameters)

    @weights.setter
    def weights(self, values: Data) -> None:
        _assign("weights", self.weights, values)

    @property
    def thresholds(self) -> Array:
        """What is added to each weighted sum; read-only zeros under ``thresholds=False``."""
        view = self._plan.thresholds(self._network._parameters)
        view.flags.writeable = self._network._thresholds
        return view

    @thresholds.setter
    def thresholds(self, values: Data) -> None:
        _assign("thresholds", self.thresholds, values)

    @property
    def slopes(self) -> Array:
        """Each neuron's learned slope under PReLU; empty under any other function."""
        return self._plan.slopes(self._network._parameters)

    @slopes.setter
    def slopes(self, values: Data) -> None:
        _assign("slopes", self.slopes, values)

    @property
    def output(self) -> Array | None:
        """A copy of the outputs for the last single sample, or None before the first."""
        network = self._network
        if not network._traced[self._index]:
            return None
        return self._plan.traced_outputs(network._trace).copy()

    def compute(self, x: Data) -> Array:
        """Return this layer's outputs for a vector or a matrix of rows, with no scaling."""
        network = self._network
        traced = network._traced[self._index : self._index + 1]
        model = Model(
            [self._plan], network._parameters, network._trace, traced, network._thresholds
        )
        return compute(make_engine(model, network._compiled), model, x)

    def randomize(self, initializer: Initializer | None = None, seed: Seed = None) -> None:
        """Draw new weights and thresholds, by default the way that the network was built."""
        function = self.activation_function
        chosen = check_initializer(initializer) or self._network._initializer
        weights, thresholds = (chosen or default_initializer(function))._draw(
            np.random.default_rng(seed), *self.weights.shape
        )
        self.weights = weights
        if self._network._thresholds:
            self.thresholds = thresholds
        self._reset_slopes()

    def _reset_slopes(self) -> None:
        if isinstance(function := self.activation_function, PReluFunction):
            self.slopes[...] = function.slope

    def set_activation_function(self, function: Activation) -> None:
        """Give this layer another function, and keep its weights."""
        functions = list(self._network._functions)
        functions[self._index] = function
        self._network.set_activation_function(functions)


class ActivationNeuron:
    """One neuron, found in ``layer.neurons``. It computes ``f(weights · x + threshold)``.

    Under Maxout, `weights` has a row and `threshold` a value for each piece.

    Examples
    --------
    >>> neuron = bpnet.ActivationNetwork(bpnet.ThresholdFunction(), 2, 1).layers[0].neurons[0]
    >>> neuron.weights, neuron.threshold = [1, 1], -1.5
    >>> neuron.compute([1, 0]), neuron.compute([1, 1])
    (0.0, 1.0)
    """

    __slots__ = ("_index", "_layer")

    def __init__(self, layer: ActivationLayer, index: int) -> None:
        self._layer = layer
        self._index = index

    def __repr__(self) -> str:
        return f"<ActivationNeuron {self._index} of {self._layer!r}>"

    def _own(self, rows: Array) -> Array:
        pieces = len(rows) // self._layer._plan.neurons
        start = self._index * pieces
        return rows[start, ...] if pieces == 1 else rows[start : start + pieces]

    @property
    def inputs_count(self) -> int:
        return self._layer.inputs_count

    @property
    def weights(self) -> Array:
        return self._own(self._layer.weights)

    @weights.setter
    def weights(self, values: Data) -> None:
        _assign("weights", self.weights, values)

    @property
    def threshold(self) -> float | Array:
        view = self._own(self._layer.thresholds)
        return view if view.ndim else float(view)

    @threshold.setter
    def threshold(self, value: Data) -> None:
        _assign("threshold", self._own(self._layer.thresholds), value)

    @property
    def output(self) -> float | None:
        """The output for the last single sample, or None before the first."""
        outputs = self._layer.output
        return None if outputs is None else float(outputs[self._index])

    def compute(self, x: Data) -> float:
        """Return the output for one vector. The whole layer is computed, as softmax needs."""
        return float(self._layer.compute(as_row("x", x, self.inputs_count)[0])[self._index])
