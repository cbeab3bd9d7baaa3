"""Moving a gradient between a layout and the public order, at a cost that suits every step."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from bpnet._basics.types import Array
from bpnet._kernels.layout import Layout

# Up to this many parameters, one indexed copy is quicker than a copy for each block.
_FEW_PARAMETERS = 1 << 13


@lru_cache(8)
def _places(layout: Layout) -> Array:
    offsets = np.arange(layout.size)
    return np.concatenate([block.view(offsets).ravel() for block in layout.blocks])


def in_public_order(layout: Layout, buffer: Array) -> Array:
    return layout.flatten(buffer) if layout.count > _FEW_PARAMETERS else buffer[_places(layout)]


def laid_out(layout: Layout, vector: Array) -> Array:
    if layout.count > _FEW_PARAMETERS:
        layout.unflatten(vector, buffer := layout.zeros(layout.size))
    else:
        buffer = np.zeros(layout.size, layout.dtype)
        buffer[_places(layout)] = vector
    return buffer
