"""The ways out of the process. Their code is imported on use, to keep ``import bpnet`` quick."""

from __future__ import annotations

from typing import Any

from bpnet._types import File


class Persistent:
    """What networks and learners share: `save`, pickling and copying."""

    def save(self, path: File) -> None:
        """Write a model file that `bpnet.load` reads, at exactly `path` or to an open file.

        A learner is saved with its network and state, so that training resumes bit for bit.
        If saving fails, an earlier file at `path` is left as it was.
        """
        from bpnet._files import state

        state.save(self, path)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        from bpnet._files import pickling

        return pickling.reduce(self)

    def __setstate__(self: Any, pickled: dict[str, Any]) -> None:
        from bpnet._files import pickling

        pickling.restore(self, pickled)
