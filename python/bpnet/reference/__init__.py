"""bpnet in plain NumPy: the same names, the same results to rounding, and no compiled code.

Kernels belong to a network, so only the names that make a network differ from `bpnet`'s.
"""

import bpnet
from bpnet import *  # noqa: F403
from bpnet._config import print_config

__all__ = bpnet.__all__


class ActivationNetwork(bpnet.ActivationNetwork):  # type: ignore[no-redef]
    """`bpnet.ActivationNetwork` on the NumPy kernels."""

    _compiled = False


def show_config() -> None:  # type: ignore[no-redef]
    """Print the version, the kernel in use and the number of threads."""
    print_config("numpy")
