"""What a second thread gains."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from benchmarks import ours
from benchmarks.cases import STANDARD, Case
from benchmarks.results import NO_SLOWER, OURS, Result
from benchmarks.timing import race

ONE_THREAD = f"{OURS} on one thread"


def two_threads(shapes: list[str]) -> Iterator[Result]:
    """Two threads against one, µs a sample. There is no peer."""
    for shape, batch in product(shapes or STANDARD, (32, 256, 0)):
        case = Case(shape, rule="momentum", batch=batch) if batch else Case(shape)
        work = ours.learning(case) if batch else ours.computing(case)
        times = race({OURS: ours.on_threads(work, 2), ONE_THREAD: ours.on_threads(work, 1)})
        target = 1.7 if (shape, batch) == (STANDARD[-1], 256) else NO_SLOWER
        yield Result(str(case) if batch else f"{case}, compute", times, {ONE_THREAD: target})
