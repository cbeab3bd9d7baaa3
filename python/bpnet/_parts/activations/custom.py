"""A user's own activation."""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias

import numpy as np

from bpnet._basics.types import Array
from bpnet._files.registry import name_of
from bpnet._parts.activations.base import Activation, Vectors
from bpnet._parts.part import overrides


class UsersFunction(Protocol):
    """What a user's own activation needs: two methods that map an array to an array."""

    def function(self, x: Array, /) -> Array: ...

    def derivative(self, x: Array, /) -> Array: ...


Function: TypeAlias = Activation | UsersFunction


class Custom(Activation):
    """Gives a user's function the methods of a built-in one."""

    def __init__(self, given: UsersFunction) -> None:
        self.given = given

    def __repr__(self) -> str:
        return repr(self.given)

    @property
    def formula(self) -> None:
        return None

    @property
    def gradient_fault(self) -> str | None:
        given = self.given
        if not isinstance(given, Activation) or overrides(given, "derivative", "derivative2"):
            return None
        if overrides(given, "function"):
            return "which overrides function but inherits the old derivative: override that too"
        return given.gradient_fault

    # Each gets a copy, since a user's method may write to its argument.

    def forward(self, z: Array, vectors: Vectors) -> Array:
        return np.asarray(self.given.function(z.copy()), z.dtype)

    def backward(
        self, z: Array, y: Array, errors: Array, vectors: Vectors
    ) -> tuple[Array, Vectors]:
        return errors * np.asarray(self.given.derivative(z.copy()), z.dtype), {}


def as_given(activation: Activation) -> Function:
    """Return the object that the user passed."""
    return activation.given if isinstance(activation, Custom) else activation


def from_given(function: Any) -> Activation:
    """The inverse of `as_given`, for a function that has been checked."""
    is_built_in = isinstance(function, Activation) and name_of(type(function))
    return function if is_built_in else Custom(function)


def as_activation(function: Any) -> Activation:
    if isinstance(function, type):
        raise TypeError(f"expected an activation, got its class: write {function.__name__}()")
    activation = from_given(function)
    if activation is function:
        return activation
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
    return activation


def one_for_each_layer(function: object, layers: int) -> list[Activation]:
    if not isinstance(function, list | tuple):
        return [as_activation(function)] * layers
    if len(function) != layers:
        raise ValueError(f"expected {layers} functions, one for each layer, got {len(function)}")
    return [as_activation(each) for each in function]
