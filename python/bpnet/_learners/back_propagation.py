"""AForge.NET's back-propagation, with its three steps open to users."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bpnet._computing import check_inputs
from bpnet._errors import diverged
from bpnet._learners.base import TeacherWithLoss
from bpnet._learners.per_sample import PerSampleTeacher
from bpnet._losses import Loss, Objective
from bpnet._network import ActivationNetwork
from bpnet._samples import Samples, as_row, as_samples, as_target_row, check_names
from bpnet._settings import number
from bpnet._types import Array, Data

T = TypeVar("T")
_STEPS = ("calculate_error", "calculate_updates", "update_network")


class BackPropagationLearning(PerSampleTeacher, TeacherWithLoss):
    """Per-sample back-propagation with momentum, as in AForge.NET.

    For each sample, with rate η and momentum m::

        δ  = (target - y) f'(y)   at the output;   δ = (Wᵀ δ) f'(y)   below it
        ΔW = η m ΔW + η (1 - m) δ xᵀ
        W += ΔW

    This momentum is not the textbook's: ΔW carries over by ``η m``, so at rate 0.1 a
    momentum of 0.9 makes the steps nine times smaller. `GradientDescentLearning` has the
    textbook rule.

    Parameters
    ----------
    network : ActivationNetwork
    learning_rate : float in [0, 1], default 0.1
    momentum : float in [0, 1], default 0
    loss : loss, optional

    Notes
    -----
    `run` is ``network.compute``, `calculate_error`, `calculate_updates` and
    `update_network`. If a subclass overrides one of these three, or `run`, then it is
    called for every sample, at the speed of a Python loop.

    Examples
    --------
    >>> network = bpnet.ActivationNetwork(bpnet.SigmoidFunction(), 2, 4, 1, seed=0)
    >>> teacher = BackPropagationLearning(network, learning_rate=0.5)
    >>> inputs = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> errors = [teacher.run_epoch(inputs, [0, 1, 1, 0]) for _ in range(1000)]
    >>> network.compute(inputs).round().ravel()
    array([0., 1., 1., 0.])
    """

    # The weight of the sample that `run_epoch` is taking through a subclass's steps.
    _sample_weight = 1.0

    def __init__(
        self,
        network: ActivationNetwork,
        learning_rate: float = 0.1,
        momentum: float = 0.0,
        *,
        loss: Loss | None = None,
    ) -> None:
        super().__init__(network, learning_rate, loss)
        self.momentum = momentum

    @property
    def momentum(self) -> float:
        return self._momentum

    @momentum.setter
    def momentum(self, value: float) -> None:
        self._momentum = number("momentum", value, 0, 1)

    @property
    def neuron_errors(self) -> tuple[Array, ...]:
        """Each layer's δ, which is minus the loss's derivative by its sums. Live."""
        return tuple(self._traced_errors())

    @property
    def weights_updates(self) -> tuple[Array, ...]:
        """Each layer's ΔW, shaped like its weights. Live."""
        return tuple(plan.weights(self._memory) for plan in self._network._layout.plans)

    @property
    def thresholds_updates(self) -> tuple[Array, ...]:
        """Each layer's update of its thresholds. Live."""
        return tuple(plan.thresholds(self._memory) for plan in self._network._layout.plans)

    def calculate_error(self, target: Data) -> float:
        """Fill `neuron_errors` for the last single-vector ``compute``, and return its loss."""
        network, objective = self._network, self._objective()
        self._require_output("calculate_error")
        row = as_target_row(network, target)

        def step() -> float:
            weight = self._sample_weight
            error = network._engine.calculate_error(row[0], objective, weight, self._errors)
            if not math.isfinite(error):
                blank = np.zeros((1, network.inputs_count))
                as_samples(network, blank, row).check(network, objective)
                raise diverged()
            return error

        return self._take(step, self._errors)

    def calculate_updates(self, input: Data) -> None:
        """Fill `weights_updates` and `thresholds_updates`, given the input that was computed."""
        network = self._network
        self._require_output("calculate_updates")
        check_names(network, input)
        row = as_row("input", input, network.inputs_count)
        check_inputs(network._model, row)
        arguments = row[0], self.learning_rate, self._momentum, self._errors, self._memory
        self._take(lambda: network._engine.calculate_updates(*arguments), self._memory)

    def update_network(self) -> None:
        """Add the updates to the weights and thresholds."""
        network = self._network
        self._take(lambda: network._engine.update_network(self._memory), network._parameters)

    def run(self, input: Data, target: Data) -> float:
        """Take the four steps for one sample, and return its loss before the update."""
        if type(self) is BackPropagationLearning or not self._overrides(*_STEPS):
            return PerSampleTeacher.run(self, input, target)

        def take_steps(sample: Samples, objective: Objective) -> float:
            sample.check(self._network, objective)
            self._network.compute(input)
            error = self.calculate_error(target)
            self.calculate_updates(input)
            self.update_network()
            return self._unless_diverged(error)

        return self._run(input, target, take_steps)

    def _overrides(self, *names: str) -> bool:
        own = BackPropagationLearning
        return any(getattr(type(self), name) is not getattr(own, name) for name in names)

    def _learn(self, samples: Samples, objective: Objective, form: str | None = None) -> float:
        if form or type(self) is BackPropagationLearning or not self._overrides("run", *_STEPS):
            return super()._learn(samples, objective, form)
        samples.check(self._network, objective)
        samples = self._without_weightless(samples, objective)
        targets = samples.labels if samples.targets is None else samples.targets
        assert targets is not None
        error = 0.0
        try:
            for row in samples.row_numbers():
                if samples.weights is not None:
                    self._sample_weight = float(samples.weights[row])
                span = slice(row, row + 1)
                error += self.run(samples.inputs[span][0], targets[span][0])
        finally:
            vars(self).pop("_sample_weight", None)
        return self._unless_diverged(error)

    def _unless_diverged(self, error: float) -> float:
        if not (math.isfinite(error) and np.isfinite(self._network._parameters).all()):
            raise diverged()
        return float(error)

    def _require_output(self, step: str) -> None:
        if not self._network._traced.all():
            raise RuntimeError(f"{step} needs a sample: call network.compute on a vector first")

    def _take(self, step: Callable[[], T], written: Array) -> T:
        """Take one step, and undo it if what it writes is not finite."""
        with self._network._lock:
            before = written.copy()
            try:
                result = step()
                if not np.isfinite(written).all():
                    raise diverged()
            except BaseException:
                written[...] = before
                raise
            return result

    def _settings(self) -> dict[str, Any]:
        return {"learning_rate": self.learning_rate, "momentum": self.momentum, "loss": self.loss}
