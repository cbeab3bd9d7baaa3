"""bpnet.sklearn beside scikit-learn, with only the import changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import datasets, neural_network
from sklearn.preprocessing import scale

import bpnet.sklearn
from benchmarks.jobs.kernels import batch_cases
from benchmarks.peers import python_rows
from benchmarks.peers.with_sklearn import estimator_epoch
from benchmarks.results import OURS, Result
from benchmarks.timing import Contestant, check_learning, race, repeated

LIBRARIES = {OURS: bpnet.sklearn, "scikit-learn": neural_network}


def compare(
    label: str, target: float, enter: Callable[[Any], Contestant], rounds: int = 5
) -> Result:
    times = race({name: enter(module) for name, module in LIBRARIES.items()}, rounds)
    return Result(label, {name: time / 1e3 for name, time in times.items()}, target)


def fitting(x: Any, y: Any, module: Any, kind: str = "MLPClassifier", **options: Any) -> Contestant:
    model = getattr(module, kind)(random_state=0, **options)
    if not model.fit(x, y).score(x, y) > 0.4:
        raise SystemExit(f"{module.__name__} does not learn with {options}")
    return Contestant(lambda: model.fit(x, y))


def calling(method: str, x: Any, y: Any, arguments: tuple[Any, ...], module: Any) -> Contestant:
    model = module.MLPClassifier(random_state=0, max_iter=3).fit(x, y)
    return repeated(getattr(model, method), 20, *arguments)


def standardised(name: str) -> tuple[Any, Any]:
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return scale(x), y


def estimators(shapes: list[str]) -> Iterator[Result]:
    """The estimators beside scikit-learn's, ms a call (for given shapes, µs a sample)."""
    for case in batch_cases(shapes) if shapes else ():
        rows = python_rows(case)
        contestants = {name: estimator_epoch(case, each, rows) for name, each in LIBRARIES.items()}
        check_learning(case, contestants)
        yield Result(f"partial_fit, {case}", race(contestants, 3), 2)
    if shapes:
        return
    for name, target in {"iris": 10, "breast_cancer": 5, "digits": 4}.items():
        yield compare(f"fit, {name}", target, partial(fitting, *standardised(name)))
    x, y = standardised("digits")
    frame = pd.DataFrame(x).add_prefix("pixel")
    words = scipy.sparse.random_array((2000, 20_000), density=0.002, format="csr", rng=0)
    topics = np.arange(2000) % 5
    progress, outcome = standardised("diabetes")
    fits = {
        "digits in float32": partial(fitting, x.astype(np.float32), y),
        "digits in a DataFrame": partial(fitting, frame, y),
        "digits, sgd": partial(fitting, x, y, solver="sgd"),
        "digits, lbfgs": partial(fitting, x, y, solver="lbfgs"),
        "iris, lbfgs": partial(fitting, *standardised("iris"), solver="lbfgs"),
        "digits, early stopping": partial(fitting, x, y, early_stopping=True),
        "diabetes, regression": partial(fitting, progress, scale(outcome), kind="MLPRegressor"),
        "sparse 2,000 × 20,000": partial(fitting, words, topics, max_iter=5),
    }
    for label, enter in fits.items():
        yield compare(f"fit, {label}", 2, enter)
    calls: dict[str, tuple[Any, ...]] = {
        "predict, one row": (10, "predict", x, y, (x[:1],)),
        "predict_proba, one row": (10, "predict_proba", x, y, (x[:1],)),
        "predict, one row of a DataFrame": (2, "predict", frame, y, (frame[:1],)),
        "predict, digits": (2, "predict", x, y, (x,)),
        "predict, sparse": (2, "predict", words, topics, (words,)),
        "partial_fit, one row": (2, "partial_fit", x, y, (x[:1], y[:1])),
        "partial_fit, 200 rows": (2, "partial_fit", x, y, (x[:200], y[:200])),
    }
    for label, (target, *call) in calls.items():
        yield compare(label, target, partial(calling, *call))
