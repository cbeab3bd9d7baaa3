"""How many threads a call may use, and how work on another thread is stopped."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

from bpnet._basics.settings import count

T = TypeVar("T")


def _default_threads() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = len(usable) if usable else os.cpu_count() or 1
    # OpenMP allows a list, with one number for each level of nesting.
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores


_threads = _default_threads()


def set_threads(n: int) -> None:
    """Let large batches, large `compute` calls and restarts use up to `n` threads in all.

    The compiled kernels give the same bits for any `n`.
    """
    global _threads
    _threads = count("the number of threads", n, 1, 1 << 16)


def get_threads() -> int:
    """Return the thread limit: by default the usable cores, capped by ``OMP_NUM_THREADS``."""
    return _threads


class Cancelled(BaseException):
    """Ends a job on a worker thread, as Ctrl-C ends one on the main thread."""


class Team:
    """Jobs that run side by side. They share the thread limit, and are cancelled together."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cancelled = False

    def run(self, job: Callable[[], T]) -> T:
        context = copy_context()
        context.run(_team.set, self)
        return context.run(job)


_ALONE = Team(1)
_team = ContextVar("team", default=_ALONE)


def threads_for_call() -> int:
    """Return the calling job's share of the thread limit."""
    return max(1, get_threads() // _team.get().size)


def raise_if_cancelled() -> None:
    if _team.get().cancelled:
        raise Cancelled
