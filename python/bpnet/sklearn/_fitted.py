"""A fitted estimator: its network, its outputs, and its state as plain data."""

from __future__ import annotations

import copy
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy.sparse
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

import bpnet
from bpnet._basics.types import Array, Data
from bpnet._data.arrays import as_array
from bpnet._files.migrations import upgraded, versioned
from bpnet._model.description import build_model, check_limits, describe_model
from bpnet._model.network import state_of
from bpnet._model.versions import network_around
from bpnet.sklearn._epochs import CURVES, Progress
from bpnet.sklearn._onnx import Output
from bpnet.sklearn._parameters import Parameters
from bpnet.sklearn._saving import Kinds, Saveable
from bpnet.sklearn._weights import FUNCTIONS, Weights, weights_from

if TYPE_CHECKING:
    from bpnet._exchange.to_onnx import Graph

SPARSE = ["csr", "csc"]
# The attributes that a model file holds.
FITTED: Kinds = {
    **dict.fromkeys(["n_features_in_", "n_outputs_", "n_layers_", "n_iter_", "t_"], Integral),
    **dict.fromkeys(["loss_", "best_loss_", "best_validation_score_"], Real | None),
    **dict.fromkeys(CURVES, list | None),
    **dict.fromkeys(["_random", "_split_random"], np.random.RandomState | None),
    "feature_names_in_": np.ndarray,
    "out_activation_": str,
}


