"""Several runs from different weights, of which only the best is kept."""

from __future__ import annotations

import copy
import math
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from bpnet._basics.errors import DivergenceError
from bpnet._basics.threads import Team, threads_for_call
from bpnet._learners.handle import Handle
from bpnet._learners.protocol import Learner
from bpnet._training.history import History
from bpnet._training.jobs import run_jobs
from bpnet._training.progress import with_progress
from bpnet._training.run import Plan, Run

# Rows × parameters of an epoch, under which threads would mostly queue for the GIL.
_WORK_FOR_THREADS = 1 << 19


class Outcome(NamedTuple):
    """How a run ended. One that was cut short has still left a whole model."""

    diverged: bool
    score: float
    number: int
    history: History
    error: BaseException | None

    @property
    def rank(self) -> tuple[bool, float, int]:
        return self.diverged, self.score, self.number


def _restart(plan: Plan, learner: Learner, rng: np.random.Generator, number: int) -> Outcome:
    learner, rng = copy.deepcopy((learner, rng))
    run, error = Run(plan, Handle(learner)), None
    try:
        if number > 0:
            run.handle.restart(rng)
        run.go(rng)
    except BaseException as raised:
        error = raised
    diverged = isinstance(error, DivergenceError)
    if error is not None and diverged:
        error.__traceback__ = None  # it would keep the run's snapshots alive
    # Without validation, the weights from just before a divergence are worth nothing.
    score = math.inf if diverged and plan.validation is None else run.score
    return Outcome(diverged, score, number, run.history, error)


class _Contest:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.best: Outcome | None = None

    def enter(self, outcome: Outcome) -> BaseException | None:
        if outcome.score < math.inf or not outcome.error or outcome.diverged:
            self.best = min(filter(None, (self.best, outcome)), key=lambda each: each.rank)
        return outcome.error

    def adopt_best(self) -> None:
        if self.best is not None and (self.best.score < math.inf or not self.best.error):
            self._handle.adopt(Handle(self.best.history.learner))


def best_of(
    restarts: int,
    plan: Plan,
    handle: Handle,
    rng: np.random.Generator,
    executor: Executor | None,
    progress: bool | None,
) -> History:
    work = plan.training.rows * handle.state.layout.count
    threads = min(threads_for_call(), restarts)
    if executor is None and plan.callback is None and threads > 1 and work > _WORK_FOR_THREADS:
        with ThreadPoolExecutor(threads, "bpnet restart") as pool:
            return best_of(restarts, plan, handle, rng, pool, progress)
    # The first run draws what it would have drawn alone, so restarts never do worse.
    seeds = copy.deepcopy(rng).integers(1 << 63, size=restarts - 1)
    streams = [copy.deepcopy(rng), *map(np.random.default_rng, seeds)]
    rng.integers(1 << 63)  # a generator of the caller's must move on
    jobs = [partial(_restart, plan, handle.learner, each, i) for i, each in enumerate(streams)]
    contest = _Contest(handle)
    errors = run_jobs(jobs, executor, Team(threads if executor else 1), contest.enter)
    try:
        for error in with_progress(errors, restarts, "run", progress):
            # An unlucky start is what restarts are for. Anything else ends them all.
            if error is not None and not isinstance(error, DivergenceError):
                raise error
        contest.adopt_best()
    except BaseException:
        errors.close()
        contest.adopt_best()
        raise
    assert contest.best is not None
    if contest.best.error is not None:
        raise contest.best.error
    contest.best.history.learner = handle.learner
    return contest.best.history
