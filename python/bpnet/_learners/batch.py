"""What the rules share that update the network from the mean gradient of a batch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from bpnet._basics.settings import Setting, count, number
from bpnet._basics.types import Seed
from bpnet._data.samples import Samples
from bpnet._kernels.interface import Rule
from bpnet._learners.memory import Memory
from bpnet._learners.teacher import TeacherWithLoss
from bpnet._parts.losses import Objective


class BatchTeacher(TeacherWithLoss):
    """Runs a whole epoch of batches in the engine."""

    __slots__ = ()

    @abstractmethod
    def _rule(self) -> Rule:
        """Return the settings as the engines take them."""

    def _learn(self, samples: Samples, objective: Objective) -> float:
        return self._learn_batches(samples, objective, self._rule())[0]

    def _learn_batches(
        self, samples: Samples, objective: Objective, rule: Rule
    ) -> tuple[float, float, float]:
        """Return the summed loss, and the two sums that a rule's `reports_batches` asks for."""
        memory = self._memory
        error, steps, mean_losses, penalties = self._state.engine.learn_batches(
            samples, objective, rule, memory["steps"], memory.values
        )
        memory.update(steps=steps)
        return error, mean_losses, penalties


class MiniBatchTeacher(BatchTeacher):
    """The settings that gradient descent and Adam share."""

    __slots__ = ()
    learning_rate = Setting(number, 0)
    batch_size = Setting(count)
    l2 = Setting(number, 0)
    dropout = Setting(number, 0, 1, "[)")
    _arrays: ClassVar[tuple[str, ...]]

    def _new_memory(self) -> Memory:
        return Memory(self._state, self._arrays, steps=0)

    def _configure(self, batch_size: int, l2: float, dropout: float, seed: Seed) -> None:
        self.batch_size = batch_size
        self.l2 = l2
        self.dropout = dropout
        self._memory.seed(seed)

    def _rule_with(self, kind: str, move: Callable[..., None], **settings: Any) -> Rule:
        return Rule(
            kind,
            move,
            self.batch_size,
            self.learning_rate,
            l2=self.l2,
            dropout=self.dropout,
            seed=self._memory["seed"],
            **settings,
        )
