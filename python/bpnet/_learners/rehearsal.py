"""Rehearsal: old samples are learned again among the new ones."""

from __future__ import annotations

import math

import numpy as np

from bpnet._basics.settings import Setting, count
from bpnet._basics.types import Array, Seed
from bpnet._data.rows import block_rows, spans
from bpnet._data.samples import Samples
from bpnet._files.registry import register
from bpnet._learners.handle import Handle
from bpnet._learners.memory import Memory
from bpnet._learners.protocol import Learner
from bpnet._learners.reservoir import Reservoir
from bpnet._learners.teacher import Teacher
from bpnet._model.state import ModelState
from bpnet._parts.losses import Objective, SquaredLoss

# New and old samples take turns, a batch at a time; or this many, if the rule has no batches.
_TURN_ROWS = 16


@register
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

    __slots__ = ("_wrapped",)
    capacity = Setting(count)
    _memory: Reservoir

    def __init__(self, learner: Learner, capacity: int, *, seed: Seed = None) -> None:
        self._wrapped = Handle(learner)
        super().__init__(learner.network, SquaredLoss())
        self.capacity = capacity
        self._memory.seed(seed)

    @property
    def learner(self) -> Learner:
        """The learner that is wrapped."""
        return self._wrapped.learner

    def _subject(self) -> object:
        return self.learner

    def _new_memory(self) -> Reservoir:
        return Reservoir(self._state)

    def _memories(self) -> list[Memory]:
        return [*self._wrapped.memories, self._memory]

    @classmethod
    def _check_network(cls, state: ModelState) -> None:
        """That is for the wrapped learner to do."""

    def _objective(self) -> Objective:
        return self._wrapped.objective()

    def _calls_user_code(self) -> bool:
        return not self._wrapped.is_built_in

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

    def _teach(self, table: Array) -> float:
        width, weights = self._network.inputs_count, table[:, -1]
        weighted = weights.tolist() != [1.0] * len(table)
        return self.learner.run_epoch(
            table[:, :width], table[:, width:-1], weights if weighted else None
        )

    def _learn(self, samples: Samples, objective: Objective) -> float:
        samples.check(self._state.schema, objective)
        if self._wrapped.full_batch:
            return self._learn_together(samples, objective)
        turn = getattr(self.learner, "batch_size", _TURN_ROWS)
        step = math.ceil(block_rows(self._memory.width) / turn) * turn
        error = 0.0
        for rows in spans(samples.rows, step, samples.row_numbers()):
            new = self._table(samples, np.asarray(rows))
            if not len(new):
                continue
            if not len(self._memory):
                self._memory.admit(new[:turn], self.capacity)
            old = self._memory.recall(len(new))
            for part in spans(len(new), turn):
                error += self._teach(new[part])
                self._teach(old[part])
            self._memory.admit(new, self.capacity)
        return error

    def _learn_together(self, samples: Samples, objective: Objective) -> float:
        """A full-batch rule takes one step, which must serve the old and the new at once."""
        error = self._state.error(samples, objective)
        new = self._table(samples, samples.row_numbers())
        if len(new):
            self._teach(
                np.vstack([new, self._memory.recall(len(new))]) if len(self._memory) else new
            )
            self._memory.admit(new, self.capacity)
        return error
