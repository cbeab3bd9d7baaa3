"""The classes that a file may name, and their immutable instances as plain data."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_classes: dict[str, type] = {}
_names: dict[type, str] = {}


def register(kind: type[T], name: str | None = None) -> type[T]:
    """Mark a class as built in. Files hold its name, so that must never change."""
    _names[kind] = name or kind.__name__
    _classes[_names[kind]] = kind
    return kind


def name_of(kind: type) -> str | None:
    """Return a built-in class's name. A user's subclass has none, since it may change anything."""
    return _names.get(kind)


def import_deferred() -> ModuleType:
    """Import the rest of the package, whose classes register themselves."""
    return import_module("bpnet._deferred")


def find(name: str, base: type) -> Any:
    if name not in _classes:  # a pickle may name a learner before the program has
        import_deferred()
    kind = _classes.get(name)
    if kind is None or not issubclass(kind, base):
        raise ValueError(f"{name!r} is not a class that belongs there")
    return kind


def describe(value: Any) -> Any:
    """Spell out a built-in activation, loss or initializer. Anything else stays as it is."""
    kind: type = type(value)
    if not (name := _names.get(kind)) or (settings := _settings_of(kind)) is None:
        return value
    return {"class": name} | {key: describe(getattr(value, key)) for key in settings}


@cache
def _settings_of(kind: type) -> tuple[str, ...] | None:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else None


def build(value: Any, base: type) -> Any:
    """The inverse of `describe`, for a class that derives from `base`."""
    if not isinstance(value, dict):
        return value
    arguments = {key: build(each, base) for key, each in value.items()}
    return find(arguments.pop("class"), base)(**arguments)
