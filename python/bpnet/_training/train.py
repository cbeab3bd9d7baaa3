"""`train`: its arguments, checked once."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bpnet._basics.settings import count, flag, number
from bpnet._basics.types import Data, Seed
from bpnet._data.arrays import as_matrix
from bpnet._data.names import table_names
from bpnet._data.samples import as_samples, target_names
from bpnet._learners.handle import Handle
from bpnet._learners.protocol import Learner
from bpnet._training.history import History
from bpnet._training.holdout import hold_out
from bpnet._training.run import Plan, Run
from bpnet._training.validation import checked_weight

if TYPE_CHECKING:
    from concurrent.futures import Executor


def train(
    learner: Learner,
    inputs: Data,
    targets: Data,
    *,
    epochs: int = 1000,
    target_error: float | None = None,
    validation: float | tuple[Data, ...] | None = None,
    patience: int = 20,
    shuffle: bool = True,
    sample_weight: Data = None,
    restarts: int = 1,
    executor: Executor | None = None,
    callback: Callable[[History], object] | None = None,
    progress: bool | None = None,
    seed: Seed = None,
) -> History:
    """Run epochs until the error is low enough, stops falling, or `epochs` have passed.

    Parameters
    ----------
    learner : Learner
        Any object with ``network``, ``run`` and ``run_epoch``.
    inputs, targets, sample_weight
        As for ``run_epoch``.
    epochs : int, default 1000
    target_error : float, optional
        Stop once the mean loss of a sample is this low. Not getting there gives a warning.
    validation : float, or tuple (inputs, targets[, weights]), optional
        The fraction of rows to hold out, stratified for classes; or rows of your own, which
        a time series needs. However the run ends, it leaves the weights that did best on
        them, which may be those that it started from.
    patience : int, default 20
        With validation, stop after this many epochs without a gain.
    shuffle : bool, default True
        Go through the rows in a new order each epoch. The data is not copied.
    restarts : int, default 1
        Train from the present weights and from ``restarts - 1`` fresh draws, and keep the
        run with the lowest validation error, or else the lowest last error.
    executor : concurrent.futures.Executor, optional
        Where restarts run. By default they use threads when that is quicker.
    callback : callable, optional
        Called with the `History` after each epoch. A true result stops the run.
    progress : bool, optional
        Whether to show a bar. By default a long run has one on a terminal or in a notebook.
    seed : int or numpy.random.Generator, optional
        Decides the validation rows, the shuffles and the fresh draws.

    Examples
    --------
    >>> network = bpnet.ActivationNetwork(bpnet.SigmoidFunction(), 2, 4, 1, seed=0)
    >>> teacher = bpnet.BackPropagationLearning(network, learning_rate=1)
    >>> inputs = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> train(teacher, inputs, [0, 1, 1, 0], target_error=0.01, seed=0).stop_reason
    'target_error'
    """
    handle, rng = Handle(learner), np.random.default_rng(seed)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, got {callback!r}")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, got {executor!r}")
    if progress is not None:
        progress = flag("progress", progress)
    restarts = count("restarts", restarts)

    schema = handle.state.schema
    names = table_names(schema.input_names, inputs), target_names(schema, targets)
    data = as_matrix("inputs", inputs), as_matrix("targets", targets)
    samples = as_samples(schema, *data, sample_weight)
    samples = samples._replace(input_names=names[0], output_names=names[1])
    training, held = hold_out(schema, samples, validation, rng)
    if held is not None:
        held.check(schema, handle.objective())
    plan = Plan(
        data,
        training,
        checked_weight("training", training),
        held,
        epochs=count("epochs", epochs),
        target_error=None if target_error is None else number("target_error", target_error),
        patience=count("patience", patience),
        shuffle=flag("shuffle", shuffle),
        callback=callback,
    )
    if restarts == 1 and executor is None:
        run = Run(plan, handle)
        run.go(rng, progress)
        history = run.history
    else:
        from bpnet._training.restarts import best_of

        history = best_of(restarts, plan, handle, rng, executor, progress)
    if target_error is not None and history.stop_reason != "target_error":
        warnings.warn(
            f"target_error={target_error:g} was not reached: the error is {history.errors[-1]:.3g} "
            f"after {len(history.errors)} epochs (stopped by {history.stop_reason})",
            stacklevel=2,
        )
    return history
