"""Rehearsal: old samples are learned again among the new ones."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from bpnet._arrays import as_finite
from bpnet._learners.base import Learner, Teacher, check_learner, objective_of
from bpnet._losses import Objective
from bpnet._rows import block_rows, spans
from bpnet._samples import Samples
from bpnet._settings import Setting, count
from bpnet._types import Array, Seed

# New and old samples take turns, a batch at a time; or this many, if the rule has no batches.
_TURN_ROWS = 16
_WEYL = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: Array) -> Array:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31))


class _Reservoir(NamedTuple):
    """Samples, each a row of inputs, targets and weight, in the order of their ranks."""

    rows: Array
    ranks: Array


class RehearsalLearning(Teacher):
    """Wraps a learner, and replays one remembered sample for each new one.

    The reservoir is a uniform draw from the distinct samples seen so far: it keeps those
    whose hashes are lowest. So going over a new task for many epochs does not crowd out an
    old one. `run` and `run_epoch` return the loss of the new rows alone.

    Parameters
    ----------
    learner : Learner
        Any learner, your own included.
    capacity : int
        How many samples are remembered.
    seed : int or numpy.random.Generator, optional

    Examples
    --------
    >>> line = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1, seed=0)
    >>> teacher = RehearsalLearning(bpnet.DeltaRuleLearning(line), capacity=10, seed=0)
    >>> _ = teacher.run([1], 5)
    >>> _ = teacher.run_epoch([[2]] * 5000, [3] * 5000)
    >>> line.compute([[1], [2]]).round(2).ravel()
    array([5., 3.])
    """

    __slots__ = ("_learner", "_replayed", "_reservoir", "_seed")
    capacity = Setting(count)
    _counters = ("_seed", "_replayed")

    def __init__(self, learner: Learner, capacity: int, *, seed: Seed = None) -> None:
        self._learner = check_learner(learner)
        super().__init__(learner.network, None)
        self.capacity = capacity
        self._seed = int(np.random.default_rng(seed).integers(1 << 32))
        self._replayed = 0
        width = learner.network.inputs_count + learner.network.outputs_count + 1
        self._reservoir = _Reservoir(np.empty((0, width)), np.empty(0, np.uint64))

    @property
    def learner(self) -> Learner:
        """The learner that is wrapped."""
        return self._learner

    @property
    def _subject(self) -> object:
        return self._learner

    def _pair(self, loss: object) -> None:
        """The wrapped learner has the loss."""

    def _objective(self) -> Objective:
        return objective_of(self._learner)

    def _stream(self, first: int, size: int) -> Array:
        counters = np.arange(size, dtype=np.uint64) + np.uint64(first % 2**64)
        return _mix((counters + np.uint64(self._seed << 32 & 2**64 - 1)) * _WEYL)

    def _table(self, samples: Samples, rows: Array) -> Array:
        """Gather rows in the reservoir's form, less those that have no weight."""
        outputs = np.arange(self._network.outputs_count)
        if samples.targets is not None:
            targets = samples.targets[rows]
        elif samples.labels is not None:
            targets = samples.labels[rows, None] == outputs
        weights = np.ones(len(rows)) if samples.weights is None else samples.weights[rows]
        table = np.hstack([samples.inputs[rows], targets, weights[:, None]]).astype(np.float64)
        return table[weights > 0]

    def _admit(self, table: Array) -> None:
        held, salts = self._reservoir, self._stream(-table.shape[1], table.shape[1])
        ranks = _mix(_mix(table[:, :-1].view(np.uint64) + salts[1:]).sum(axis=1, dtype=np.uint64))
        if len(held.ranks) == self.capacity:
            wanted = ranks < held.ranks[-1]
            table, ranks = table[wanted], ranks[wanted]
        if len(ranks) or len(held.ranks) > self.capacity:
            ranks, kept = np.unique(np.concatenate([held.ranks, ranks]), return_index=True)
            rows = np.vstack([held.rows, table])[kept[: self.capacity]]
            self._reservoir = _Reservoir(rows, ranks[: self.capacity])

    def _recall(self, size: int) -> Array:
        rows = self._reservoir.rows
        self._replayed += size
        return rows[self._stream(self._replayed - size, size) % np.uint64(len(rows))]

    def _teach(self, table: Array) -> float:
        width, weights = self._network.inputs_count, table[:, -1]
        weighted = weights.tolist() != [1.0] * len(table)
        return self._learner.run_epoch(
            table[:, :width], table[:, width:-1], weights if weighted else None
        )

    def _learn(self, samples: Samples, objective: Objective) -> float:
        samples.check(self._network, objective)
        if getattr(self._learner, "_full_batch", False):
            return self._learn_together(samples, objective)
        turn = getattr(self._learner, "batch_size", _TURN_ROWS)
        step = math.ceil(block_rows(self._reservoir.rows.shape[1]) / turn) * turn
        error = 0.0
        for rows in spans(samples.rows, step, samples.row_numbers()):
            new = self._table(samples, np.asarray(rows))
            if not len(new):
                continue
            if not len(self._reservoir.rows):
                self._admit(new[:turn])
            old = self._recall(len(new))
            for part in spans(len(new), turn):
                error += self._teach(new[part])
                self._teach(old[part])
            self._admit(new)
        return error

    def _learn_together(self, samples: Samples, objective: Objective) -> float:
        """A full-batch rule takes one step, which must serve the old and the new at once."""
        error = self._network._error(samples, objective)
        new = self._table(samples, samples.row_numbers())
        if len(new):
            self._teach(
                np.vstack([new, self._recall(len(new))]) if self._reservoir.rows.size else new
            )
            self._admit(new)
        return error

    def _checkpoint(self) -> Any:
        inner = self._learner._checkpoint() if isinstance(self._learner, Teacher) else None
        return super()._checkpoint(), self._reservoir, inner

    def _roll_back(self, checkpoint: Any) -> None:
        own, self._reservoir, inner = checkpoint
        super()._roll_back(own)
        if isinstance(self._learner, Teacher):
            self._learner._roll_back(inner)

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | self._reservoir._asdict()

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        ranks = np.array(state["ranks"], np.uint64).reshape(-1)
        shape = len(ranks), self._reservoir.rows.shape[1]
        rows = as_finite("rows", state["rows"], shape, np.dtype(np.float64))
        self._reservoir = _Reservoir(rows.copy(), ranks)

    def _reset(self) -> None:
        # The reservoir stays: it is data, which new weights need more than ever.
        if isinstance(self._learner, Teacher):
            self._learner._reset()
