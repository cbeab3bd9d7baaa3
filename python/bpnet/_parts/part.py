"""What activations, losses and initializers have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bpnet._files.pickling import blank, kind_of


@dataclass(frozen=True)
class Part:
    """An immutable value. A subclass with no settings need not be a dataclass itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (kind_of(self),), vars(self)


def overrides(value: object, *methods: str) -> bool:
    """Whether a user's subclass of a built-in part replaces any of these methods."""
    found = (getattr(value, name, None) for name in methods)
    return any(not getattr(m, "__module__", "").startswith("bpnet.") for m in found if m)
