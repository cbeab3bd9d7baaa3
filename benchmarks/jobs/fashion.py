"""Fashion-MNIST, by Zalando Research, from Debian's package dataset-fashion-mnist."""

from __future__ import annotations

import gzip
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier

import bpnet
from benchmarks import ours
from benchmarks.cases import Array, Case
from benchmarks.jobs.estimators import compare, fitting
from benchmarks.peers import installed
from benchmarks.results import OURS, Result
from benchmarks.timing import seconds

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CASE = Case("784-256-128-100-10", "float32", classify=True, rule="adam", batch=200)
GOAL = 0.89
# Every contestant's rate for each epoch.
RATES = [1e-3] * 6 + [2e-4] * 9
# An epoch at some rate, and the outputs for some rows.
Trainer = tuple[Callable[[float], object], Callable[[Array], Array]]


def read(part: str) -> tuple[Array, Array]:
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8)
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 784) / 255, labels[8:].astype(np.int64)


def with_bpnet(case: Case, x: Array, y: Array) -> Trainer:
    teacher, rng = ours.teacher(case), np.random.default_rng(0)

    def epoch(rate: float) -> None:
        teacher.learning_rate = rate
        bpnet.train(teacher, x, y, epochs=1, seed=rng)

    return epoch, teacher.network.compute


def with_sklearn(case: Case, x: Array, y: Array) -> Trainer:
    random = np.random.RandomState(0)
    model: Any = MLPClassifier(
        case.sizes[1:-1], alpha=0, batch_size=case.batch, random_state=random
    )

    def epoch(rate: float) -> None:
        if hasattr(model, "_optimizer"):  # it ignores a changed learning_rate_init
            model._optimizer.learning_rate_init = rate
        model.partial_fit(x, y, classes=np.arange(10))

    return epoch, lambda rows: model.predict_proba(rows)


def fashion_mnist(shapes: list[str]) -> Iterator[Result]:
    """Fashion-MNIST on two threads, seconds."""
    if not FOLDER.exists():
        print("  not installed: dataset-fashion-mnist")
        return
    (x, y), (test_x, test_y) = read("train"), read("t10k")
    result = compare("MLPClassifier().fit, 15 epochs", 2, partial(fitting, x, y, max_iter=15), 2)
    yield result._replace(times={name: time / 1e3 for name, time in result.times.items()})

    x, test_x = x.astype(np.float32), test_x.astype(np.float32)
    makers = {OURS: with_bpnet, "scikit-learn": with_sklearn}
    makers |= {name: peer.trainer for name in ("JAX", "PyTorch") if (peer := installed(name))}
    times, notes = {}, []
    for name, make in makers.items():
        (epoch, outputs), spent, accuracy, epochs = make(CASE, x, y), 0.0, 0.0, 0
        while accuracy < GOAL and epochs < len(RATES):
            spent += seconds(partial(epoch, RATES[epochs]))
            accuracy, epochs = np.mean(outputs(test_x).argmax(axis=1) == test_y), epochs + 1
        times[name] = spent if accuracy >= GOAL else math.inf
        notes.append(f"{name} {accuracy:.2%} in {epochs} epochs")
    yield Result(f"to 89% test accuracy, {CASE}", times, 2, note=", ".join(notes))
