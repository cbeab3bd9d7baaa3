"""The estimators' parameters, and their checks."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Integral
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bpnet._basics.settings import count, flag, number


class InvalidParameterError(ValueError, TypeError):
    """Both at once, as scikit-learn's is."""


@dataclass(kw_only=True, repr=False, eq=False)
class Parameters:
    """The keyword parameters that the two estimators share."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool | str = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0

    _choices: ClassVar[dict[str, tuple[str, ...]]]
    if TYPE_CHECKING:  # each estimator declares these itself, in scikit-learn's order
        hidden_layer_sizes: Any = None
        activation: str = ""

        @property
        def loss(self) -> str: ...

    def _check_parameters(self) -> None:
        try:
            self._check_each()
        except (ValueError, TypeError) as error:
            raise InvalidParameterError(f"{type(self).__name__}: {error}") from None

    def _checked_parameters(self, earlier: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the parameters, checked unless they are the very objects checked earlier."""
        values: tuple[Any, ...] = _every_parameter(self)
        unchanged = earlier and all(map(is_, values, earlier))
        if not (
            unchanged and isinstance(self.hidden_layer_sizes, int | tuple)
        ):  # a list can change
            self._check_parameters()
        return values

    def _check_each(self) -> None:
        given = vars(self)
        for name, choices in (_CHOICES | self._choices).items():
            if not (isinstance(given[name], str) and given[name] in choices):
                raise ValueError(f"{name} must be one of {choices}, got {given[name]!r}")
        for name, limits in _RANGES.items():
            number(name, given[name], *limits)
        for name in ("shuffle", "warm_start", "nesterovs_momentum"):
            flag(name, given[name])
        stopping = self.early_stopping
        if not (stopping == "loss" if isinstance(stopping, str) else _is_flag(stopping)):
            raise ValueError(f"early_stopping must be True, False or 'loss', got {stopping!r}")
        for name in ("max_iter", "max_fun"):
            count(name, given[name])
        for name, special in (("batch_size", "auto"), ("n_iter_no_change", math.inf)):
            if given[name] != special:
                count(name, given[name])
        if not _is_flag(self.verbose):
            count("verbose", self.verbose, 0)
        hidden_sizes(self.hidden_layer_sizes)
        if self.dropout and self.solver not in STOCHASTIC_SOLVERS:
            raise ValueError(f"dropout needs the solver 'adam' or 'sgd', got {self.solver!r}")
        if self.solver == "lm" and self.loss != "squared_error":
            raise ValueError(f"the solver 'lm' needs loss='squared_error', got {self.loss!r}")


_POSITIVE = 0, math.inf, "()"
_FRACTION = 0, 1, "[)"
_RANGES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["alpha", "power_t", "tol"], (0,)),
    **dict.fromkeys(["learning_rate_init", "epsilon"], _POSITIVE),
    **dict.fromkeys(["validation_fraction", "beta_1", "beta_2", "dropout"], _FRACTION),
    "momentum": (0, 1),
}
_CHOICES = {
    "activation": ("identity", "logistic", "tanh", "relu"),
    "learning_rate": ("constant", "invscaling", "adaptive"),
}
STOCHASTIC_SOLVERS = ("sgd", "adam")
_every_parameter = attrgetter(
    "hidden_layer_sizes", "activation", "loss", *(field.name for field in fields(Parameters))
)


def _is_flag(value: object) -> bool:
    return isinstance(value, bool | np.bool_)


def batch_rows(given: int | str) -> int:
    return 200 if isinstance(given, str) else given


def hidden_sizes(given: Any) -> list[int]:
    sizes = list(given) if np.iterable(given) else [given]
    if any(isinstance(size, Integral) and int(size) <= 0 for size in sizes):
        raise ValueError(f"hidden_layer_sizes must be > 0, got {sizes}.")
    return [count("hidden_layer_sizes", size) for size in sizes]
