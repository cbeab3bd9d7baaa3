"""bpnet in plain NumPy: the same names, the same results to rounding, and no compiled code.

Kernels belong to a network, so only the names that make a network differ from `bpnet`'s.
"""

from typing import Any as _Any

import bpnet
from bpnet import *  # noqa: F403
from bpnet._config import print_config
from bpnet._types import File as _File

__all__ = bpnet.__all__


class ActivationNetwork(bpnet.ActivationNetwork):  # type: ignore[no-redef]
    """`bpnet.ActivationNetwork` on the NumPy kernels."""

    _compiled = False


def load(path: _File) -> _Any:  # type: ignore[no-redef]
    """Like `bpnet.load`, with the network on the NumPy kernels."""
    from bpnet._files import state

    return state.load(path, ActivationNetwork)


def show_config() -> None:  # type: ignore[no-redef]
    """Print the version, the kernel in use and the number of threads."""
    print_config("numpy")
