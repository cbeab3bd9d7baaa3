"""Many networks of one shape at once, one in each vector lane. Only `bpcore` has this."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from bpnet._basics.types import Array
from bpnet._data.samples import Samples
from bpnet._kernels.interface import Engine, Rule
from bpnet._parts.losses import Objective

# The fields of a rule that each member may have of its own, in the core's order.
OWN_SETTINGS = ("rate", "momentum", "beta2", "epsilon", "l2", "weight_decay")


class SampleRule(NamedTuple):
    """Per-sample learning, described by the fields that a `Rule` has for batches."""

    rate: float
    momentum: float
    kind: str = "per_sample"
    batch_size: int = 1


class Members(NamedTuple):
    """The matrices are contiguous, of the networks' dtype, and have a column for each member."""

    # The parameters in public order; the rule's arrays likewise; then a per-sample rule's δ.
    values: Array
    steps: Array  # int64
    settings: Array  # float64, members × OWN_SETTINGS
    weights: Array | None  # a row for each row of the data, in place of the samples' weights
    # For each input and then each target, a row of factors and a row of offsets. They lead from
    # the engine's scaling to each member's own.
    rescaling: Array | None


class Lanes(Protocol):
    """Takes its shape, functions and scaling from an engine, whose parameters it leaves alone.

    No call changes its arguments. A member's summed loss is NaN for bad data or a divergence.
    """

    possible: bool
    width: int  # the members in a vector

    def measure(self, samples: Samples, members: Members) -> Array:
        """Return the losses."""

    def learn_rows(self, samples: Samples, members: Members) -> tuple[Array, Array, Array]:
        """Return the losses of an epoch of per-sample learning, and the new values and steps."""

    def learn_batches(
        self, samples: Samples, members: Members, rule: Rule
    ) -> tuple[Array, Array, Array]:
        """The same for batches. `rule` gives the kind and the batch size."""


def lanes_of(engine: Engine, objective: Objective) -> Lanes | None:
    """Return None if this engine has no lanes, or they cannot run its functions or this loss."""
    lanes: Lanes | None = engine.lanes(objective) if hasattr(engine, "lanes") else None
    return lanes if lanes is not None and lanes.possible else None
