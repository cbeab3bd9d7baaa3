"""Settings of the whole process."""

from __future__ import annotations

import os

import numpy as np

from bpnet._engine import kernel_name
from bpnet._settings import count

__version__ = "0.1.0"


def _default_threads() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = len(usable) if usable else os.cpu_count() or 1
    # OpenMP allows a list, with one number for each level of nesting.
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores


_threads = _default_threads()


def set_threads(n: int) -> None:
    """Let large batches and large `compute` calls use up to `n` threads.

    The compiled kernels give the same bits for any `n`.
    """
    global _threads
    _threads = count("the number of threads", n, 1, 1 << 16)


def get_threads() -> int:
    """Return the thread limit: by default the usable cores, capped by ``OMP_NUM_THREADS``."""
    return _threads


def print_config(kernel: str) -> None:
    print(f"bpnet {__version__} on NumPy {np.__version__}\nkernel: {kernel}\nthreads: {_threads}")


def show_config() -> None:
    """Print the version, the kernel in use and the number of threads."""
    print_config(kernel_name())
