"""The compiled core for dense networks. A kernel is its one source, built for one kind of CPU."""

from functools import cache
from importlib import import_module
from typing import Any

from bpcore.cpu import runs_bfloat16_faster, supported_kernels

__all__ = ["choose_kernel", "has_fast_bfloat16", "load", "supported_kernels"]


def choose_kernel(wanted: str | None) -> str:
    """Return `wanted` if this CPU can run it, or the widest kernel if it is None."""
    supported = _supported()
    if wanted is not None and wanted not in supported:
        raise ValueError(
            f"BPNET_KERNEL is {wanted!r}, but the kernels that this CPU can run "
            f"are {', '.join(supported)}"
        )
    return wanted or supported[-1]


def has_fast_bfloat16(kernel: str) -> bool:
    """Whether this kernel, on this CPU, uses bfloat16 products where a network allows them."""
    return kernel == "avx512" and runs_bfloat16_faster()


def load(kernel: str, dtype: str) -> Any:
    """Return the Engine class of one build; `dtype` is "float64" or "float32"."""
    return import_module(f"bpcore.builds.{choose_kernel(kernel)}_{dtype}").Engine


# Asking the CPU costs microseconds under a hypervisor.
_supported = cache(supported_kernels)
