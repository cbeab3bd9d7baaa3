"""Rules that update the network from the mean gradient of a batch."""

from __future__ import annotations

import math
import sys
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from bpnet._engine import Rule
from bpnet._learners.base import TeacherWithLoss
from bpnet._losses import Loss, Objective
from bpnet._network import ActivationNetwork
from bpnet._samples import Samples
from bpnet._settings import Setting, count, flag, number
from bpnet._types import Seed


class BatchTeacher(TeacherWithLoss):
    """Runs a whole epoch of batches in the kernels."""

    __slots__ = ("_batch_sums", "_steps")
    _counters: ClassVar[tuple[str, ...]] = ("_steps",)

    def __init__(self, network: ActivationNetwork, loss: Loss | None) -> None:
        super().__init__(network, loss)
        self._steps = 0

    @abstractmethod
    def _rule(self) -> Rule:
        """Return the settings as the kernels take them."""

    def _learn(self, samples: Samples, objective: Objective) -> float:
        # Under scikit-learn's conventions, the sums are its mean losses and its penalties.
        error, self._steps, *self._batch_sums = self._network._engine.learn_batches(
            samples, objective, self._rule(), self._steps, self._memory
        )
        return error

    def _reset(self) -> None:
        super()._reset()
        self._steps = 0


class MiniBatchTeacher(BatchTeacher):
    """The settings that gradient descent and Adam share."""

    __slots__ = ("_dropout_seed",)
    learning_rate = Setting(number, 0)
    batch_size = Setting(count)
    l2 = Setting(number, 0)
    dropout = Setting(number, 0, 1, "[)")
    _counters = ("_steps", "_dropout_seed")
    _scikit_learn: ClassVar[bool] = False  # see Rule

    def _configure(self, batch_size: int, l2: float, dropout: float, seed: Seed) -> None:
        self.batch_size = batch_size
        self.l2 = l2
        self.dropout = dropout
        self._dropout_seed = int(np.random.default_rng(seed).integers(1 << 32))


