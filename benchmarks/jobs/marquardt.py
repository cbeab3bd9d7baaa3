"""Levenberg-Marquardt beside the Python packages that have it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator

import bpnet
from benchmarks import curves
from benchmarks.cases import Case
from benchmarks.peers import MODULES, installed
from benchmarks.results import OURS, Result

Fit = Callable[[Case, Callable[[float], bool]], None]
# 300 to 3,000 parameters, with the rows that each is fitted to.
PROBLEMS = {"8-30-1": 2000, "10-25-25-2": 2000, "20-45-45-1": 4000}
EPOCHS = 8
GOAL = 1e-6
MOST_SECONDS = 30


def marquardt(case: Case, stop: Callable[[float], bool]) -> None:
    teacher = bpnet.LevenbergMarquardtLearning(curves.network(case))
    # An epoch reports the error before its step, so a goal shows one epoch late.
    while not stop(teacher.run_epoch(case.inputs, case.targets) / case.rows):
        pass


def record(fit: Fit, case: Case) -> tuple[list[float], list[float]]:
    """Return the milliseconds and the error after each epoch, up to the goal or a time-out."""
    fit(case, lambda error: True)  # warm up
    times: list[float] = []
    errors: list[float] = []

    def stop(error: float) -> bool:
        times.append(1e3 * (time.perf_counter() - start))
        errors.append(error)
        return len(errors) >= EPOCHS and (min(errors) <= GOAL or times[-1] > 1e3 * MOST_SECONDS)

    start = time.perf_counter()
    fit(case, stop)
    return times, errors


def levenberg_marquardt(shapes: list[str]) -> Iterator[Result]:
    """Levenberg-Marquardt, ms: an epoch, and to a mean loss of 1e-6 (inf: not within 30 s)."""
    for shape, rows in PROBLEMS.items():
        case = Case(shape, fixed_rows=rows)
        fits: dict[str, Fit] = {OURS: marquardt}
        for name in MODULES:
            peer = installed(name)
            if hasattr(peer, "marquardt") and case.weights < getattr(
                peer, "MOST_WEIGHTS", math.inf
            ):
                fits[name] = vars(peer)["marquardt"]
        epoch, to_goal = {}, {}
        for name, fit in fits.items():
            times, errors = record(fit, case)
            if not errors[-1] < errors[0]:
                raise SystemExit(f"{name} does not learn on {shape}")
            epoch[name] = times[:EPOCHS][-1] / len(times[:EPOCHS])
            reached = (t for t, error in zip(times, errors, strict=True) if error <= GOAL)
            to_goal[name] = next(reached, math.inf)
        label = f"{shape}, {rows} rows"
        yield Result(f"{label}, an epoch", epoch, 2)
        yield Result(f"{label}, to the goal", to_goal, 2)
