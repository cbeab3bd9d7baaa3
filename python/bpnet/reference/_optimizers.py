"""The batch rules, and the dropout masks that go with them."""

from __future__ import annotations

import math

import numpy as np

from bpnet._engine import Rule
from bpnet._types import Array


def take_step(rule: Rule, step: int, w: Array, g: Array, memory: list[Array], decay: float) -> None:
    """Move `w` in place for its mean gradient `g`. Steps count from 1."""
    if rule.kind == "adam":
        mean, mean_square = memory
        mean[...] = rule.momentum * mean + (1 - rule.momentum) * g
        mean_square[...] = rule.beta2 * mean_square + (1 - rule.beta2) * g * g
        correction = math.sqrt(1 - rule.beta2**step)
        epsilon = rule.epsilon if rule.scikit_learn else rule.epsilon * correction
        epsilon = max(epsilon, float(np.finfo(w.dtype).tiny))
        rate = rule.rate * correction / (1 - rule.momentum**step)
        w *= 1 - rule.rate * decay
        w -= rate * mean / (np.sqrt(mean_square) + epsilon)
    elif rule.kind == "rprop":
        previous, sizes = memory
        agreement = np.sign(g) * np.sign(previous)
        sizes[agreement > 0] *= 1.2
        sizes[agreement < 0] *= 0.5
        np.clip(sizes, 1e-6, 50, out=sizes)
        previous[...] = np.where(agreement < 0, 0, g)
        w -= np.sign(previous) * sizes
    elif rule.momentum == 0:
        w -= rule.rate * g
    else:
        (velocity,) = memory
        g, rate = (rule.rate * g, 1.0) if rule.scikit_learn else (g, rule.rate)
        velocity[...] = rule.momentum * velocity + g
        w -= rate * (g + rule.momentum * velocity if rule.kind == "nesterov" else velocity)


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
