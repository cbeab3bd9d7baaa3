"""One run of `train`: its stopping policy, and the history that it writes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpnet._basics.types import Data
from bpnet._data.samples import Samples
from bpnet._learners.handle import Handle
from bpnet._training.assessment import Target, failure_to_learn
from bpnet._training.history import History, StopReason
from bpnet._training.loop import run_epochs
from bpnet._training.schedule import Factor, Schedule
from bpnet._training.validation import Validation

_FEW_EPOCHS = 20


class Plan(NamedTuple):
    """The data and the options, which all of a training's runs share."""

    data: tuple[Data, Data]  # the inputs and targets, as a user's own learner gets them
    training: Samples
    training_weight: float
    validation: Samples | None
    epochs: int
    target_error: float | None
    patience: int
    shuffle: bool
    callback: Callable[[History], object] | None
    schedule: Factor | None


class Run:
    """Trains one learner from the weights that its network has."""

    def __init__(self, plan: Plan, handle: Handle) -> None:
        self.plan, self.handle = plan, handle
        self.history = History(handle.learner, plan.validation and plan.validation.order)
        self.validation = plan.validation and Validation(handle, plan.validation)
        self.schedule = None if plan.schedule is None else Schedule(plan.schedule, handle)
        self.target = None
        if plan.target_error is not None:
            self.target = Target(plan.target_error, handle, plan.training)

    def go(self, rng: np.random.Generator, progress: bool | None = False) -> None:
        plan, handle = self.plan, self.handle
        learn = handle.epoch_on(*plan.data, plan.training)
        if self.validation is not None:
            self.validation.offer(self.validation.error(), None)
        # A full-batch rule sums over all the rows, so their order only slows the reading.
        shuffle = rng.shuffle if plan.shuffle and not handle.full_batch else None
        run_epochs(learn, plan.training, self, plan.epochs, shuffle, progress)

    @property
    def score(self) -> float:
        """What runs are compared by: the error of the weights that this one leaves."""
        if self.validation is not None:
            return self.validation.best.score
        return self.history.errors[-1] if self.history.errors else math.inf

    def before_epoch(self, epoch: int) -> None:
        if self.schedule is not None:
            self.schedule.advance(epoch / self.plan.epochs)

    def after_epoch(self, error: float) -> bool:
        history, validation, errors = self.history, self.validation, self.history.errors
        epoch = len(errors)
        errors.append(error / self.plan.training_weight)
        if validation is not None:
            history.validation_errors.append(validation.error())
            validation.offer(history.validation_errors[-1], epoch)
            history.best_epoch = validation.best.epoch
        elif history.best_epoch is None or errors[-1] < errors[history.best_epoch]:
            history.best_epoch = epoch
        history.stop_reason = self._reason_to_stop(epoch)
        return history.stop_reason is not None

    def finish(self) -> None:
        if self.schedule is not None:
            self.schedule.finish()
        if self.validation is not None:
            self.validation.restore_best()

    def _reason_to_stop(self, epoch: int) -> StopReason | None:
        plan, history = self.plan, self.history
        asked = plan.callback is not None and plan.callback(history)
        if self._has_met_target(epoch):
            return "target_error"
        if asked:
            return "callback"
        if getattr(self.handle.learner, "converged", False) is True:
            return "converged"
        best = -1 if history.best_epoch is None else history.best_epoch
        if self.validation is not None and epoch - best >= plan.patience:
            return "patience"
        return "epochs" if epoch + 1 == plan.epochs else None

    def _has_met_target(self, epoch: int) -> bool:
        """Confirm it on the weights that stopping now would return."""
        target, history = self.target, self.history
        if target is None or not target.may_be_met(history.errors[-1]):
            return False
        if self.validation is not None and history.best_epoch != epoch:
            return False
        return not self.handle.knows_loss or target.is_met()

    def complaint(self) -> str | None:
        """What the user should be warned of, once the run has ended."""
        history, errors = self.history, self.history.errors
        if history.stop_reason == "target_error":
            return None
        complaints = []
        if self.target is not None:
            error = self.target.present_error() if self.handle.knows_loss else errors[-1]
            if not error <= self.target.error:
                complaints.append(
                    f"target_error={self.target.error:g} was not reached: the error is {error:.3g} "
                    f"after {len(errors)} epochs (stopped by {history.stop_reason})"
                )
        if cause := self._failure_to_learn():
            complaints.append(f"training ended no better than a constant prediction: {cause}")
        return "; and ".join(complaints) or None

    def _failure_to_learn(self) -> str | None:
        errors, reason = self.history.errors, self.history.stop_reason
        # A few epochs may be only the start of a longer training, unless the network is stuck.
        is_brief = reason == "callback" or (reason == "epochs" and len(errors) < _FEW_EPOCHS)
        if is_brief and not (len(errors) > 1 and math.isclose(errors[0], errors[-1], rel_tol=1e-4)):
            return None
        return failure_to_learn(self.handle, self.plan.training, errors, only_if_stuck=is_brief)
