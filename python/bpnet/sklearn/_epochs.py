"""scikit-learn's schedules and stopping rule, as a policy for the training loop."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import bpnet
from bpnet._data.samples import Samples
from bpnet._training.loop import run_epochs
from bpnet.sklearn._early_stopping import EarlyStopping
from bpnet.sklearn._losses import Reporter
from bpnet.sklearn._parameters import Parameters
from bpnet.sklearn._solvers import Solver, new_solver

# The adaptive schedule divides the rate by this at each stall, until it is down to the least.
_RATE_DIVISOR = 5
_LEAST_RATE = 1e-6
CURVES = ("loss_curve_", "validation_scores_", "validation_loss_curve_")
RECORDS = (*CURVES, "best_loss_", "best_validation_score_")


class Progress:
    """A solver's state, which lasts from one ``partial_fit`` to the next."""

    def __init__(self, solver: str, learner: Solver) -> None:
        self.solver, self.learner = solver, learner
        self.best = -math.inf  # the highest merit: a validation score, or minus a loss
        self.stalled = 0  # epochs since the last gain
        self.slowdowns = 0

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"learner": self.learner.describe_state()}

    @classmethod
    def of(cls, described: dict[str, Any], loss: str, network: bpnet.ActivationNetwork) -> Progress:
        progress = cls(described["solver"], new_solver(described["solver"], loss, network, 0))
        progress.learner.load_state(described["learner"])
        progress.best = float(described["best"])
        progress.stalled, progress.slowdowns = (
            int(described["stalled"]),
            int(described["slowdowns"]),
        )
        return progress


class Epoch(NamedTuple):
    loss: float
    validation_score: float = math.nan
    validation_loss: float = math.nan


class EpochsFit:
    """One ``fit`` or ``partial_fit``. It changes the network, but not the estimator."""

    def __init__(
        self,
        given: Parameters,
        progress: Progress,
        samples: Samples,
        early_stopping: EarlyStopping | None,
        random: np.random.RandomState,
        samples_seen: int,
        incremental: bool,
    ) -> None:
        self._given, self._progress, self._samples = given, progress, samples
        self._early_stopping, self._random = early_stopping, random
        self._samples_seen, self._incremental = samples_seen, incremental
        self._report = Reporter(given.loss, progress.learner.network.outputs_count, samples)
        if self._report.total_weight == 0 and not incremental:
            raise ValueError("Every row of the training set has a sample weight of zero.")
        self._epochs: list[Epoch] = []
        self.warning: str | None = None

    @property
    def iterations(self) -> int:
        return len(self._epochs)

    def run(self) -> None:
        given, learner, report = self._given, self._progress.learner, self._report
        learner.configure(given, report.rows)
        if report.total_weight == 0:
            return
        if not self._incremental:
            self.warning = (
                f"Stochastic Optimizer: Maximum iterations ({given.max_iter}) reached "
                "and the optimization hasn't converged yet."
            )
        try:
            run_epochs(
                lambda rows: learner.learn(rows, report, undoable=not self._incremental),
                self._samples,
                self,
                1 if self._incremental else given.max_iter,
                self._random.shuffle if given.shuffle and given.solver != "lm" else None,
            )
        except bpnet.DivergenceError:
            if self._early_stopping is None:
                raise
            self._epochs.append(Epoch(math.nan))
            self.warning = (
                "Training diverged, so the best weights before that were kept. "
                "Lower learning_rate_init, or scale the data."
            )

    def record(self, attributes: dict[str, Any]) -> None:
        """Write scikit-learn's fitted attributes. The curves grow in place, as its own do."""
        for name in RECORDS:
            attributes.setdefault(name, None)
        losses, scores, validation_losses = ([e[i] for e in self._epochs] for i in range(3))
        curves = {"loss_curve_": losses}
        if self._early_stopping is not None:
            curves |= {"validation_scores_": scores, "validation_loss_curve_": validation_losses}
            attributes["best_validation_score_"] = self._early_stopping.best_score
        else:
            earlier = attributes["best_loss_"]
            attributes["best_loss_"] = min([math.inf if earlier is None else earlier, *losses])
        for name, values in curves.items():
            attributes[name] = attributes[name] or []
            attributes[name] += values
        if losses:
            attributes.update(loss_=losses[-1], n_iter_=len(losses), t_=self._seen())

    def _seen(self) -> int:
        return self._samples_seen + len(self._epochs) * self._report.rows

    def _rate(self) -> float:
        given = self._given
        rate = given.learning_rate_init
        if given.solver == "sgd" and given.learning_rate == "invscaling":
            return float(rate / (self._seen() + 1) ** given.power_t)
        for _ in range(self._progress.slowdowns):
            rate /= _RATE_DIVISOR
        return rate

    # The policy.

    def before_epoch(self, epoch: int) -> None:
        self._progress.learner.set_rate(self._rate())

    def after_epoch(self, loss: float) -> bool:
        epoch, merit = Epoch(loss), -loss
        if self._early_stopping is not None:
            merit, score, validation_loss = self._early_stopping.judge(len(self._epochs))
            epoch = Epoch(loss, score, validation_loss)
        self._epochs.append(epoch)
        if self._given.verbose:
            print(f"Iteration {len(self._epochs)}, loss = {loss:.8f}")
            if self._early_stopping is not None:
                print(f"Validation score: {epoch.validation_score:f}")
        if stops := self._should_stop(merit):
            self.warning = None
        return stops

    def finish(self) -> None:
        if self._early_stopping is not None:
            self._early_stopping.restore_best()

    def _should_stop(self, merit: float) -> bool:
        given, progress = self._given, self._progress
        progress.stalled = 0 if merit >= progress.best + given.tol else progress.stalled + 1
        progress.best = max(progress.best, merit)
        if progress.stalled <= given.n_iter_no_change:
            return False
        adapts = given.solver == "sgd" and given.learning_rate == "adaptive"
        stops = not (adapts and self._rate() > _LEAST_RATE)
        if not stops:
            progress.slowdowns, progress.stalled = progress.slowdowns + 1, 0
        if given.verbose:
            watched = "Validation score" if given.early_stopping else "Training loss"
            action = "Stopping." if stops else f"Setting learning rate to {self._rate():f}"
            print(
                f"{watched} did not improve more than tol={given.tol:f} for "
                f"{given.n_iter_no_change} consecutive epochs. {action}"
            )
        return stops
