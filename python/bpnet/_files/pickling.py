"""Pickles and copies. Every pickle names `blank`, which must therefore never move."""

from __future__ import annotations

from typing import Any

import bpnet.reference
from bpnet._files import state
from bpnet._learners.base import Teacher
from bpnet._network import ActivationNetwork

_REFERENCE = "reference.ActivationNetwork"


def blank(kind: str | type) -> Any:
    """Make an empty object of a public class, given by name, or of a user's subclass."""
    if kind == _REFERENCE:
        kind = bpnet.reference.ActivationNetwork
    elif isinstance(kind, str):
        kind = state.public_class(kind, (ActivationNetwork, Teacher))
    return object.__new__(kind)


def reduce(model: ActivationNetwork | Teacher) -> tuple[Any, ...]:
    kind = type(model)
    name = _REFERENCE if kind is bpnet.reference.ActivationNetwork else state.public_name(kind)
    # Our own state is in slots, so what is left are settings and the user's attributes.
    attributes = dict(vars(model))
    if isinstance(model, ActivationNetwork):
        parts: dict[str, Any] = {"network": state.describe_network(model)}
    else:
        # The network stays an object, so that whatever else shares it still does afterwards.
        parts = {"subject": model._subject, "learner": state.describe_learner(model)}
        for setting in parts["learner"]["settings"]:
            attributes.pop(setting, None)
    return blank, (name or kind,), state.versioned(**parts, attributes=attributes)


def restore(model: ActivationNetwork | Teacher, pickled: dict[str, Any]) -> None:
    state.check_version(pickled)
    if isinstance(model, ActivationNetwork):
        state.restore_network(model, pickled["network"], state.layout_of(pickled["network"]))
    else:
        state.restore_learner(model, pickled["subject"], pickled["learner"])
    vars(model).update(pickled["attributes"])
