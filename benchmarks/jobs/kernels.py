"""Epochs and forward passes on made-up data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import bpnet
import bpnet.reference
from benchmarks import ours
from benchmarks.cases import AWKWARD, STANDARD, Case
from benchmarks.peers import entrants, python_rows
from benchmarks.results import LEVEL, OURS, Result
from benchmarks.timing import Contestant, check_learning, matmul_rate, race, reading_time, repeated

DTYPES = ("float64", "float32")
ONE_ROW_TARGETS = dict(zip(STANDARD, (18, 15, 7, 2), strict=False))


def race_learning(case: Case, **extra: Contestant) -> dict[str, float]:
    contestants = {
        name: ours.learning(case, ours.teacher(case, kernel=kernel))
        for name, kernel in ours.KERNELS.items()
    }
    contestants |= extra | entrants("learning", case)
    check_learning(case, contestants)
    return race(contestants)


def per_sample(shapes: list[str]) -> Iterator[Result]:
    """Per-sample learning: `BackPropagationLearning.run_epoch`, µs a sample."""
    for shape, momentum in product(shapes or ["2-2-1", *STANDARD, *AWKWARD], (0.0, 0.5)):
        case = Case(shape, rule="aforge", momentum=momentum)
        plain = ours.teacher(case)
        plain._form = "plain"
        rows = case.rows if case.weights < 10**5 else python_rows(case)
        times = race_learning(case, **{f"{OURS} plain steps": ours.learning(case, plain, rows)})
        target = 3 if case.weights / (len(case.sizes) - 1) > 100 else LEVEL
        # Above the first layer, each sample needs the weights going forward and coming back.
        upper = case.weights - case.sizes[0] * case.sizes[1]
        memory = 2 * reading_time(upper, case.dtype) if upper else 0
        yield Result(str(case), times, target, memory=memory)


def single_run(shapes: list[str]) -> Iterator[Result]:
    """One `BackPropagationLearning.run` call from Python, µs."""
    for shape in shapes or STANDARD[:4]:
        case = Case(shape, rule="aforge", momentum=0.5, fixed_rows=1)
        sample = case.inputs[0], case.targets[0]
        libraries = {OURS: bpnet, "NumPy": bpnet.reference}
        calls = {
            name: repeated(ours.teacher(case, library).run, 20, *sample)
            for name, library in libraries.items()
        }
        yield Result(str(case), race(calls), 20 if shape == "21-10-3" else 2)


def batch_cases(shapes: list[str]) -> Iterator[Case]:
    if shapes:  # each gets settings of its own, from batches of one row to all of them
        for shape, dtype in product(shapes, DTYPES):
            rng = np.random.default_rng([*Case(shape).sizes, len(dtype), dtype == "float32"])
            batch, rule = int(4097 ** rng.random()), str(rng.choice(["momentum", "adam"]))
            yield Case(shape, dtype, rng.random() < 0.5, rule, batch=batch)
        return
    for dtype, shape, batch in product(DTYPES, [*STANDARD, "10-1000-1"], (32, 256)):
        yield Case(shape, dtype, False, "momentum", batch=batch)
    for dtype, shape, batch in product(DTYPES, ["30-100-1", *STANDARD[1::2]], (32, 256)):
        yield Case(shape, dtype, True, "adam", batch=batch)


def mini_batch(shapes: list[str]) -> Iterator[Result]:
    """Mini-batch learning: `run_epoch` of gradient descent and Adam, µs a sample."""
    for case in batch_cases(shapes):
        times = race_learning(case)
        # A step goes over the weights twice, and once over each array that the optimiser keeps.
        arrays = 3 if case.rule == "adam" else 2
        memory = reading_time(arrays * case.weights, case.dtype) * (1 + 1 / arrays) / case.batch
        memory += reading_time(case.inputs.size, case.dtype) / case.rows
        yield Result(str(case), times, 2, case.operations / matmul_rate(case.dtype), memory)


def rprop(shapes: list[str]) -> Iterator[Result]:
    """An RPROP epoch, µs a sample. The target is against FANN."""
    for shape in shapes or STANDARD[:4]:
        case = Case(shape, rule="rprop")
        case = replace(case, batch=case.rows)
        times = race_learning(case)
        kept = {name: time for name, time in times.items() if name in (*ours.KERNELS, "FANN")}
        others = ", ".join(f"{name} {times[name]:.3g}" for name in times if name not in kept)
        yield Result(str(case), kept, 5, note=others)


def check_agreement(case: Case, contestants: dict[str, Contestant]) -> None:
    expected = np.ravel(contestants[OURS].run())  # type: ignore[call-overload]
    for name, contestant in contestants.items():
        if not np.allclose(np.ravel(contestant.run()), expected, atol=1e-4):  # type: ignore[call-overload]
            raise SystemExit(f"{name} computes something else on {case}")


def race_computing(job: str, case: Case, x: object) -> dict[str, Contestant]:
    contestants = {
        name: Contestant(partial(ours.network(case, kernel=kernel).compute, x), case.rows)
        for name, kernel in ours.KERNELS.items()
    }
    contestants |= entrants(job, case)
    check_agreement(case, contestants)
    return contestants


def compute_matrix(shapes: list[str]) -> Iterator[Result]:
    """`compute` on a matrix, µs a row."""
    cases = [Case(s, d) for d, s in product(DTYPES, shapes or [*STANDARD, "10-1000-1", "1000-1"])]
    if not shapes:
        cases += [Case(s, d, classify=True) for d, s in product(DTYPES, STANDARD[1::2])]
    for case in cases:
        times = race(race_computing("computing", case, case.inputs))
        memory = reading_time(case.inputs.size, case.dtype) / case.rows
        # In float32 ONNX Runtime is itself near the hardware's limit.
        target = 2 if case.dtype == "float64" else LEVEL
        yield Result(str(case), times, target, case.operations / matmul_rate(case.dtype), memory)


def compute_row(shapes: list[str]) -> Iterator[Result]:
    """`compute` on one row from Python, µs."""
    for shape in shapes or STANDARD[:4]:
        case = Case(shape, fixed_rows=1)
        calls = race_computing("one_row", case, case.inputs[0])
        times = race({name: repeated(call.run, 100) for name, call in calls.items()})
        memory = reading_time(case.weights, case.dtype)
        yield Result(str(case), times, ONE_ROW_TARGETS.get(shape, 2), memory=memory)


def on_threads(contestant: Contestant, threads: int) -> Contestant:
    def run() -> None:
        bpnet.set_threads(threads)
        contestant.run()

    return contestant._replace(run=run)


def two_threads(shapes: list[str]) -> Iterator[Result]:
    """Two threads against one, µs a sample."""
    for shape, batch in product(shapes or STANDARD, (32, 256, 0)):
        case = Case(shape, rule="momentum", batch=batch) if batch else Case(shape)
        if batch:
            contestant = ours.learning(case, ours.teacher(case))
        else:
            contestant = Contestant(partial(ours.network(case).compute, case.inputs), case.rows)
        times = race({OURS: on_threads(contestant, 2), "one thread": on_threads(contestant, 1)})
        target = 1.7 if (shape, batch) == (STANDARD[-1], 256) else 0.97
        yield Result(str(case) if batch else f"{case}, compute", times, target)
