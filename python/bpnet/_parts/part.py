"""What activations, losses and initializers have in common."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

from bpnet._files.pickling import blank, kind_of

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def with_settings(kind: type[T]) -> type[T]:
    """Make a part's annotations its settings. Generating Part's methods anew slows the import."""
    return dataclass(frozen=True, eq=False, repr=False)(kind)


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    """An immutable value."""

    def _settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash(tuple(self._settings().values()))

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__qualname__}({', '.join(settings)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (kind_of(self),), vars(self)


def overrides(value: object, *methods: str) -> bool:
    """Whether a user's subclass of a built-in part replaces any of these methods."""
    found = (getattr(value, name, None) for name in methods)
    return any(not getattr(m, "__module__", "").startswith("bpnet.") for m in found if m)
