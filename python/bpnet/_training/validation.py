"""The rows that a run is judged on, and the model that did best on them."""

from __future__ import annotations

import math
from typing import NamedTuple

from bpnet._data.samples import Samples
from bpnet._learners.handle import Handle
from bpnet._model.transaction import Snapshot


class Best(NamedTuple):
    score: float  # lower is better
    epoch: int | None  # None for the starting weights
    snapshot: Snapshot | None


def checked_weight(name: str, samples: Samples) -> float:
    if (total := samples.total_weight()) == 0:
        raise ValueError(f"every {name} row has a sample weight of zero")
    return total


class Validation:
    def __init__(self, handle: Handle, samples: Samples) -> None:
        self._handle, self.samples = handle, samples
        self.weight = checked_weight("validation", samples)
        self.best = Best(math.inf, None, None)

    def error(self) -> float:
        """Return the mean loss of a sample, which is infinite if the network overflows."""
        error = self._handle.state.error(self.samples, self._handle.objective())
        return error / self.weight if math.isfinite(error) else math.inf

    def offer(self, score: float, epoch: int | None) -> None:
        """Keep the network and the learner's state, if they are the first or the best so far."""
        score = math.inf if math.isnan(score) else score
        if self.best.snapshot is None or score < self.best.score:
            self.best = Best(score, epoch, self._handle.snapshot())

    def note_best(self, score: float, epoch: int) -> None:
        """Note a gain that was made apart from the learner. `keep_present` must follow."""
        self.best = Best(score, epoch, self.best.snapshot)

    def keep_present(self) -> None:
        self.best = self.best._replace(snapshot=self._handle.snapshot())

    def restore_best(self) -> None:
        if self.best.snapshot is not None:
            self._handle.restore(self.best.snapshot)
