"""One run of epochs, from the weights that a learner's network has."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from bpnet._errors import diverged
from bpnet._learners.base import Learner, objective_of
from bpnet._samples import Samples
from bpnet._training.history import History, StopReason
from bpnet._types import Data

T = TypeVar("T")
# A run that is over sooner than this needs no progress bar, nor tqdm's import.
_SECONDS_BEFORE_BAR = 2.0


def with_progress(items: Iterable[T], total: int, unit: str, progress: bool | None) -> Iterator[T]:
    remaining, done = iter(items), 0
    if not progress:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        due = time.monotonic() + _SECONDS_BEFORE_BAR if progress is None and watched else math.inf
        for item in remaining:
            yield item
            done += 1
            if time.monotonic() > due:
                break
        else:
            return
    from tqdm.auto import tqdm

    with tqdm(total=total, initial=done, unit=unit) as bar:
        for item in remaining:
            try:
                yield item
            finally:  # the last item counts too, though its loop ends by a break
                bar.update()


def total_weight(name: str, samples: Samples) -> float:
    if samples.weights is None:
        return samples.rows
    total = float(samples.weights[samples.row_numbers()].sum())
    if total == 0:
        raise ValueError(f"every {name} row has a sample weight of zero")
    return total


class Schedule:
    """The data and the stopping rules, which all of a training's restarts share."""

    def __init__(
        self,
        data: tuple[Data, Data],
        training: Samples,
        validation: Samples | None,
        *,
        epochs: int,
        target_error: float | None,
        patience: int,
        shuffle: bool,
        callback: Callable[[History], object] | None,
    ) -> None:
        self.data, self.training, self.validation = data, training, validation
        self.epochs, self.target_error, self.patience = epochs, target_error, patience
        self.shuffle, self.callback = shuffle, callback
        self.training_weight = total_weight("training", training)
        self.validation_weight = total_weight("validation", validation) if validation else 0
        self.cancelled = False

    def run(self, learner: Learner, rng: np.random.Generator, progress: bool | None) -> History:
        network, history = learner.network, History(learner)
        (inputs, targets), weights, order = self.data, self.training.weights, self.training.order
        # A full-batch rule sums over all the rows, so their order only slows the reading.
        shuffles = self.shuffle and not getattr(learner, "_full_batch", False)
        if shuffles:
            order = self.training.row_numbers().copy()
        watched = history.errors if self.validation is None else history.validation_errors
        best_parameters = None
        for epoch in with_progress(range(self.epochs), self.epochs, "epoch", progress):
            if shuffles:
                rng.shuffle(order)  # type: ignore[arg-type]
            error = learner.run_epoch(inputs, targets, sample_weight=weights, order=order)
            if not math.isfinite(error):  # a user's own learner may not have noticed
                raise diverged()
            history.errors.append(float(error) / self.training_weight)
            if epoch == 0:
                network._input_names = network.input_names or self.training.names
            if self.validation is not None:
                error = network._error(self.validation, objective_of(learner))
                watched.append(error / self.validation_weight if error == error else math.inf)
            if epoch == 0 or watched[-1] < watched[history.best_epoch]:
                history.best_epoch = epoch
                if self.validation is not None:
                    best_parameters = network._parameters.copy()
            history.stop_reason = self._reason_to_stop(history, epoch)
            if history.stop_reason or self.cancelled:
                break
        if best_parameters is not None:
            network._parameters[...] = best_parameters
        return history

    def _reason_to_stop(self, history: History, epoch: int) -> StopReason | None:
        asked = self.callback is not None and self.callback(history)
        if self.target_error is not None and history.errors[-1] <= self.target_error:
            return "target_error"
        if asked:
            return "callback"
        if self.validation is not None and epoch - history.best_epoch >= self.patience:
            return "patience"
        return "epochs" if epoch + 1 == self.epochs else None
