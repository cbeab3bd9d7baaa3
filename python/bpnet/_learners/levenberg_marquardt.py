"""Levenberg-Marquardt. The kernels give the Jacobian, and NumPy does the linear algebra."""

from __future__ import annotations

import math

import numpy as np

from bpnet._basics.settings import Setting, flag, number
from bpnet._basics.types import Array
from bpnet._data.rows import spans
from bpnet._data.samples import Samples
from bpnet._files.registry import register
from bpnet._learners.linearization import Linearization
from bpnet._learners.memory import Memory
from bpnet._learners.teacher import Teacher
from bpnet._model.network import ActivationNetwork
from bpnet._model.state import ModelState
from bpnet._parts.losses import Objective, SquaredLoss

# JᵀJ then takes 2 GiB, and a solve needs a second copy.
MAX_PARAMETERS = 1 << 14
# Rows of the Jacobian at a time: enough that adding up their products costs little.
_CHUNK_ROWS = 2048
_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-20
# If the first weights can explain next to nothing, the penalty starts this far below the largest
# curvature. It grows slowly enough for the network to find the signal before it is held back.
_FEW_PARAMETERS = 4
_WEAK_PENALTY = 1e-9
_PENALTY_GROWTH = 1.5
# Each failure raises the damping twice as steeply, so this many span the range of float64.
_MOST_TRIES = 40


