"""A fitted estimator as plain data, for pickles and for model files."""

from __future__ import annotations

import copy
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from bpnet._files.migrations import upgraded, versioned
from bpnet._model.description import build_model, check_limits, describe_model
from bpnet._model.network import state_of
from bpnet._model.versions import network_around
from bpnet.sklearn._epochs import CURVES
from bpnet.sklearn._fitted import FittedMLP
from bpnet.sklearn._saving import Kinds, Saveable
from bpnet.sklearn._weights import FUNCTIONS, Weights

# The attributes that a model file holds.
FITTED: Kinds = {
    **dict.fromkeys(["n_features_in_", "n_outputs_", "n_layers_", "n_iter_", "t_"], Integral),
    **dict.fromkeys(["loss_", "best_loss_", "best_validation_score_"], Real | None),
    **dict.fromkeys(CURVES, list | None),
    **dict.fromkeys(["_random", "_split_random"], np.random.RandomState | None),
    "feature_names_in_": np.ndarray,
    "out_activation_": str,
}


class StoredMLP(FittedMLP, Saveable):
    _saved: ClassVar[Kinds] = FITTED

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


def _detached(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy what can change. Two names for one random stream still share it."""
    changing = (v for v in attributes.values() if isinstance(v, list | np.random.RandomState))
    copies = {id(value): copy.copy(value) for value in changing}
    return {name: copies.get(id(value), value) for name, value in attributes.items()}
