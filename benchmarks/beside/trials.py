"""Our own contestant in each case of the jobs that every release can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import bpnet.sklearn
from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.jobs import computing, estimators, files, learning, limits, marquardt
from benchmarks.timing import Contestant, best_time, seconds

# Takes one turn, and returns µs for a unit.
Trial = Callable[[], float]
Trials = Iterator[tuple[str, Trial]]
# The first call counts if it takes this long, since warming up is then a small part of it.
LONG_SECONDS = 0.1


def afresh(enter: Callable[[], Contestant]) -> float:
    """Build the contestant anew for each turn, so that no one placing in memory decides."""
    contestant = enter()
    first = seconds(contestant.run)
    return 1e6 * first / contestant.units if first > LONG_SECONDS else best_time(contestant)


def of_cases(
    cases: Callable[[list[str]], Iterable[Case]], enter: Callable[[Case], Contestant]
) -> Callable[[list[str]], Trials]:
    return lambda shapes: (
        (str(case), partial(afresh, partial(enter, case))) for case in cases(shapes)
    )


def of_estimators(
    cases: Callable[[], Iterable[tuple[str, float, estimators.Entry]]],
) -> Callable[[list[str]], Trials]:
    def trials(shapes: list[str]) -> Trials:
        for label, _, enter in cases():
            yield label, partial(best_time, enter(bpnet.sklearn))

    return trials


def importing(shapes: list[str]) -> Trials:
    yield "import bpnet, after NumPy", lambda: 1e3 * limits.import_milliseconds()


TRIALS: dict[str, Callable[[list[str]], Trials]] = {
    "per_sample": of_cases(learning.per_sample_cases, ours.learning),
    "single_run": of_cases(learning.single_run_cases, learning.running),
    "mini_batch": of_cases(learning.batch_cases, ours.learning),
    "train": of_cases(
        learning.drawn_batch_cases, partial(ours.training, epochs=learning.TRAIN_EPOCHS)
    ),
    "rprop": of_cases(learning.rprop_cases, ours.learning),
    "levenberg_marquardt": of_cases(lambda shapes: marquardt.cases(), marquardt.first_epoch),
    "compute_row": of_cases(
        computing.row_cases, lambda case: computing.many_times(ours.one_row(case))
    ),
    "compute_matrix": of_cases(computing.matrix_cases, ours.computing),
    "estimator_fit": of_estimators(estimators.fit_cases),
    "estimator_row": of_estimators(estimators.row_cases),
    "estimator_matrix": of_estimators(estimators.matrix_cases),
    "files": of_cases(files.cases, files.model_file),
    "limits": importing,
}
