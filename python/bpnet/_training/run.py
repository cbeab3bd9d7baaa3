"""One run of `train`: its stopping policy, and the history that it writes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpnet._basics.types import Data
from bpnet._data.samples import Samples
from bpnet._learners.handle import Handle
from bpnet._training.history import History, StopReason
from bpnet._training.loop import run_epochs
from bpnet._training.validation import Validation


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


class Run:
    """Trains one learner from the weights that its network has."""

    def __init__(self, plan: Plan, handle: Handle) -> None:
        self.plan, self.handle = plan, handle
        self.history = History(handle.learner)
        self.validation = plan.validation and Validation(handle, plan.validation)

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
        pass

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
        if self.validation is not None:
            self.validation.restore_best()

    def _reason_to_stop(self, epoch: int) -> StopReason | None:
        plan, history = self.plan, self.history
        asked = plan.callback is not None and plan.callback(history)
        if plan.target_error is not None and history.errors[-1] <= plan.target_error:
            return "target_error"
        if asked:
            return "callback"
        best = -1 if history.best_epoch is None else history.best_epoch
        if self.validation is not None and epoch - best >= plan.patience:
            return "patience"
        return "epochs" if epoch + 1 == plan.epochs else None