@register
class LevenbergMarquardtLearning(Teacher):
    """Damped Gauss-Newton steps on the squared error of the whole data set.

    An epoch solves ``(JᵀJ + damping I) Δw = Jᵀe``, raising the damping until the step lowers
    the error; if none does, the weights stay. Up to a few thousand parameters it needs far
    fewer epochs than any first-order rule. Memory is square in the parameters, which may be
    at most 16,384, and does not grow with the samples.

    Parameters
    ----------
    network : ActivationNetwork
    bayesian : bool, default False
        Add ``regularization |w|² / 2`` to the error, and estimate that factor from the data
        in each epoch by maximising MacKay's evidence, as MATLAB's ``trainbr`` does.

    Attributes
    ----------
    damping : float
        What the next epoch tries first. It follows Nielsen's gain-ratio rule.
    regularization, effective_parameters : float
        Under `bayesian`: the penalty's factor, and how many parameters the data determine.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 50)[:, None]
    >>> network = bpnet.ActivationNetwork(
    ...     bpnet.TanhFunction(), 1, 4, 1, output_function=bpnet.IdentityFunction(), seed=0
    ... )
    >>> teacher = LevenbergMarquardtLearning(network)
    >>> min(teacher.run_epoch(x, x**2) for _ in range(100)) < 1e-5
    True
    """

    bayesian = Setting(flag)
    _full_batch = True

    def __init__(self, network: ActivationNetwork, *, bayesian: bool = False) -> None:
        super().__init__(network, SquaredLoss())
        self.bayesian = bayesian

    def _new_memory(self) -> Memory:
        # The regularization is 0 until it has been estimated.
        parameters = float(self._state.layout.count)
        return Memory(
            self._state, damping=_FIRST_DAMPING, regularization=0.0, effective_parameters=parameters
        )

    @property
    def damping(self) -> float:
        return float(self._memory["damping"])

    @damping.setter
    def damping(self, value: float) -> None:
        self._memory.update(damping=number("damping", value, 0, math.inf, "()"))

    @property
    def regularization(self) -> float:
        return float(self._memory["regularization"]) if self.bayesian else 0.0

    @property
    def effective_parameters(self) -> float:
        return float(
            self._memory["effective_parameters"] if self.bayesian else self._state.layout.count
        )

    @classmethod
    def _check_network(cls, state: ModelState) -> None:
        state.require_gradient()
        if (size := state.layout.count) > MAX_PARAMETERS:
            raise ValueError(
                f"Levenberg-Marquardt on {size:,} parameters needs a matrix of "
                f"{8 * size**2 / 1e9:.0f} GB, and takes at most {MAX_PARAMETERS:,}: "
                "use AdamLearning or ResilientBackpropagationLearning"
            )

    def _linearize(self, samples: Samples, objective: Objective) -> Linearization | None:
        state = self._state
        outputs, size = state.schema.outputs_count, state.layout.count
        keeps = samples.rows * outputs < size
        step = samples.rows if keeps else min(samples.rows, max(1, _CHUNK_ROWS // outputs))
        jacobian, residuals = np.empty((step * outputs, size)), np.empty(step * outputs)
        line = Linearization(size)
        for index, rows in enumerate(spans(samples.rows, step, samples.row_numbers())):
            chunk = samples.only(np.asarray(rows))
            filled = jacobian[: chunk.rows * outputs], residuals[: chunk.rows * outputs]
            if not state.engine.linearize(chunk, objective, *filled):
                return None
            if keeps:
                line.keep(*filled)
            else:
                line.add(*filled, is_first=index == 0)
        return line if math.isfinite(line.gram.trace() + line.descent.sum()) else None

    def _learn(self, samples: Samples, objective: Objective) -> float:
        state = self._state
        error = state.engine.gradient(samples, objective, None)
        with np.errstate(all="ignore"):
            line = self._linearize(samples, objective) if math.isfinite(error) else None
            if line is None:
                return math.nan
            if not line.gram.any():  # no row has weight, or no parameter matters
                return error
            start = state.get_parameters().astype(np.float64)
            if self.bayesian:
                self._weigh_evidence(line, samples, error, start)
            self._take_step(line, samples, objective, error, start)
        return error

    def _weigh_evidence(
        self, line: Linearization, samples: Samples, error: float, weights: Array
    ) -> None:
        """Set the regularization to the noise's variance over the weights'."""
        rows, outputs = samples.rows, self._network.outputs_count
        if samples.weights is not None:
            rows = int(np.count_nonzero(samples.weights[samples.row_numbers()]))
        factor, curvatures = line.likeliest_penalty(error, weights, rows * outputs)
        if self.regularization:
            factor = min(factor, _PENALTY_GROWTH * self.regularization)
        elif np.sum(curvatures / (curvatures + factor)) < _FEW_PARAMETERS * outputs:
            # Fresh weights are nearly linear, and would take a wiggly signal for noise.
            factor = _WEAK_PENALTY * curvatures[-1]
        effective = float(np.sum(curvatures / (curvatures + factor)))
        self._memory.update(regularization=float(factor), effective_parameters=effective)

    def _penalty(self) -> tuple[float, Array | float]:
        """Return the L2 factor, and 1 for the parameters that it applies to."""
        return self.regularization, 1.0

    def _take_step(
        self,
        line: Linearization,
        samples: Samples,
        objective: Objective,
        error: float,
        start: Array,
    ) -> None:
        state, (factor, penalized) = self._state, self._penalty()
        pull = factor * penalized * start
        before = error + float(pull @ start) / 2
        damping, growth = max(self.damping, _LEAST_DAMPING), 2.0
        for _ in range(_MOST_TRIES):
            try:
                step = line.step(damping + factor, pull)
            except np.linalg.LinAlgError:
                step = None
            if step is not None and np.isfinite(step).all():
                promised = float(step @ (damping * step + line.descent - pull)) / 2
                if 0 <= promised <= np.finfo(state.layout.dtype).eps * before:
                    break  # too little to measure, and more damping would promise less
                moved = start + step
                state.layout.unflatten(moved, state.parameters)
                after = state.engine.gradient(samples, objective, None)
                after += float(factor * penalized * moved @ moved) / 2
                if after < before:
                    gain = min(1.0, (before - after) / abs(promised))
                    easing = max(1 / 3, 1 - (2 * gain - 1) ** 3)
                    self.damping = max(damping * easing, _LEAST_DAMPING)
                    return
            damping, growth = damping * growth, 2 * growth
        state.layout.unflatten(start, state.parameters)
