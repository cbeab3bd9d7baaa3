"""Dropout's masks, which are the same as the core's."""

from __future__ import annotations

import numpy as np

from bpnet._basics.types import Array
from bpnet._kernels.interface import Rule


def _hash(key: int | Array, counter: int | Array) -> Array:
    """MurmurHash3's finaliser over a Weyl sequence, as in the compiled kernels."""
    bits = np.atleast_1d(counter).astype(np.uint32) * np.uint32(0x9E3779B9)
    bits = bits + np.asarray(key).astype(np.uint32)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ (bits >> 16))


def dropout_mask(rule: Rule, step: int, layer: int, rows: Array, neurons: int) -> Array:
    """Return what each output of these rows of a batch is multiplied by."""
    keys = _hash(_hash(_hash(rule.seed, step), layer), rows)
    kept = _hash(keys[:, None], np.arange(neurons)) >= int(rule.dropout * 2**32)
    return kept / (1 - rule.dropout)
