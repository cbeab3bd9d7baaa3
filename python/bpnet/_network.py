"""The network: one buffer of parameters, and the kernels that are bound to it."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bpnet._activations import Activation, kernel_of, pieces_of
from bpnet._arrays import as_array, as_finite
from bpnet._computing import as_vector_or_rows, check_inputs, compute
from bpnet._engine import Model, make_engine
from bpnet._errors import DivergenceError
from bpnet._initializers import Initializer, check_initializer
from bpnet._layers import ActivationLayer
from bpnet._layout import Layout
from bpnet._losses import Loss, Objective, pair, require_gradient
from bpnet._persistent import Persistent
from bpnet._samples import Samples, as_inputs, as_samples, as_targets, check_names
from bpnet._scaling import Scaling, measure
from bpnet._settings import count, flag
from bpnet._types import Array, Data, Seed

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class ActivationNetwork(Persistent):
    """A feed-forward network of fully connected layers, each ``y = f(W x + thresholds)``.

    Parameters
    ----------
    function : activation, or a list with one for each layer
        A built-in, or your own object whose ``function`` and ``derivative`` map arrays to
        arrays. A network with one of your own runs on the NumPy kernels.
    inputs_count : int
    *neurons_count : int
        The size of each layer; the last is the number of outputs.
    output_function : activation, optional
        Replaces the last layer's function.
    initializer : initializer, optional
        By default `He` for the ReLU family and Maxout, and `Glorot` otherwise.
    thresholds : bool, default True
        False holds every threshold at zero.
    seed : int or numpy.random.Generator, optional
    dtype : numpy.float64 or numpy.float32

    Examples
    --------
    >>> network = ActivationNetwork(bpnet.SigmoidFunction(), 2, 4, 1, seed=0)
    >>> network
    ActivationNetwork(SigmoidFunction(alpha=2.0), 2, 4, 1)
    >>> network.compute([0, 1]).shape, network.compute(np.zeros((5, 2))).shape
    ((1,), (5, 1))
    """

    __slots__ = (
        *("_layout", "_thresholds", "_initializer", "_parameters", "_trace", "_traced"),
        *("_input_names", "_lock", "_engine", "_model", "_takes_labels"),
    )
    _compiled: ClassVar[bool] = True

    def __init__(
        self,
        function: Activation | Sequence[Activation],
        inputs_count: int,
        *neurons_count: int,
        output_function: Activation | None = None,
        initializer: Initializer | None = None,
        thresholds: bool = True,
        seed: Seed = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        if not neurons_count:
            raise ValueError("a network needs at least one layer: give its size after the inputs'")
        sizes = [count("inputs_count", inputs_count)]
        sizes += [count("each of neurons_count", neurons) for neurons in neurons_count]
        functions = _one_for_each_layer(function, len(neurons_count))
        if output_function is not None:
            functions[-1] = _check_function(output_function)
        if np.dtype(dtype) not in (np.float64, np.float32):
            raise ValueError(f"dtype must be float64 or float32, got {np.dtype(dtype)}")
        self._initializer = check_initializer(initializer)
        self._allocate(Layout(functions, sizes, np.dtype(dtype)), flag("thresholds", thresholds))
        self.randomize(seed=seed)

    def _allocate(self, layout: Layout, thresholds: bool) -> None:
        self._layout = layout
        self._thresholds = thresholds
        self._parameters = layout.zeros(layout.size)
        self._trace = layout.zeros(layout.trace_size)
        self._traced = np.zeros(len(layout.plans), bool)
        self._input_names: tuple[str, ...] | None = None
        # Held while training, so that threads which share a network take turns.
        self._lock = threading.RLock()
        self._bind(layout, None, None)

    def _bind(self, layout: Layout, inputs: Scaling | None, outputs: Scaling | None) -> None:
        """Take on new functions or scalings. The buffers stay, and so do views of them."""
        output = layout.plans[-1].function
        if outputs is not None and kernel_of(output) != "identity":
            raise ValueError(f"scaled targets need an IdentityFunction() output, got {output!r}")
        buffers = self._parameters, self._trace, self._traced
        model = Model(layout.plans, *buffers, self._thresholds, inputs, outputs)
        with self._lock:
            self._engine = make_engine(model, self._compiled)
            self._layout, self._model = layout, model
            self._takes_labels = kernel_of(output) == "softmax"
            self._traced[...] = False

    def __repr__(self) -> str:
        functions = self._functions
        shown = functions[0] if all(f == functions[0] for f in functions) else list(functions)
        arguments = [repr(shown), *map(str, self._sizes)]
        if not self._thresholds:
            arguments.append("thresholds=False")
        if self.dtype != np.float64:
            arguments.append(f"dtype=np.{self.dtype}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def _functions(self) -> tuple[Activation, ...]:
        return tuple(plan.function for plan in self._layout.plans)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.inputs_count, *(plan.neurons for plan in self._layout.plans)

    @property
    def inputs_count(self) -> int:
        return self._layout.plans[0].inputs

    @property
    def outputs_count(self) -> int:
        return self._layout.plans[-1].neurons

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def layers(self) -> tuple[ActivationLayer, ...]:
        return tuple(ActivationLayer(self, index) for index in range(len(self._layout.plans)))

    @property
    def input_names(self) -> tuple[str, ...] | None:
        """The columns of the first DataFrame that the network learned from or was scaled to."""
        return self._input_names

    @property
    def input_scaling(self) -> Scaling | None:
        """The inputs' ``mean`` and ``scale``, once `fit_scaling` has measured them."""
        return self._model.input_scaling

    @property
    def output_scaling(self) -> Scaling | None:
        """The targets' ``mean`` and ``scale``, once `fit_scaling` has measured them."""
        return self._model.output_scaling

    @property
    def output(self) -> Array | None:
        """The result of the last single-vector `compute` or ``run``; None before the first."""
        output, scaling = self.layers[-1].output, self.output_scaling
        if output is not None and scaling is not None:
            output[...] = output * scaling.scale + scaling.mean
        return output

    def compute(self, x: Data) -> Array:
        """Return a new vector of outputs for a vector, or a matrix for a matrix of rows.

        Many threads may call this at once.
        """
        output = self._engine.compute_row(x)
        if output is None:
            check_names(self, x)
            return compute(self._engine, self._model, x)
        return output

    def randomize(self, initializer: Initializer | None = None, seed: Seed = None) -> None:
        """Draw new weights and thresholds, by default the way that the network was built."""
        rng = np.random.default_rng(seed)
        before = self._parameters.copy()
        try:
            for layer in self.layers:
                layer.randomize(initializer, rng)
        except ValueError:
            self._parameters[...] = before
            raise

    def set_activation_function(self, function: Activation | Sequence[Activation]) -> None:
        """Give every layer this function, or each its own from a list, and keep the weights."""
        before = self._functions
        functions = _one_for_each_layer(function, len(before))
        for old, new in zip(before, functions, strict=True):
            if pieces_of(old) != pieces_of(new):
                raise ValueError(
                    f"{new!r} needs another shape of weights than {old!r}: build a new network"
                )
        layout = Layout(functions, self._sizes, self.dtype)
        self._bind(layout, self.input_scaling, self.output_scaling)
        for layer, old in zip(self.layers, before, strict=True):
            if layer.activation_function != old:
                layer._reset_slopes()

    def get_parameters(self) -> Array:
        """Return a flat copy: for each layer its weights by rows, thresholds, then slopes."""
        return self._layout.flatten(self._parameters)

    def set_parameters(self, vector: Data) -> None:
        """Set what `get_parameters` returns. Under ``thresholds=False`` those stay zero."""
        layout = self._layout
        values = as_finite("parameters", vector, (layout.count,), self.dtype)
        layout.unflatten(values, self._parameters)
        if not self._thresholds:
            for plan in layout.plans:
                plan.thresholds(self._parameters)[...] = 0

    def fit_scaling(self, inputs: Data, targets: Data = None) -> None:
        """From now on standardise inputs like these, and give outputs in these targets' units.

        Errors and gradients are then in scaled units. A constant column is only centred.
        Scaling targets needs an identity output; with no `targets`, the outputs' scaling
        stays as it is.

        Examples
        --------
        >>> network = ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
        >>> network.fit_scaling([[100], [300]])
        >>> network.input_scaling
        Scaling(mean=array([200.]), scale=array([100.]))
        """
        names = check_names(self, inputs)
        matrix = as_inputs(inputs, self.inputs_count)
        outputs = self.output_scaling
        if targets is not None:
            outputs = measure("targets", as_targets(targets, len(matrix), self.outputs_count))
        self._bind(self._layout, measure("inputs", matrix), outputs)
        self._input_names = self._input_names or names

    def gradient(
        self, inputs: Data, targets: Data, loss: Loss | None = None, *, sample_weight: Data = None
    ) -> tuple[float, Array]:
        """Return the summed loss, and its gradient in the order of `get_parameters`.

        Examples
        --------
        >>> network = ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
        >>> network.set_parameters([2, 0])
        >>> network.gradient([[3]], [5])
        (0.5, array([3., 1.]))
        """
        require_gradient(self._functions)
        samples = as_samples(self, inputs, targets, sample_weight)
        gradient = self._layout.zeros(self._layout.size)
        error = self._error(samples, self._objective(loss), gradient)
        if not math.isfinite(error):
            raise DivergenceError("the loss or its gradient overflows: scale the data or weights")
        return error, self._layout.flatten(gradient)

    def jacobian(self, x: Data) -> Array:
        """Return ∂outputs/∂inputs in your own units: outputs × inputs for each row of `x`.

        Examples
        --------
        >>> network = ActivationNetwork(bpnet.IdentityFunction(), 2, 1)
        >>> network.set_parameters([2, 3, 0])
        >>> network.jacobian([1, 1])
        array([[2., 3.]])
        """
        require_gradient(self._functions)
        check_names(self, x)
        inputs = as_array("x", as_vector_or_rows(self._model, x)[:])
        rows = np.atleast_2d(inputs)
        check_inputs(self._model, rows)
        jacobians = np.empty((len(rows), self.outputs_count, self.inputs_count), self.dtype)
        self._engine.input_jacobians(rows, jacobians)
        if self.input_scaling is not None:
            jacobians /= self.input_scaling.scale
        if self.output_scaling is not None:
            jacobians *= self.output_scaling.scale[:, None]
        return jacobians[0] if inputs.ndim == 1 else jacobians

    def _objective(self, loss: Loss | None) -> Objective:
        last = self._layout.plans[-1]
        return pair(loss, last.function, last.neurons)

    def _error(
        self, samples: Samples, objective: Objective, gradient: Array | None = None
    ) -> float:
        """Return the summed loss, which is not finite if the network overflows on good data."""
        error = self._engine.gradient(samples, objective, gradient)
        if not math.isfinite(error):
            samples.check(self, objective)
        return error


