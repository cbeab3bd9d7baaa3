"""Several runs from different weights, of which the best is kept."""

from __future__ import annotations

import copy
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from bpnet._config import get_threads
from bpnet._errors import DivergenceError
from bpnet._learners.base import Learner, Teacher
from bpnet._training.history import History
from bpnet._training.run import Schedule, with_progress

# Rows × parameters of an epoch, under which threads would mostly queue for the GIL.
_WORK_FOR_THREADS = 1 << 19


def _restart(
    schedule: Schedule, learner: Learner, rng: np.random.Generator, fresh: bool
) -> History | DivergenceError:
    learner, rng = copy.deepcopy((learner, rng))
    if fresh:
        learner.network.randomize(seed=rng)
        if isinstance(learner, Teacher):
            learner._reset()
    try:
        return schedule.run(learner, rng, progress=False)
    except DivergenceError as error:  # an unlucky start is what restarts are for
        return error


def _score(result: History | DivergenceError) -> tuple[bool, float]:
    if not isinstance(result, History):
        return True, 0
    validated = result.validation_errors
    return False, validated[result.best_epoch] if validated else result.errors[-1]


def _adopt(learner: Any, winner: Any) -> None:
    """Copy what the winner learned into the caller's own objects, whose views stay live."""
    if isinstance(learner, Teacher):
        learner._set_state(winner._get_state())
        if learner._subject is not learner.network:
            _adopt(learner._subject, winner._subject)
    originals = {id(winner): learner, id(winner.network): learner.network}
    if hasattr(winner, "__dict__"):
        vars(learner).update(copy.deepcopy(vars(winner), originals))


def best_of(
    restarts: int,
    schedule: Schedule,
    learner: Learner,
    rng: np.random.Generator,
    executor: Executor | None,
    progress: bool | None,
) -> History:
    work = schedule.training.rows * learner.network._layout.count
    threads = min(get_threads(), restarts)
    if executor is None and schedule.callback is None and threads > 1 and work > _WORK_FOR_THREADS:
        with ThreadPoolExecutor(threads) as pool:
            return best_of(restarts, schedule, learner, rng, pool, progress)
    # The first run draws what it would have drawn alone, so restarts never do worse.
    seeds = copy.deepcopy(rng).integers(1 << 63, size=restarts - 1)
    streams = [rng, *map(np.random.default_rng, seeds)]
    jobs = [(schedule, learner, stream, stream is not rng) for stream in streams]
    futures = [executor.submit(_restart, *job) for job in jobs] if executor else []
    results = (f.result() for f in futures) if executor else (_restart(*job) for job in jobs)
    try:
        best = min(with_progress(results, restarts, "run", progress), key=_score)
    except BaseException:
        schedule.cancelled = True
        for future in futures:
            future.cancel()
        raise
    if not isinstance(best, History):
        raise best
    rng.integers(1 << 63)  # a generator of the caller's must move on
    learner.network.set_parameters(best.learner.network.get_parameters())
    learner.network._input_names = best.learner.network.input_names
    _adopt(learner, best.learner)
    best.learner = learner
    return best
