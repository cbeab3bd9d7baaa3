"""The costs around the kernels: `train`, files, and the limits that the manual promises."""

from __future__ import annotations

import io
import os
import pickle
import signal
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import bpnet
from benchmarks import ours
from benchmarks.cases import STANDARD, Case
from benchmarks.jobs.kernels import batch_cases, on_threads
from benchmarks.peers import entrants, installed
from benchmarks.results import LEVEL, OURS, Result
from benchmarks.timing import Contestant, check_learning, race, repeated

LIMIT = "limit"


def training(case: Case, epochs: int = 1) -> Contestant:
    teacher, data = ours.teacher(case), (case.inputs, case.targets)
    run = partial(bpnet.train, teacher, *data, epochs=epochs, progress=False)
    return Contestant(run, epochs * case.rows, lambda: teacher.network.compute(data[0]))


def train(shapes: list[str]) -> Iterator[Result]:
    """`train`, which shuffles, beside peers that do not; µs a sample."""
    for index, case in enumerate(batch_cases(shapes or STANDARD)):
        if index % 4 in (1, 2):  # the dtypes take turns, since mini_batch has both
            continue
        contestants = {OURS: training(case, 3)} | entrants("learning", case)
        check_learning(case, contestants)
        yield Result(str(case), race(contestants, 3), LEVEL)


def round_trip(save: Callable[[Any], object], load: Callable[[Any], object]) -> Contestant:
    def run() -> None:
        save(file := io.BytesIO())
        file.seek(0)
        load(file)

    return Contestant(run)


def files(shapes: list[str]) -> Iterator[Result]:
    """Saving a model to memory and loading it, µs, beside other formats that hold no code."""
    for shape in shapes or STANDARD:
        case = Case(shape)
        network = ours.network(case)
        arrays = [part for layer in network.layers for part in (layer.weights, layer.thresholds)]
        contestants = {
            OURS: round_trip(network.save, bpnet.load),
            f"{OURS} pickle": round_trip(partial(pickle.dump, network), pickle.load),
            "NumPy": round_trip(
                lambda file, arrays=arrays: np.savez(file, *arrays),  # type: ignore[misc]
                lambda file: dict(np.load(file)),
            ),
        }
        if peer := installed("PyTorch"):
            contestants["PyTorch"] = round_trip(*peer.saving_and_loading(case))
        yield Result(shape, race(contestants, 3), LEVEL)


def import_milliseconds() -> float:
    code = (
        "import numpy, time; t = time.perf_counter(); import bpnet; print(time.perf_counter() - t)"
    )
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package's code is
    runs = (subprocess.check_output([sys.executable, "-c", code], env=cached) for _ in range(5))
    return 1e3 * min(map(float, runs))


def interrupt_milliseconds(call: Callable[[], object]) -> float:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    due = time.perf_counter() + 0.3
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        while True:
            call()
    except KeyboardInterrupt:
        return 1e3 * (time.perf_counter() - due)


def peak_bytes(call: Callable[[], object]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def within(label: str, measured: float, limit: float) -> Result:
    return Result(label, {OURS: measured, LIMIT: limit}, 1)


def slowdown(label: str, usual: Contestant, strained: Contestant, limit: float) -> Result:
    times = race({"usual": usual, "strained": strained})
    return within(label, times["strained"] / times["usual"], limit)


def limits(shapes: list[str]) -> Iterator[Result]:
    """Promises that are bounds and not ratios, each in its own unit."""
    yield within("import bpnet, after NumPy, ms", import_milliseconds(), 30)

    xor = Case("2-2-1", rule="aforge", momentum=0, fixed_rows=4)
    epochs = repeated(ours.teacher(xor).run_epoch, 2000, xor.inputs, xor.targets)
    times = race({"train": training(xor, 2000)._replace(units=2000), "run_epoch": epochs})
    yield within("train's own cost for an XOR epoch, µs", times["train"] - times["run_epoch"], 3)

    for rule, batch in (("aforge", 1), ("adam", 256)):
        wide = Case("20-2000-2000-3", rule=rule, momentum=0.5, batch=batch, fixed_rows=20_000)
        delay = interrupt_milliseconds(ours.learning(wide, ours.teacher(wide)).run)
        yield within(f"Ctrl-C, {wide}, ms", delay, 200)

    case = Case("784-512-256-10", rule="momentum", batch=256)
    epoch = ours.learning(case, ours.teacher(case))
    threads = 4 * len(os.sched_getaffinity(0))
    label = f"time on {threads} threads and two cores, over that on one thread"
    yield slowdown(label, on_threads(epoch, 1), on_threads(epoch, threads), 1.2)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        label = "time on two threads beside a busy process, over that on one"
        try:
            yield slowdown(label, on_threads(epoch, 1), on_threads(epoch, 2), 1.5)
        finally:
            rival.kill()

    bpnet.set_threads(1)
    case = Case("64-32-10", "float32", rule="adam", batch=1, fixed_rows=5000)
    fresh, faded = (ours.teacher(case) for _ in range(2))
    faded.run_epoch(case.inputs, case.targets)
    case.inputs[:, ::2] = 0
    for _ in range(20):
        faded.run_epoch(case.inputs, case.targets)
    label = "float32 Adam 100,000 steps after half its features turn to zero, over a fresh one"
    yield slowdown(label, ours.learning(case, fresh), ours.learning(case, faded), 1.1)

    for rule, batch in (("aforge", 1), ("adam", 32), ("rprop", 1)):
        usual = Case("120-64-64-3", rule=rule, momentum=0.5, batch=batch, fixed_rows=40_960)
        runs = training(usual), training(replace(usual, fixed_rows=409_600))
        yield slowdown(f"train, {rule}: time for a sample at ten times the rows", *runs, 1.25)
        small, large = (peak_bytes(each.run) / each.units for each in runs)
        yield within(
            f"train, {rule}: memory for a sample at ten times the rows", large / small, 1.05
        )
