"""A fitted estimator: its network, its outputs, and its state as plain data."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

import bpnet
from bpnet._basics.types import Array, Data
from bpnet._files.migrations import upgraded, versioned
from bpnet._model.description import build_model, describe_model
from bpnet._model.network import state_of
from bpnet._model.versions import network_around
from bpnet.sklearn._epochs import Progress
from bpnet.sklearn._parameters import Parameters
from bpnet.sklearn._weights import Weights, weights_from

SPARSE = ["csr", "csc"]


class FittedMLP(Parameters, BaseEstimator):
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
        return Progress.of(progress.describe(), self.loss, network)

    def __getstate__(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return dict(super().__getstate__())
        state, get_attributes = state_of(self.network_), super().__getstate__

        def look() -> dict[str, Any] | None:
            attributes, progress = dict(get_attributes()), self._current_progress()
            if state_of(attributes.pop("_weights").network) is not state:
                return None
            for name in ("coefs_", "intercepts_", "_progress"):
                attributes.pop(name, None)
            # Training goes on changing lists and random streams once the lock is released.
            attributes = {name: _detached(value) for name, value in attributes.items()}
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
            model = upgraded(model)
            network = network_around(build_model(model["network"], compiled=True, from_file=True))
            self._weights = Weights(network, (self.activation, self.out_activation_))
            self._progress = model["progress"] and Progress.of(
                model["progress"], self.loss, network
            )
        if self._weights is not None:
            self._hand_out(self._weights)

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

    def _outputs(self, X: Data) -> Array:
        network = self._current_weights().network
        if self._is_known_frame(X):
            X = X.to_numpy()
        elif not self._is_plain(X):
            X = validate_data(self, X, accept_sparse=SPARSE, reset=False)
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


def _detached(value: object) -> object:
    return copy.copy(value) if isinstance(value, list | np.random.RandomState) else value
