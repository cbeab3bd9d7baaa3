"""`train`: its arguments, checked once."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bpnet._arrays import Sparse, as_matrix
from bpnet._learners.base import Learner, Teacher, check_learner, objective_of
from bpnet._samples import as_samples, check_names
from bpnet._settings import count, flag, number
from bpnet._training.history import History
from bpnet._training.holdout import hold_out
from bpnet._training.run import Schedule
from bpnet._types import Data, Seed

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
        a time series needs. The weights of the best epoch on them are restored at the end.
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
    network, rng = check_learner(learner).network, np.random.default_rng(seed)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, got {callback!r}")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, got {executor!r}")
    if progress is not None:
        progress = flag("progress", progress)
    restarts = count("restarts", restarts)

    names = check_names(network, inputs)
    data: Data = as_matrix("inputs", inputs), as_matrix("targets", targets)
    samples = as_samples(network, data[0], data[1], sample_weight)._replace(names=names)
    training, held = hold_out(network, samples, validation, rng)
    if held is not None:
        held.check(network, objective_of(learner))
    if not isinstance(learner, Teacher):  # it may check nothing, and knows only SciPy's matrices
        training.check(network, objective_of(learner))
        data = tuple(each.compressed if isinstance(each, Sparse) else each for each in data)
    schedule = Schedule(
        data,
        training,
        held,
        epochs=count("epochs", epochs),
        target_error=None if target_error is None else number("target_error", target_error),
        patience=count("patience", patience),
        shuffle=flag("shuffle", shuffle),
        callback=callback,
    )
    if restarts == 1 and executor is None:
        history = schedule.run(learner, rng, progress)
    else:
        from bpnet._training.restarts import best_of

        history = best_of(restarts, schedule, learner, rng, executor, progress)
    if target_error is not None and history.stop_reason != "target_error":
        warnings.warn(
            f"target_error={target_error:g} was not reached: the error is {history.errors[-1]:.3g} "
            f"after {len(history.errors)} epochs (stopped by {history.stop_reason})",
            stacklevel=2,
        )
    return history
