"""Networks and learners as plain values and arrays, and back. See docs/files.md for the format."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

import bpnet
from bpnet._activations import BuiltIn
from bpnet._arrays import as_finite
from bpnet._files import archive
from bpnet._initializers import Initializer
from bpnet._layout import Layout
from bpnet._learners.base import Teacher
from bpnet._losses import Loss
from bpnet._network import ActivationNetwork
from bpnet._scaling import Scaling, frozen_scaling
from bpnet._settings import count, flag
from bpnet._types import File

VERSION = 1
MAX_LAYERS = 10_000
MAX_PARAMETERS = 1 << 30
_DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
}


def public_name(kind: type) -> str | None:
    return kind.__name__ if getattr(bpnet, kind.__name__, None) is kind else None


def public_class(name: str, base: Any) -> Any:
    kind = getattr(bpnet, name, None)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise ValueError(f"{name!r} is not a class that belongs there")
    return kind


def versioned(**parts: Any) -> dict[str, Any]:
    return {"format": "bpnet", "version": VERSION, **parts}


def check_version(state: Any) -> None:
    if not isinstance(state, dict) or state.get("format") != "bpnet":
        raise ValueError("not a bpnet model file: its format is another")
    if state.get("version") != VERSION:
        raise ValueError(
            f"the model has format version {state.get('version')!r}, and this release reads "
            f"up to {VERSION}: upgrade bpnet"
        )


def _describe(value: Any) -> Any:
    """Spell out our activations, losses and initializers. A user's own can only be pickled."""
    if dataclasses.is_dataclass(value) and (name := public_name(type(value))):
        return {"class": name, **vars(value)}
    return value


def _build(value: Any, base: type) -> Any:
    if not isinstance(value, dict):
        return value
    arguments = dict(value)
    return public_class(arguments.pop("class"), base)(**arguments)


def describe_network(network: ActivationNetwork) -> dict[str, Any]:
    with network._lock:
        parameters = network.get_parameters()
    scalings = {"input_scaling": network.input_scaling, "output_scaling": network.output_scaling}
    return {
        "sizes": list(network._sizes),
        "functions": [_describe(function) for function in network._functions],
        "dtype": network.dtype.name,
        "thresholds": network._thresholds,
        "initializer": _describe(network._initializer),
        "input_names": network.input_names and list(network.input_names),
        "parameters": as_finite("parameters", parameters, parameters.shape, network.dtype),
    } | {name: scaling and scaling._asdict() for name, scaling in scalings.items()}


def layout_of(state: dict[str, Any]) -> Layout:
    sizes = [count("a layer's size", size) for size in state["sizes"]]
    functions = [_build(each, BuiltIn) for each in state["functions"]]
    if len(sizes) != len(functions) + 1:
        raise ValueError(f"there are {len(sizes)} sizes for {len(functions)} layers")
    return Layout(functions, sizes, _DTYPES[state["dtype"]])


def _check_depth(layers: int) -> None:
    if not 1 <= layers <= MAX_LAYERS:
        raise ValueError(f"a model file has 1 to {MAX_LAYERS:,} layers, and this has {layers:,}")


def _check_size(size: int) -> None:
    if size > MAX_PARAMETERS:
        raise ValueError(f"the network has {size:,} parameters; the limit is {MAX_PARAMETERS:,}")


def _scaling(state: Any, width: int) -> Scaling | None:
    if state is None:
        return None
    mean, scale = (as_finite(k, state[k], (width,), _DTYPES["float64"]) for k in Scaling._fields)
    if (scale <= 0).any():
        raise ValueError("a scale is not positive")
    return frozen_scaling(mean, scale)


def restore_network(network: ActivationNetwork, state: dict[str, Any], layout: Layout) -> None:
    """Fill a network on which ``__init__`` has not run."""
    sizes, names = state["sizes"], state["input_names"]
    if np.shape(state["parameters"]) != (layout.count,):
        raise ValueError(f"the layers have {layout.count:,} parameters, and those are not stored")
    network._initializer = _build(state["initializer"], Initializer)
    network._allocate(layout, flag("thresholds", state["thresholds"]))
    network.set_parameters(state["parameters"])
    inputs, outputs = state["input_scaling"], state["output_scaling"]
    if inputs is not None or outputs is not None:
        network._bind(layout, _scaling(inputs, sizes[0]), _scaling(outputs, sizes[-1]))
    if names is not None:
        if type(names) is not list or [type(name) for name in names] != [str] * sizes[0]:
            raise ValueError("input_names must be one string for each input")
        network._input_names = tuple(names)


def describe_learner(learner: Teacher) -> dict[str, Any]:
    """Describe a learner without the network, or the other learner, that it is built on."""
    learner._objective()  # one that cannot train its network could not be restored
    own = next(filter(None, map(public_name, type(learner).__mro__)))
    settings = {name: _describe(value) for name, value in learner._settings().items()}
    with learner.network._lock:
        return {"class": own, "settings": settings, "state": learner._get_state()}


def restore_learner(learner: Teacher, subject: object, state: dict[str, Any]) -> None:
    """Fill a learner on which ``__init__`` has not run."""
    settings = {name: _build(value, Loss) for name, value in state["settings"].items()}
    public_class(state["class"], Teacher).__init__(learner, subject, **settings)
    learner._set_state(state["state"])


def save(model: Any, target: File) -> None:
    learners = []
    with getattr(model, "network", model)._lock:
        while not isinstance(model, ActivationNetwork):
            if not public_name(type(model)):
                raise ValueError(
                    f"cannot save a {type(model).__name__}: a model file holds no code. "
                    "Save its network, or use pickle"
                )
            learners.append(describe_learner(model))
            model = model._subject
        state = versioned(network=describe_network(model), learners=learners[::-1])
    _check_depth(len(model._layout.plans))
    _check_size(model._layout.count)
    archive.write(state, target)


def load(source: File, network_class: type[ActivationNetwork]) -> Any:
    state = archive.read(source)
    check_version(state)
    try:
        stored = state["network"]
        _check_depth(len(stored["functions"]))
        if not all(isinstance(each, dict) for each in stored["functions"]):
            raise ValueError("an activation has no class")
        if not isinstance(stored["initializer"], dict | None):
            raise ValueError("the initializer has no class")
        layout = layout_of(stored)
        _check_size(layout.count)
        model: Any = object.__new__(network_class)
        restore_network(model, stored, layout)
        for described in state["learners"]:
            subject, model = model, object.__new__(public_class(described["class"], Teacher))
            restore_learner(model, subject, described)
    except archive.DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the model file is damaged: {cause}") from error
    return model
