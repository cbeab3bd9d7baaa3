"""`train`: its arguments, checked once."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np

from bpnet._basics.settings import count, flag, number
from bpnet._basics.types import Data, Seed
from bpnet._data.arrays import as_matrix, as_plain_matrix
from bpnet._data.names import table_names
from bpnet._data.row_major import as_row_major, copy_pays
from bpnet._data.samples import as_samples, target_names
from bpnet._learners.handle import Handle
from bpnet._learners.protocol import Learner
from bpnet._training.auto_scaling import Scaler, check_scale
from bpnet._training.history import History
from bpnet._training.holdout import hold_out
from bpnet._training.run import Plan, Run
from bpnet._training.schedule import as_factor
from bpnet._training.start import Start
from bpnet._training.validation import checked_weight

if TYPE_CHECKING:
    from concurrent.futures import Executor

_FIXED_SEED = 0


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
    scale: bool | Literal["auto"] = "auto",
    schedule: Literal["cosine"] | Callable[[float], float] | None = None,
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
        Stop once the network's mean loss on a training row is this low. Not getting there gives
        a warning. If `train` scaled the targets, this is still in your own units.
    validation : float, or tuple (inputs, targets[, weights]), optional
        The fraction of rows to hold out, stratified for classes; or rows of your own, which
        a time series needs. However the run ends, it leaves the weights that did best on
        them, which may be those that it started from.
    patience : int, default 20
        With validation, stop after this many epochs without a gain.
    shuffle : bool, default True
        Go through the rows in a new order each epoch. The data is not copied, except that a
        column-major table in memory, such as a DataFrame, may get one row-major copy.
    scale : "auto", True or False, default "auto"
        True calls ``fit_scaling`` on the training rows, and False never does. "auto" acts only
        on weights that are fresh from the initializer. It scales the inputs, and the targets of
        an identity output, if they have no scaling yet, are dense, and either some column's
        root mean square is over 10 or every column's is under 0.01.
    schedule : "cosine" or callable, optional
        Before each epoch, maps the fraction of `epochs` that is done to a factor on the learning
        rate. "cosine" falls from 1 towards 0. The learner has its own rate back afterwards.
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
        Decides the validation rows, the shuffles, the fresh draws, and the dropout of a learner
        that has no seed of its own. With no seed, every call holds out the same rows.

    Returns
    -------
    History

    Warns
    -----
    UserWarning
        If `target_error` is missed, or the network ends no better than a constant prediction.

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
    epochs, shuffle = count("epochs", epochs), flag("shuffle", shuffle)

    schema, objective = handle.state.schema, handle.objective()
    names = table_names(schema.input_names, inputs), target_names(schema, targets)
    read = as_row_major if copy_pays(shuffle and not handle.full_batch, epochs) else as_matrix
    read = read if handle.is_built_in else as_plain_matrix
    matrix = read("inputs", inputs)
    data = matrix, matrix if targets is inputs else read("targets", targets)
    samples = as_samples(schema, objective, *data, sample_weight)
    samples = samples._replace(input_names=names[0], output_names=names[1])
    # Training again must not validate on rows that the network has already learned.
    split_seed = _FIXED_SEED if seed is None else rng
    training, held = hold_out(schema, objective, samples, validation, split_seed)
    plan = Plan(
        data,
        training,
        checked_weight("training", training),
        held,
        epochs=epochs,
        target_error=None if target_error is None else number("target_error", target_error),
        patience=count("patience", patience),
        shuffle=shuffle,
        callback=callback,
        schedule=as_factor(schedule),
    )
    start = Start(handle, Scaler(check_scale(scale), training, (inputs, targets)))
    try:
        start.prepare(plan, None if seed is None else rng)
        run = Run(plan, handle)
        if restarts == 1 and executor is None:
            run.go(rng, progress)
        else:
            from bpnet._training.restarts import best_of

            run.history = best_of(restarts, plan, handle, rng, executor, progress)
    except BaseException:
        start.undo_if_nothing_was_learned()
        raise
    if complaint := run.complaint():
        warnings.warn(complaint, stacklevel=2)
    return run.history
