"""Timing contestants side by side, and the machine's own limits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.cases import Array, Case

ROUNDS = 5
# A contestant repeats its call for this long in each round, and its best call counts.
ROUND_SECONDS = 0.03
# One that is this many times slower than the leader is timed in two rounds only.
FAR_BEHIND = 15


class Contestant(NamedTuple):
    run: Callable[[], object]
    units: int = 1  # the samples or calls in one run
    outputs: Callable[[], Array] | None = None  # for the case's first rows


def repeated(call: Callable[..., object], times: int, *arguments: object) -> Contestant:
    """Time a call that is too short to time alone. The loop's own cost is included."""

    def run() -> None:
        for _ in range(times):
            call(*arguments)

    return Contestant(run, times)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(contestants: Mapping[str, Contestant], rounds: int = ROUNDS) -> dict[str, float]:
    """Return each one's best µs for a sample. They take turns, so that noise hits all alike."""
    best = dict.fromkeys(contestants, math.inf)
    for turn in range(rounds):
        for name, contestant in contestants.items():
            if turn >= 2 and best[name] > FAR_BEHIND * min(best.values()):
                continue
            deadline = time.perf_counter() + ROUND_SECONDS
            while True:
                best[name] = min(best[name], 1e6 * seconds(contestant.run) / contestant.units)
                if time.perf_counter() > deadline:
                    break
    return best


def check_learning(case: Case, contestants: Mapping[str, Contestant]) -> None:
    """Warm each contestant up, and stop unless its error falls."""
    for name, contestant in contestants.items():
        assert contestant.outputs is not None
        before = case.error(contestant.outputs())
        for _ in range(30):
            contestant.run()
            if case.error(contestant.outputs()) < before:
                break
        else:
            raise SystemExit(f"{name} does not learn on {case}, so its time would mean nothing")


@cache
def matmul_rate(dtype: str) -> float:
    """Operations a µs in a 1024³ ``np.matmul``."""
    matrix = np.ones((1024, 1024), dtype)
    other = matrix.copy()
    return 2 * 1024**3 / race({"matmul": Contestant(lambda: matrix @ other)})["matmul"]


def reading_time(values: int, dtype: str) -> float:
    """The µs in which BLAS reads this many values once, from whichever cache holds them."""
    matrix = np.ones((math.ceil(values / 1000), 1000), dtype)
    vector = matrix[0].copy()
    corner, one = matrix[:2, :2].copy(), vector[:2]
    calls = {"read": lambda: matrix @ vector, "call": lambda: corner @ one}
    times = race({name: Contestant(call) for name, call in calls.items()}, 2)
    return max(0.0, times["read"] - times["call"]) * values / matrix.size