class GradientDescentLearning(MiniBatchTeacher):
    """Mini-batch gradient descent with the textbook's momentum, as in ``torch.optim.SGD``.

    With g the batch's mean gradient plus ``l2 w``::

        v = momentum v + g
        w -= learning_rate v          or, with nesterov:  learning_rate (g + momentum v)

    Parameters
    ----------
    network : ActivationNetwork
    learning_rate : float, default 0.01
    momentum : float in [0, 1), default 0.9
    nesterov : bool, default False
    batch_size : int, default 32
    l2 : float, default 0
        The penalty on weights. Thresholds and slopes are spared.
    dropout : float in [0, 1), default 0
        The share of hidden outputs that are zeroed in training; the rest are scaled up.
    loss : loss, optional
    seed : int or numpy.random.Generator, optional
        Decides which outputs are dropped.

    Examples
    --------
    >>> line = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1, seed=0)
    >>> teacher = GradientDescentLearning(line, learning_rate=0.1, batch_size=2)
    >>> _ = teacher.run_epoch([[0], [1]] * 500, [1, 3] * 500)
    >>> line.get_parameters().round(3)
    array([2., 1.])
    """

    momentum = Setting(number, 0, 1, "[)")
    nesterov = Setting(flag)
    _arrays = ("velocity",)

    def __init__(
        self,
        network: ActivationNetwork,
        learning_rate: float = 0.01,
        momentum: float = 0.9,
        *,
        nesterov: bool = False,
        batch_size: int = 32,
        l2: float = 0,
        dropout: float = 0,
        loss: Loss | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__(network, loss)
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.nesterov = nesterov
        self._configure(batch_size, l2, dropout, seed)

    def _rule(self) -> Rule:
        return Rule(
            "descent" if self.momentum == 0 else "nesterov" if self.nesterov else "momentum",
            self.batch_size,
            self.learning_rate,
            self.momentum,
            l2=self.l2,
            dropout=self.dropout,
            seed=self._dropout_seed,
            scikit_learn=self._scikit_learn,
            rate_in_velocity=self._scikit_learn,
            l2_over_weight=self._scikit_learn,
            reports_batches=self._scikit_learn,
        )


class AdamLearning(MiniBatchTeacher):
    """Adam with decoupled weight decay, as in ``torch.optim.AdamW``.

    At step t, with g the batch's mean gradient plus ``l2 w``::

        m = beta1 m + (1 - beta1) g
        v = beta2 v + (1 - beta2) g²
        w -= learning_rate (weight_decay w + m̂ / (sqrt(v̂) + epsilon))

    where ``m̂ = m / (1 - beta1 ** t)`` and ``v̂ = v / (1 - beta2 ** t)``.

    Parameters
    ----------
    network : ActivationNetwork
    learning_rate : float, default 0.001
    beta1, beta2 : float in [0, 1), default 0.9 and 0.999
    epsilon : float, default 1e-8
    batch_size : int, default 32
    l2, weight_decay : float, default 0
        Both spare thresholds and slopes.
    dropout : float in [0, 1), default 0
        The share of hidden outputs that are zeroed in training; the rest are scaled up.
    loss : loss, optional
    seed : int or numpy.random.Generator, optional
        Decides which outputs are dropped.

    Examples
    --------
    >>> network = bpnet.ActivationNetwork(
    ...     bpnet.ReluFunction(), 2, 16, 2, output_function=bpnet.SoftmaxFunction(), seed=0
    ... )
    >>> inputs = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> _ = AdamLearning(network, 0.01).run_epoch(inputs * 2000, [0, 1, 1, 0] * 2000)
    >>> network.compute(inputs).argmax(axis=1)
    array([0, 1, 1, 0])
    """

    beta1 = Setting(number, 0, 1, "[)")
    beta2 = Setting(number, 0, 1, "[)")
    epsilon = Setting(number, 0, math.inf, "()")
    weight_decay = Setting(number, 0)
    _arrays = ("mean", "mean_square")

    def __init__(
        self,
        network: ActivationNetwork,
        learning_rate: float = 0.001,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        batch_size: int = 32,
        l2: float = 0,
        weight_decay: float = 0,
        dropout: float = 0,
        loss: Loss | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__(network, loss)
        self.learning_rate = learning_rate
        self.beta1 = beta1
        self.beta2 = beta2
        self.epsilon = epsilon
        self.weight_decay = weight_decay
        self._configure(batch_size, l2, dropout, seed)

    def _rule(self) -> Rule:
        return Rule(
            "adam",
            self.batch_size,
            self.learning_rate,
            self.beta1,
            self.beta2,
            self.epsilon,
            self.l2,
            self.weight_decay,
            self.dropout,
            self._dropout_seed,
            *[self._scikit_learn] * 5,
        )


class ResilientBackpropagationLearning(BatchTeacher):
    """iRprop−: each weight moves against its gradient's sign, by a step of its own.

    An epoch is one update from all its rows. A step grows by 1.2 while the sign holds; when
    the sign flips it halves, and the weight rests for that epoch. Steps stay in [1e-6, 50].

    Parameters
    ----------
    network : ActivationNetwork
    learning_rate : float in [1e-6, 50], default 0.0125
        The first step. Assigning another value restarts every step from it.
    loss : loss, optional

    Examples
    --------
    >>> line = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1, seed=0)
    >>> teacher = ResilientBackpropagationLearning(line)
    >>> errors = [teacher.run_epoch([[-1], [1]], [-1, 3]) for _ in range(100)]
    >>> line.get_parameters().round(3)
    array([2., 1.])
    """

    __slots__ = ("_first_step",)
    _full_batch = True
    _arrays = ("previous_gradient", "step_sizes")

    def __init__(
        self, network: ActivationNetwork, learning_rate: float = 0.0125, *, loss: Loss | None = None
    ) -> None:
        super().__init__(network, loss)
        self._first_step = math.nan
        self.learning_rate = learning_rate

    @property
    def learning_rate(self) -> float:
        return self._first_step

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        if (first_step := number("learning_rate", value, 1e-6, 50)) != self._first_step:
            self._first_step = self._remembered()["step_sizes"][...] = first_step

    def _rule(self) -> Rule:
        return Rule("rprop", sys.maxsize)

    def _settings(self) -> dict[str, object]:
        return {"learning_rate": self.learning_rate} | super()._settings()

    def _reset(self) -> None:
        super()._reset()
        self._remembered()["step_sizes"][...] = self._first_step
