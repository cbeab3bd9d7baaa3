"""The samples that rehearsal remembers."""

from __future__ import annotations

from typing import Any

import numpy as np

from bpnet._basics.types import Array
from bpnet._data.arrays import as_finite
from bpnet._learners.memory import Memory
from bpnet._model.state import ModelState

_WEYL = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: Array) -> Array:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31))


class Reservoir(Memory):
    """Samples, each a row of inputs, targets and weight, in the order of their ranks."""

    def __init__(self, state: ModelState) -> None:
        self.width = state.schema.inputs_count + state.schema.outputs_count + 1
        super().__init__(state, replayed=0)
        self.update(rows=np.empty((0, self.width)), ranks=np.empty(0, np.uint64))

    def __len__(self) -> int:
        return len(self["ranks"])

    def _stream(self, first: int, size: int) -> Array:
        counters = np.arange(size, dtype=np.uint64) + np.uint64(first % 2**64)
        return _mix((counters + np.uint64(self["seed"] << 32 & 2**64 - 1)) * _WEYL)

    def admit(self, table: Array, capacity: int) -> None:
        salts = self._stream(-self.width, self.width)
        ranks = _mix(_mix(table[:, :-1].view(np.uint64) + salts[1:]).sum(axis=1, dtype=np.uint64))
        if len(self) == capacity:
            wanted = ranks < self["ranks"][-1]
            table, ranks = table[wanted], ranks[wanted]
        if len(ranks) or len(self) > capacity:
            ranks, kept = np.unique(np.concatenate([self["ranks"], ranks]), return_index=True)
            rows = np.vstack([self["rows"], table])[kept[:capacity]]
            self.update(rows=rows, ranks=ranks[:capacity])

    def recall(self, size: int) -> Array:
        picks = self._stream(self["replayed"], size) % np.uint64(len(self))
        self.update(replayed=self["replayed"] + size)
        return np.asarray(self["rows"][picks])

    def load(self, described: dict[str, Any]) -> None:
        super().load(described)
        ranks = np.array(described["ranks"], np.uint64).reshape(-1)
        rows = as_finite("rows", described["rows"], (len(ranks), self.width), np.dtype(np.float64))
        self.update(rows=rows.copy(), ranks=ranks)

    def offer_seed(self, seed: int) -> None:
        if not len(self):  # the ranks of the samples held depend on the seed
            super().offer_seed(seed)

    def reset(self) -> None:
        """The samples stay: they are data, which new weights need more than ever."""
