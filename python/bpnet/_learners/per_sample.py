"""Rules that update the network after every sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from bpnet._activations import kernel_of
from bpnet._arrays import as_finite
from bpnet._learners.base import Teacher
from bpnet._losses import Loss, Objective, PerceptronLoss, SquaredLoss
from bpnet._network import ActivationNetwork
from bpnet._samples import Samples
from bpnet._settings import Setting, number
from bpnet._types import Array, Data


class PerSampleTeacher(Teacher):
    """Runs AForge.NET's four steps in the kernels."""

    __slots__ = ("_errors", "_momentum")
    learning_rate = Setting(number, 0, 1)
    _arrays = ("updates",)
    # Tests and benchmarks force each form of the kernels through this.
    _form = "auto"

    def __init__(self, network: ActivationNetwork, learning_rate: float, loss: Loss | None) -> None:
        super().__init__(network, loss)
        self.learning_rate = learning_rate
        self._momentum = 0.0
        self._errors = network._layout.zeros(network._layout.trace_size)
        self._written.append(self._errors)

    def run(self, input: Data, target: Data) -> float:
        """Update the network from one sample, and return its loss before the update."""
        network = self._network
        with network._lock:
            error = network._engine.learn_row(
                input,
                target,
                self._objective(),
                self.learning_rate,
                self._momentum,
                self._errors,
                self._memory,
            )
        return self._run(input, target, self._learn_plainly) if error is None else error

    def _learn(self, samples: Samples, objective: Objective, form: str | None = None) -> float:
        samples = self._without_weightless(samples, objective)
        if samples.rows == 0:
            return 0.0
        return self._network._engine.learn_rows(
            samples,
            objective,
            self.learning_rate,
            self._momentum,
            self._errors,
            self._memory,
            form or self._form,
        )[0]

    def _learn_plainly(self, samples: Samples, objective: Objective) -> float:
        return self._learn(samples, objective, "plain")

    # The blocked form multiplies inputs by inputs, which can overflow where the rule does not.
    _learn_again = _learn_plainly

    def _without_weightless(self, samples: Samples, objective: Objective) -> Samples:
        """Drop rows of weight zero, on which momentum would otherwise still move the weights."""
        if samples.weights is None or samples.weights.all():
            return samples
        order = samples.row_numbers()
        kept = samples.weights.take(order, mode="clip") > 0
        samples._replace(order=order[~kept]).check(self._network, objective)
        return samples._replace(order=order[kept])

    def _traced_errors(self) -> list[Array]:
        plans = self._network._layout.plans
        return [plan.traced_sums(self._errors) for plan in plans]

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | {"errors": np.concatenate(self._traced_errors())}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        views = self._traced_errors()
        ends = np.cumsum([len(view) for view in views])
        errors = as_finite("errors", state["errors"], (int(ends[-1]),), self._network.dtype)
        for view, values in zip(views, np.split(errors, ends[:-1]), strict=True):
            view[...] = values

    def _reset(self) -> None:
        super()._reset()
        self._errors[...] = 0


def _require_one_layer(teacher: Teacher) -> None:
    if (layers := len(teacher.network.layers)) != 1:
        raise ValueError(
            f"{type(teacher).__name__} trains a network of one layer, got {layers}: "
            "use BackPropagationLearning"
        )


class DeltaRuleLearning(PerSampleTeacher):
    """The delta rule for one smooth layer: ``W += learning_rate (target - y) f'(y) xᵀ``.

    Parameters
    ----------
    network : ActivationNetwork
    learning_rate : float in [0, 1], default 0.1

    Examples
    --------
    >>> line = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1, seed=0)
    >>> _ = DeltaRuleLearning(line).run_epoch([[0], [1]] * 500, [1, 3] * 500)
    >>> line.get_parameters().round(3)
    array([2., 1.])
    """

    def __init__(self, network: ActivationNetwork, learning_rate: float = 0.1) -> None:
        super().__init__(network, learning_rate, SquaredLoss())

    def _check_network(self) -> None:
        _require_one_layer(self)
        super()._check_network()


class PerceptronLearning(PerSampleTeacher):
    """Rosenblatt's rule for one layer: ``W += learning_rate (target - y) xᵀ``.

    It needs no derivative, so it trains `ThresholdFunction` and `SignFunction`. Its error
    is the sum of ``abs(target - y)``.

    Parameters
    ----------
    network : ActivationNetwork
    learning_rate : float in [0, 1], default 0.1

    Examples
    --------
    >>> gate = bpnet.ActivationNetwork(bpnet.ThresholdFunction(), 2, 1, seed=0)
    >>> inputs = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> _ = PerceptronLearning(gate).run_epoch(inputs * 50, [0, 0, 0, 1] * 50)
    >>> gate.compute(inputs).ravel()
    array([0., 0., 0., 1.])
    """

    # A step turns the blocked form's other rounding into another answer.
    _form = "one_pass"

    def __init__(self, network: ActivationNetwork, learning_rate: float = 0.1) -> None:
        super().__init__(network, learning_rate, PerceptronLoss())

    def _check_network(self) -> None:
        _require_one_layer(self)
        function = self._network._functions[0]
        if kernel_of(function) in {"prelu", "maxout"}:
            raise ValueError(
                f"the perceptron rule cannot train {function!r}: use DeltaRuleLearning"
            )
