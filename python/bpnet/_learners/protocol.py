"""What any learner is, a user's own included."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from bpnet._basics.types import Data
from bpnet._model.network import ActivationNetwork


@runtime_checkable
class Learner(Protocol):
    """All that `train` needs of a learner. Your own needs no base class."""

    @property
    def network(self) -> ActivationNetwork:
        """The network that is being trained."""

    def run(self, input: Data, target: Data) -> float:
        """Update the network from one sample, and return its loss before the update."""

    def run_epoch(
        self, inputs: Data, targets: Data, sample_weight: Data = None, order: Data = None
    ) -> float:
        """Learn from every row, or from those in `order`, and return the summed loss."""


def check_learner(learner: Learner) -> Learner:
    has_methods = hasattr(learner, "run") and hasattr(learner, "run_epoch")
    if not (has_methods and isinstance(getattr(learner, "network", None), ActivationNetwork)):
        raise TypeError(f"expected a learner, with network, run and run_epoch, got {learner!r}")
    return learner