class FittedMLP(Parameters, Saveable):
    _saved: ClassVar[Kinds] = FITTED
    _random: Any = None
    _split_random: Any = None
    _weights: Weights | None = None
    _progress: Progress | None = None
    coefs_: list[Array]
    intercepts_: list[Array]
    n_outputs_: int
    out_activation_: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "coefs_" in self.__dict__

    @property
    def network_(self) -> bpnet.ActivationNetwork:
        """The fitted network, of which `coefs_` and `intercepts_` are views."""
        return self._current_weights().network

    def _current_weights(self) -> Weights:
        """Follow any arrays that the user assigned, in a new network so as to spare the old."""
        attributes = self.__dict__  # a fit on another thread replaces this whole
        if "coefs_" not in attributes:
            check_is_fitted(self)
        weights: Weights | None = attributes.get("_weights")
        coefs, intercepts = attributes["coefs_"], attributes["intercepts_"]
        activations = attributes["activation"], attributes["out_activation_"]
        if weights is None or not weights.hold([*coefs, *intercepts], activations):
            old = weights and weights.network
            names = (old.input_names, old.output_names) if old else (None, None)
            weights = attributes["_weights"] = weights_from(coefs, intercepts, activations, names)
        return weights

    def _hand_out(self, weights: Weights) -> None:
        self._weights = weights
        self.coefs_, self.intercepts_ = list(weights.coefs), list(weights.intercepts)

    def _current_progress(self) -> Progress | None:
        """Return the solver's state, moved to the present network if that has the same shape."""
        progress, network = self._progress, self.network_
        if progress is None or progress.learner.network is network:
            return progress
        old, new = (state_of(each).layout for each in (progress.learner.network, network))
        if (old.sizes, old.dtype, old.activations) != (new.sizes, new.dtype, new.activations):
            return None
        return self._progress_from(progress.describe(), network)

    def _progress_from(self, described: Any, network: bpnet.ActivationNetwork) -> Progress | None:
        # The parameter `loss` may have changed since the fit.
        loss = {"identity": "squared_error", "exp": "poisson"}.get(self.out_activation_, "log_loss")
        return None if described is None else Progress.of(described, loss, network)

    def __getstate__(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return dict(super().__getstate__())
        state, get_attributes = state_of(self.network_), super().__getstate__

        def look() -> dict[str, Any] | None:
            attributes, progress = dict(get_attributes()), self._current_progress()
            if state_of(attributes.pop("_weights").network) is not state:
                return None
            for name in ("coefs_", "intercepts_", "_progress", "_accepted"):
                attributes.pop(name, None)
            # Training goes on changing lists and random streams once the lock is released.
            attributes = _detached(attributes)
            attributes["_model"] = versioned(
                network=describe_model(state), progress=progress and progress.describe()
            )
            return attributes

        return state.guard.read(look) or self.__getstate__()  # None if a refit came in between

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        model = attributes.pop("_model", None)
        super().__setstate__(attributes)
        if model is not None:
            self._adopt(upgraded(model))
        elif self._weights is not None:
            self._hand_out(self._weights)

    def _adopt(self, model: dict[str, Any]) -> None:
        network = network_around(build_model(model["network"], compiled=True, from_file=True))
        self._hand_out(Weights(network, (self.activation, self.out_activation_)))
        self._progress = self._progress_from(model["progress"], network)

    # Model files.

    def _describe_model(self) -> dict[str, Any]:
        state, progress = state_of(self.network_), self._current_progress()
        check_limits(len(state.layout.plans), state.layout.count)
        solver = progress and progress.describe() | {"best": str(progress.best)}  # may be infinite
        shared = self._random is self.random_state
        return {"network": describe_model(state), "progress": solver, "shares_random": shared}

    def _load_model(self, described: dict[str, Any]) -> None:
        self._check_parameters()
        self._adopt(described)
        if described["shares_random"]:
            self._random = self.random_state
        if missing := {"n_features_in_", "n_iter_", "t_"} - vars(self).keys():
            raise KeyError(min(missing))

    def _check_whole(self) -> None:
        self._check_parameters()
        layout = state_of(self.network_).layout
        inputs, outputs = layout.sizes[0], layout.sizes[-1]
        names = getattr(self, "feature_names_in_", range(inputs))
        hidden = [FUNCTIONS[self.activation]] * (len(layout.plans) - 1)
        if list(layout.activations) != [*hidden, FUNCTIONS[self.out_activation_]]:
            raise ValueError("the network's functions are not the estimator's activations")
        if (self.n_features_in_, len(names), self.n_outputs_) != (inputs, inputs, outputs):
            raise ValueError(f"the estimator's columns do not fit layers of sizes {layout.sizes}")

    # ONNX.

    def __onnx_graph__(self, dtype: np.dtype[Any] | None) -> Graph:
        from bpnet._exchange.to_onnx import Graph  # the onnx package is optional

        network = self.network_
        graph = Graph(network.dtype if dtype is None else dtype)
        for output in self.__onnx_outputs__(graph, graph.input("input", network.inputs_count)):
            graph.output(output.name, output.value, *output.shape, dtype=output.dtype)
        graph.note_names("input_names", getattr(self, "feature_names_in_", None))
        return graph

    def __onnx_outputs__(self, graph: Graph, x: str, numbered: bool = False) -> list[Output]:
        """Add the predictions for the rows `x`. If `numbered`, classes are given by position."""
        network = self.network_
        (outputs,) = graph.networks([state_of(network)], x)
        return [Output("output", outputs, (network.outputs_count,))]

    # Predictions.

    def _is_plain(self, X: Data, any_width: bool = False) -> bool:
        """Whether `X` needs no check but for finite values, which the kernels make."""
        return (
            type(X) is np.ndarray
            and X.ndim == 2
            and X.dtype.kind in "biuf"
            and (any_width or X.shape[1] == self.__dict__.get("n_features_in_"))
            and X.size > 0
            and "feature_names_in_" not in self.__dict__
        )

    def _is_known_frame(self, X: Data) -> bool:
        """The same for a pandas frame, whose check by scikit-learn takes half a millisecond."""
        names = self.__dict__.get("feature_names_in_")
        if names is None or not hasattr(X, "iloc") or X.ndim != 2 or len(X) == 0:
            return False
        dtypes = set(X.dtypes.to_numpy())
        numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)
        return numeric and X.columns.tolist() == names.tolist()

    def _is_plain_sparse(self, X: Data) -> bool:
        return (
            scipy.sparse.issparse(X)
            and X.format == "csr"
            and X.dtype.kind in "biuf"
            and X.shape[1:] == (self.__dict__.get("n_features_in_"),)
            and X.shape[0] > 0
            and "feature_names_in_" not in self.__dict__
        )

    def _checked_rows(self, X: Data) -> Data:
        if self._is_known_frame(X):
            return X.to_numpy()
        if self._is_plain_sparse(X):
            return X
        refuse_dates("X", X)
        return validate_data(self, X, accept_sparse=SPARSE, reset=False)

    def _outputs(self, X: Data) -> Array:
        network = self._current_weights().network
        if not self._is_plain(X):
            X = self._checked_rows(X)
        try:
            is_row = type(X) is np.ndarray and len(X) == 1
            outputs = network.compute(X[0])[None] if is_row else network.compute(X)
        except ValueError:
            check_array(X, accept_sparse=SPARSE, estimator=self, input_name="X")  # in its words
            raise
        return (
            outputs
            if X.dtype == outputs.dtype
            else outputs.astype(np.result_type(X.dtype, outputs))
        )


def refuse_dates(name: str, data: Data) -> None:
    """scikit-learn would read polars' dates as whole numbers, in a unit that varies."""
    if hasattr(data, "iter_columns"):
        for column in data.iter_columns():
            if column.dtype.is_temporal():
                as_array(name, column.to_frame())


def _detached(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy what can change. Two names for one random stream still share it."""
    changing = (v for v in attributes.values() if isinstance(v, list | np.random.RandomState))
    copies = {id(value): copy.copy(value) for value in changing}
    return {name: copies.get(id(value), value) for name, value in attributes.items()}