def layer_gradients(
    network: ActivationNetwork, inputs: Data, targets: Data, loss: Loss | None = None
) -> Array:
    """Return the norm of each layer's part of ``network.gradient``, first layer first.

    Norms that shrink towards the first layer show a vanishing gradient.

    Examples
    --------
    >>> deep = ActivationNetwork(bpnet.SigmoidFunction(1), 2, *[4] * 7, 1, seed=0)
    >>> norms = layer_gradients(deep, [[0, 1]], [1])
    >>> bool(norms[0] < norms[-1] / 1000)
    True
    """
    gradient = network.gradient(inputs, targets, loss)[1].astype(np.float64)
    sizes = [plan.parameters_count for plan in network._layout.plans]
    return np.array([np.linalg.norm(part) for part in np.split(gradient, np.cumsum(sizes)[:-1])])


def _one_for_each_layer(function: object, layers: int) -> list[Activation]:
    if not isinstance(function, list | tuple):
        return [_check_function(function)] * layers
    if len(function) != layers:
        raise ValueError(f"expected {layers} functions, one for each layer, got {len(function)}")
    return [_check_function(each) for each in function]


def _check_function(function: Any) -> Any:
    if isinstance(function, type):
        raise TypeError(f"expected an activation, got its class: write {function.__name__}()")
    if kernel_of(function):
        return function
    probe = np.full((2, 3), 0.5)
    for name in ("function", "derivative"):
        if not callable(getattr(function, name, None)):
            raise TypeError(
                "expected an activation such as SigmoidFunction(), or an object with the "
                f"methods function and derivative, got {function!r}"
            )
        try:
            shape = np.shape(getattr(function, name)(probe.copy()))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} of {function!r} must take an array: {error}") from error
        if shape != probe.shape and (name, shape) != ("derivative", ()):
            raise TypeError(f"{name} of {function!r} must keep its argument's shape, got {shape}")
    return function
