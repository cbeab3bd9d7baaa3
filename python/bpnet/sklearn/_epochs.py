"""scikit-learn's epoch loop: its shuffles, schedules and stopping rule."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

import bpnet
from bpnet._samples import Samples
from bpnet.sklearn._solvers import LEARNERS, Marquardt, Reporter, configure, loss_of, weight_mask

# The adaptive schedule divides the rate by this at each stall, until it is down to the least.
_RATE_DIVISOR = 5
_LEAST_RATE = 1e-6


class Validation:
    """The rows that early stopping watches, and the best weights on them so far."""

    def __init__(self, estimator: Any, learner: Any, samples: Samples) -> None:
        self._estimator, self._learner, self._samples = estimator, learner, samples
        self._report = Reporter(estimator, samples)
        if self._report.total_weight == 0:
            raise ValueError("Every row of the validation set has a sample weight of zero.")
        rows, targets = samples.row_numbers(), samples.targets
        self._targets = samples.labels[rows] if targets is None else targets[rows]  # type: ignore[index]
        self._weights = None if samples.weights is None else samples.weights[rows]
        self._inputs = getattr(samples.inputs, "compressed", samples.inputs)[rows]
        self._best, self.best_parameters = -math.inf, learner.network.get_parameters()

    def measure(self) -> float:
        """Record this epoch's score and loss, and return the one to stop on; higher is better."""
        estimator, network = self._estimator, self._learner.network
        error = network._error(self._samples, self._learner._objective())
        loss = self._report(error / self._report.total_weight)
        score = math.nan
        if math.isfinite(loss):
            outputs = network.compute(self._inputs)
            score = estimator._score_outputs(outputs, self._targets, self._weights)
        self.record(score, loss)
        # With rare classes, accuracy rewards a model that never predicts them.
        merit = score if getattr(estimator, "class_weight", None) is None else -loss
        if merit > self._best:
            self._best, self.best_parameters = merit, network.get_parameters()
            estimator.best_validation_score_ = score
        return merit

    def record(self, score: float, loss: float) -> None:
        self._estimator.validation_scores_.append(score)
        self._estimator.validation_loss_curve_.append(loss)
        if self._estimator.verbose:
            print(f"Validation score: {score:f}")


class Progress:
    """A solver's state, which lasts from one ``partial_fit`` to the next."""

    def __init__(self, estimator: Any, network: bpnet.ActivationNetwork) -> None:
        self.solver = estimator.solver
        options = {}
        if self.solver != "lm":
            # Drawing a seed only for dropout keeps the stream in step with scikit-learn's.
            seed = estimator._random.randint(2**31) if estimator.dropout else 0
            options = {"loss": loss_of(estimator, network), "seed": seed}
        self.learner = LEARNERS[self.solver](network, **options)
        self.best = -math.inf
        self.stalled = 0
        self.slowdowns = 0

    def rate(self, estimator: Any) -> float:
        rate: float = estimator.learning_rate_init
        if self.solver == "sgd" and estimator.learning_rate == "invscaling":
            return float(rate / (estimator.t_ + 1) ** estimator.power_t)
        for _ in range(self.slowdowns):
            rate /= _RATE_DIVISOR
        return rate

    def should_stop(self, estimator: Any, merit: float) -> bool:
        self.stalled = 0 if merit >= self.best + estimator.tol else self.stalled + 1
        self.best = max(self.best, merit)
        if self.stalled <= estimator.n_iter_no_change:
            return False
        adapts = self.solver == "sgd" and estimator.learning_rate == "adaptive"
        stops = not (adapts and self.rate(estimator) > _LEAST_RATE)
        if not stops:
            self.slowdowns, self.stalled = self.slowdowns + 1, 0
        if estimator.verbose:
            watched = "Validation score" if estimator.early_stopping else "Training loss"
            action = "Stopping." if stops else f"Setting learning rate to {self.rate(estimator):f}"
            print(
                f"{watched} did not improve more than tol={estimator.tol:f} for "
                f"{estimator.n_iter_no_change} consecutive epochs. {action}"
            )
        return stops


def _split(estimator: Any, samples: Samples) -> tuple[Samples, Samples]:
    binary = estimator.out_activation_ == "logistic" and estimator.n_outputs_ == 1
    random = estimator._random
    # A warm start must hold out the same rows as before, or it validates on what it learned.
    if estimator._split_random is None:
        estimator._split_random = copy.deepcopy(random)
    else:
        random = copy.deepcopy(estimator._split_random)
    kept, held = train_test_split(
        np.arange(samples.rows),
        test_size=estimator.validation_fraction,
        stratify=samples.targets if binary else None,
        random_state=random,
    )
    if len(held) < 2:
        raise ValueError(
            "The validation set is too small. Increase 'validation_fraction' "
            "or the size of your dataset."
        )
    return samples._replace(order=kept), samples._replace(order=held)


def _learn(learner: Any, samples: Samples, report: Reporter) -> float:
    """Run an epoch, and return its loss with the penalty."""
    if type(learner) is Marquardt:
        squares = np.square(learner.network.get_parameters()) @ weight_mask(learner.network)
        error, total = learner._attempt(samples, learner._learn), report.total_weight
        return report(error / total, learner.l2 * float(squares) / 2 / total)
    learner._attempt(samples, learner._learn)
    losses, penalties = learner._batch_sums
    return report(losses / report.rows, penalties / report.rows)


def run_epochs(estimator: Any, progress: Progress, samples: Samples, incremental: bool) -> None:
    learner, validation = progress.learner, None
    if estimator.early_stopping:
        samples, held = _split(estimator, samples)
        validation = Validation(estimator, learner, held)
    configure(learner, estimator, samples.rows)
    report = Reporter(estimator, samples)
    if report.total_weight == 0:
        if incremental:
            return
        raise ValueError("Every row of the training set has a sample weight of zero.")
    shuffles = estimator.shuffle and progress.solver != "lm"
    if shuffles:
        samples = samples._replace(order=samples.row_numbers())
    estimator.n_iter_ = 0
    try:
        for _ in range(1 if incremental else estimator.max_iter):
            if shuffles:
                estimator._random.shuffle(samples.order)
            if progress.solver != "lm" and learner.learning_rate != progress.rate(estimator):
                learner.learning_rate = progress.rate(estimator)
            loss = _learn(learner, samples, report)
            _count_epoch(estimator, loss, report.rows)
            if progress.should_stop(estimator, validation.measure() if validation else -loss):
                return
        message = (
            f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached "
            "and the optimization hasn't converged yet."
        )
    except bpnet.DivergenceError:
        if validation is None:
            raise
        _count_epoch(estimator, math.nan, samples.rows)
        validation.record(math.nan, math.nan)
        message = (
            "Training diverged, so the best weights before that were kept. "
            "Lower learning_rate_init, or scale the data."
        )
    finally:
        if validation is not None:
            learner.network.set_parameters(validation.best_parameters)
    if not incremental:
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


def _count_epoch(estimator: Any, loss: float, rows: int) -> None:
    estimator.n_iter_ += 1
    estimator.t_ += rows
    estimator.loss_ = loss
    estimator.loss_curve_.append(loss)
    if not estimator.early_stopping and loss < estimator.best_loss_:
        estimator.best_loss_ = loss
    if estimator.verbose:
        print(f"Iteration {estimator.n_iter_}, loss = {loss:.8f}")
