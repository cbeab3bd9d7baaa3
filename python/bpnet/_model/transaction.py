"""All-or-nothing changes to a model, and views of it between them."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from bpnet._basics.types import Array

T = TypeVar("T")


class Restorable(Protocol):
    """State that a transaction can put back."""

    @property
    def buffers(self) -> Sequence[Array]:
        """The arrays that change in place."""

    @property
    def record(self) -> Any:
        """Everything else, as a value that is replaced and never changed."""

    @record.setter
    def record(self, value: Any) -> None: ...


class Buffers:
    """Arrays with nothing else to them."""

    record: Any = None

    def __init__(self, *buffers: Array) -> None:
        self.buffers = buffers


class Snapshot:
    """A copy of some state at one moment."""

    __slots__ = ("_owners", "_records", "_values")

    def __init__(self, owners: Sequence[Restorable]) -> None:
        self._owners = owners
        self._records = [owner.record for owner in owners]
        # One allocation, which the allocator can hand out again without fresh pages.
        self._values = np.concatenate([buffer for owner in owners for buffer in owner.buffers])

    def restore(self, into: Sequence[Restorable] | None = None) -> None:
        """Put the state back, or into others of the same shapes. Views of it stay live."""
        start = 0
        for owner, record in zip(into or self._owners, self._records, strict=True):
            owner.record = record
            for buffer in owner.buffers:
                buffer[...] = self._values[start : start + len(buffer)]
                start += len(buffer)

    def equals(self, other: Snapshot) -> bool:
        """Whether the buffers held the same values at both moments."""
        return np.array_equal(self._values, other._values)

    def unless_it_raises(self, work: Callable[[], T]) -> T:
        """Keep what `work` changes, unless it raises anything, Ctrl-C included."""
        try:
            return work()
        except BaseException:
            self.restore()
            raise


class Guard:
    """A model's lock. Whatever changes or copies the model goes through it."""

    __slots__ = ("__weakref__", "_open", "_queue", "lock")

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Python's locks are unfair: a thread that trains epoch after epoch would get this one back
        # before a waiting thread woke up. So whoever waits holds a second lock meanwhile.
        self._queue = threading.RLock()
        # The transactions under way, outermost first: the thread, the snapshot, and whether the
        # model is whole at every point where Python code runs.
        self._open: tuple[tuple[int, Snapshot, bool], ...] = ()
        _guards.add(self)

    def in_turn(self) -> threading.RLock:
        """Return the lock, once any thread that is waiting to read has had it."""
        under_way = self._open
        if not (under_way and under_way[0][0] == threading.get_ident()):
            with self._queue:
                pass
        return self.lock

    def transaction(
        self, work: Callable[[], T], owners: Sequence[Restorable], stays_whole: bool = False
    ) -> T:
        """Take the lock, run `work`, and restore `owners` if it raises."""
        with self.in_turn():
            thread = threading.get_ident()
            outer, snapshot = self._open, Snapshot(owners)
            try:  # not `finally`, which Ctrl-C could interrupt before it did anything
                self._open = (*outer, (thread, snapshot, stays_whole))
                result = snapshot.unless_it_raises(work)
                self._open = outer
                return result
            except BaseException:
                self._open = outer
                raise

    def read(self, look: Callable[[], T]) -> T:
        """Run `look` between changes, so that all it sees is of one moment."""
        under_way = self._open
        if not (under_way and under_way[0][0] == threading.get_ident()):
            with self._queue, self.lock:
                return look()
        if not under_way[-1][2]:
            raise RuntimeError(
                "the model is halfway through a change on this thread, as when a signal handler "
                "interrupts training. Save or copy it in train's callback, or let the handler "
                "raise an exception and save once that has ended the call"
            )
        return look()

    def recover_from_fork(self) -> None:
        """Undo what another thread was doing, since a forked child lacks that thread."""
        self._queue = threading.RLock()
        if self._open and self._open[0][0] == threading.get_ident():
            return
        for _, snapshot, _ in reversed(self._open):
            snapshot.restore()
        self.lock, self._open = threading.RLock(), ()


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def _recover_all() -> None:
    for guard in list(_guards):
        guard.recover_from_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover_all)
