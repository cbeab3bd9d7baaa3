"""What the classifier and the regressor share: fitting, and computing outputs."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

import bpnet
from bpnet._arrays import as_array
from bpnet._samples import as_samples, as_weights
from bpnet._types import Array, Data
from bpnet.sklearn._epochs import Progress, run_epochs
from bpnet.sklearn._parameters import STOCHASTIC_SOLVERS, Parameters, check_parameters, hidden_sizes
from bpnet.sklearn._solvers import fit_lbfgs
from bpnet.sklearn._weights import Weights, first_weights, follow

_SPARSE = ["csr", "csc"]
# What the solvers that run epochs record.
_RECORDS = (
    "loss_curve_",
    "best_loss_",
    "validation_scores_",
    "validation_loss_curve_",
    "best_validation_score_",
)


class NonFiniteWeightsError(bpnet.DivergenceError, ValueError):
    """A divergence, which scikit-learn's users catch as a ValueError."""


def is_stochastic(estimator: Any) -> bool:
    if estimator.solver not in STOCHASTIC_SOLVERS:
        raise AttributeError(f"partial_fit needs a stochastic solver, got {estimator.solver!r}")
    return True


class BaseMLP(Parameters, BaseEstimator):
    _choices: ClassVar[dict[str, tuple[str, ...]]]
    _weights: Weights | None = None
    _progress: Progress | None = None
    _random: Any = None
    _split_random: Any = None
    hidden_layer_sizes: Any
    activation: str
    coefs_: list[Array]
    intercepts_: list[Array]
    n_outputs_: int
    out_activation_: str

    def _encode(self, y: Data, first: bool, incremental: bool) -> Data:
        """Return targets for the network. At first, set `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _row_weights(self, y: Data, weights: Array | None, incremental: bool) -> Array | None:
        return weights

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "coefs_" in self.__dict__

    @property
    def network_(self) -> bpnet.ActivationNetwork:
        """The fitted network, of which `coefs_` and `intercepts_` are views."""
        weights = self._weights
        if weights is None or not weights.are_those_of(self):
            check_is_fitted(self)
            weights = self._weights = follow(self, weights)
        return weights.network

    def __getstate__(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return dict(super().__getstate__())
        self.network_  # noqa: B018 (takes in any arrays that the user assigned)
        state = dict(super().__getstate__())
        del state["coefs_"], state["intercepts_"]  # pickled views would no longer be views
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._weights is not None:
            self._weights.hand_to(self)

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit the model to rows `X` and targets `y`, and return it."""
        return self._fit(X, y, sample_weight, incremental=False)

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
        network = self.network_
        if self._is_known_frame(X):
            X = X.to_numpy()
        elif not self._is_plain(X):
            X = validate_data(self, X, accept_sparse=_SPARSE, reset=False)
        try:
            is_row = type(X) is np.ndarray and len(X) == 1
            outputs = network.compute(X[0])[None] if is_row else network.compute(X)
        except ValueError:
            check_array(X, accept_sparse=_SPARSE, estimator=self, input_name="X")  # in its words
            raise
        return (
            outputs
            if X.dtype == outputs.dtype
            else outputs.astype(np.result_type(X.dtype, outputs))
        )

    def _fit(
        self, X: Data, y: Data, sample_weight: Data, *, incremental: bool, classes: Data = None
    ) -> Self:
        check_parameters(self)
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        before = dict(self.__dict__)
        try:
            self._declare(classes, y, incremental)
            self._train(X, y, sample_weight, incremental)
        except bpnet.DivergenceError as error:
            self._undo(before)
            raise NonFiniteWeightsError(
                "Solver produced non-finite parameter weights. The input data may contain large "
                "values and need to be preprocessed."
            ) from error
        except (ValueError, TypeError):
            self._undo(before)
            raise
        return self

    def _declare(self, classes: Data, y: Data, incremental: bool) -> None:
        """Take note of the classes that ``partial_fit`` was given."""

    def _undo(self, before: dict[str, Any]) -> None:
        self.__dict__.clear()
        self.__dict__.update(before)

    def _train(self, X: Data, y: Data, sample_weight: Data, incremental: bool) -> None:
        first = not (self.__sklearn_is_fitted__() and (incremental or self.warm_start))
        X, y = self._checked(X, y, first)
        targets = self._encode(y, first, incremental)
        weights = self._row_weights(y, _as_weights(sample_weight, X.shape[0]), incremental)
        if weights is not None and not incremental and not weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        if first or self._random is None:
            self._random = check_random_state(self.random_state)
        if first:
            self._start(X)
        network = self.network_
        assert self._weights is not None
        self._weights.hand_to(self)
        samples = as_samples(network, X, targets, weights)
        if self.solver == "lbfgs":
            fit_lbfgs(self, network, samples)
            return
        self._open_records()
        progress = self._progress
        if not (
            incremental
            and progress is not None
            and (progress.solver, progress.learner.network) == (self.solver, network)
        ):
            progress = self._progress = Progress(self, network)
        run_epochs(self, progress, samples, incremental)

    def _checked(self, X: Data, y: Data, first: bool) -> tuple[Data, Data]:
        # scikit-learn's checks cost as much as dozens of small epochs.
        plain_y = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuf"
        if plain_y and self._is_plain(X, first) and len(y) == len(X):
            with np.errstate(all="ignore"):
                if math.isfinite(X.sum() + y.sum()):
                    self.n_features_in_ = X.shape[1]
                    return X, y
        X, y = validate_data(
            self,
            X,
            y,
            reset=first,
            accept_sparse=_SPARSE,
            multi_output=True,
            y_numeric=not is_classifier(self),
        )
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        return X, y

    def _start(self, X: Data) -> None:
        sizes = [X.shape[1], *hidden_sizes(self.hidden_layer_sizes), self.n_outputs_]
        dtype = np.float32 if X.dtype == np.float32 else np.float64
        self.coefs_, self.intercepts_ = first_weights(sizes, self.activation, dtype, self._random)
        self._weights = self._progress = self._split_random = None
        self.n_layers_ = len(sizes)
        self.n_iter_ = self.t_ = 0
        for name in _RECORDS:
            self.__dict__.pop(name, None)

    def _open_records(self) -> None:
        """Make sure that the curves exist for the kind of stopping that is now chosen."""
        records = self.__dict__
        for name in _RECORDS:
            records.setdefault(name, None)
        records["loss_curve_"] = records["loss_curve_"] or []
        if self.early_stopping:
            records["validation_scores_"] = records["validation_scores_"] or []
            records["validation_loss_curve_"] = records["validation_loss_curve_"] or []
            records["best_validation_score_"] = -math.inf
        elif records["best_loss_"] is None:
            records["best_loss_"] = math.inf


def _as_weights(sample_weight: Data, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = as_array("sample_weight", sample_weight)
    return as_weights(np.full(rows, weights) if weights.ndim == 0 else weights, rows)
