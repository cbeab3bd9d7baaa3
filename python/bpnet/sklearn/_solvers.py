"""bpnet's learners under scikit-learn's conventions, and L-BFGS."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
from sklearn.exceptions import ConvergenceWarning

import bpnet
from bpnet._losses import Loss
from bpnet._samples import Samples
from bpnet._settings import Setting, number
from bpnet._types import Array


class ClippedEntropy(bpnet.CrossEntropyLoss):
    """scikit-learn reports the loss of probabilities that are clipped to machine epsilon."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        object.__setattr__(self, "_ceiling", -math.log(np.finfo(dtype).eps))

    @property
    def _parameter(self) -> float:
        return float(vars(self)["_ceiling"])


class Descent(bpnet.GradientDescentLearning):
    momentum = Setting(number, 0, 1)
    _scikit_learn = True


class Adam(bpnet.AdamLearning):
    _scikit_learn = True


class Marquardt(bpnet.LevenbergMarquardtLearning):
    l2 = 0.0

    def _penalty(self) -> tuple[float, Array]:
        return self.l2, weight_mask(self.network)


LEARNERS: dict[str, Any] = {"sgd": Descent, "adam": Adam, "lm": Marquardt}


def weight_mask(network: bpnet.ActivationNetwork) -> Array:
    """1 for the parameters that alpha penalises, and 0 for the intercepts."""
    sizes = [size for each in network.layers for size in (each.weights.size, each.thresholds.size)]
    return np.repeat(np.resize([1.0, 0.0], len(sizes)), sizes)


def configure(learner: Any, estimator: Any, rows: int) -> None:
    """Apply the estimator's parameters, which may have changed since the last call."""
    learner.l2 = estimator.alpha
    if isinstance(learner, Marquardt):
        return
    if estimator.batch_size != "auto" and estimator.batch_size > rows:
        warnings.warn(
            f"Got `batch_size` {estimator.batch_size}, larger than sample size {rows}. "
            "It is going to be clipped",
            stacklevel=2,
        )
    learner.batch_size = min(200 if estimator.batch_size == "auto" else estimator.batch_size, rows)
    learner.dropout = estimator.dropout
    if isinstance(learner, Descent):
        learner.momentum, learner.nesterov = estimator.momentum, estimator.nesterovs_momentum
    else:
        learner.beta1, learner.beta2 = estimator.beta_1, estimator.beta_2
        learner.epsilon = estimator.epsilon


def loss_of(estimator: Any, network: bpnet.ActivationNetwork) -> Loss:
    if estimator.loss == "log_loss":
        return ClippedEntropy(network.dtype)
    return bpnet.PoissonLoss() if estimator.loss == "poisson" else bpnet.SquaredLoss()


class Reporter:
    """Turns our mean loss on some samples into the figure that scikit-learn reports."""

    def __init__(self, estimator: Any, samples: Samples) -> None:
        rows = slice(None) if samples.order is None else samples.order
        weights = None if samples.weights is None else samples.weights[rows]
        self.rows = samples.rows
        self.total_weight = samples.rows if weights is None else float(weights.sum())
        self._factor = 1 / estimator.n_outputs_ if estimator.loss == "squared_error" else 1.0
        self._offset = 0.0
        if estimator.loss == "poisson" and samples.targets is not None and self.total_weight:
            counts = samples.targets[rows]  # the deviance is zero at a perfect fit
            floors = (scipy.special.xlogy(counts, counts) - counts).sum(axis=1)
            self._offset = float(np.average(floors, weights=weights))

    def __call__(self, mean_loss: float, penalty: float = 0.0) -> float:
        return self._factor * mean_loss + self._offset + penalty


def fit_lbfgs(estimator: Any, network: bpnet.ActivationNetwork, samples: Samples) -> None:
    report, mask = Reporter(estimator, samples), estimator.alpha * weight_mask(network)
    # A line search needs the loss that belongs to the gradient, so nothing is clipped.
    objective = network._objective(loss_of(estimator, network))._replace(parameter=math.inf)
    layout, total = network._layout, report.total_weight
    best = math.inf, math.inf, network.get_parameters().astype(np.float64)

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        nonlocal best
        with np.errstate(over="ignore"):
            layout.unflatten(parameters, network._parameters)
        gradient = layout.zeros(layout.size)
        error = network._error(samples, objective, gradient)
        if not math.isfinite(error):
            if best[0] == math.inf:
                raise bpnet.DivergenceError
            # High but finite, so that the line search steps back.
            return 2 * abs(best[0]) + 1e3, np.zeros_like(parameters)
        pull = mask * parameters
        penalty = float(pull @ parameters) / 2
        loss = (error + penalty) / total
        if loss < best[0]:
            best = loss, report(error / total, penalty / total), parameters.copy()
        return loss, (layout.flatten(gradient) + pull) / total

    def announce(intermediate_result: Any) -> None:
        print(f"L-BFGS step, loss = {intermediate_result.fun:.8f}")

    options = {"maxfun": estimator.max_fun, "maxiter": estimator.max_iter, "gtol": estimator.tol}
    try:
        result = scipy.optimize.minimize(
            loss_and_gradient,
            best[2],
            method="L-BFGS-B",
            jac=True,
            callback=announce if estimator.verbose else None,
            options=options,
        )
    finally:
        _, estimator.loss_, parameters = best
        network.set_parameters(parameters)
    estimator.n_iter_ = min(result.nit, estimator.max_iter)
    if result.status != 0:
        warnings.warn(
            f"lbfgs failed to converge after {estimator.n_iter_} iteration(s): {result.message}. "
            "Raise max_iter, or scale the data",
            ConvergenceWarning,
            stacklevel=2,
        )
