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
from benchmarks.jobs.learning import drawn_batch_cases
from benchmarks.peers import python_rows
from benchmarks.peers.with_sklearn import estimator_epoch
from benchmarks.results import FASTEST, OURS, Result
from benchmarks.timing import Contestant, check_learning, race, repeated

LIBRARIES = {OURS: bpnet.sklearn, "scikit-learn": neural_network}


Entry = Callable[[Any], Contestant]  # from either library's module


def compare(label: str, target: float, enter: Entry, unit: float = 1) -> Result:
    times = race({name: enter(module) for name, module in LIBRARIES.items()})
    return Result(label, {name: time / unit for name, time in times.items()}, {FASTEST: target})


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


def as_frame(x: Any) -> Any:
    return pd.DataFrame(x).add_prefix("pixel")


def documents() -> tuple[Any, Any]:
    words = scipy.sparse.random_array((2000, 20_000), density=0.002, format="csr", rng=0)
    return words, np.arange(2000) % 5


def fit_cases() -> Iterator[tuple[str, float, Entry]]:
    for name, target in {"iris": 10, "breast_cancer": 5, "digits": 4}.items():
        yield name, target, partial(fitting, *standardised(name))
    x, y = standardised("digits")
    progress, outcome = standardised("diabetes")
    fits = {
        "digits in float32": partial(fitting, x.astype(np.float32), y),
        "digits in a DataFrame": partial(fitting, as_frame(x), y),
        "digits, sgd": partial(fitting, x, y, solver="sgd"),
        "digits, lbfgs": partial(fitting, x, y, solver="lbfgs"),
        "iris, lbfgs": partial(fitting, *standardised("iris"), solver="lbfgs"),
        "digits, early stopping": partial(fitting, x, y, early_stopping=True),
        "diabetes, regression": partial(fitting, progress, scale(outcome), kind="MLPRegressor"),
        "sparse 2,000 × 20,000": partial(fitting, *documents(), max_iter=5),
    }
    for label, enter in fits.items():
        yield label, 2, enter


def row_cases() -> Iterator[tuple[str, float, Entry]]:
    x, y = standardised("digits")
    frame = as_frame(x)
    yield "predict", 10, partial(calling, "predict", x, y, (x[:1],))
    yield "predict_proba", 10, partial(calling, "predict_proba", x, y, (x[:1],))
    yield "predict, a DataFrame", 2, partial(calling, "predict", frame, y, (frame[:1],))
    yield "partial_fit", 2, partial(calling, "partial_fit", x, y, (x[:1], y[:1]))


def matrix_cases() -> Iterator[tuple[str, float, Entry]]:
    (x, y), (words, topics) = standardised("digits"), documents()
    yield "predict, digits", 2, partial(calling, "predict", x, y, (x,))
    yield "predict, sparse", 2, partial(calling, "predict", words, topics, (words,))
    yield "partial_fit, 200 rows", 2, partial(calling, "partial_fit", x, y, (x[:200], y[:200]))


def estimator_fit(shapes: list[str]) -> Iterator[Result]:
    """The estimators' `fit` beside scikit-learn's, ms."""
    for case in fit_cases():
        yield compare(*case, unit=1e3)


def estimator_row(shapes: list[str]) -> Iterator[Result]:
    """The estimators' calls on one row beside scikit-learn's, µs."""
    for case in row_cases():
        yield compare(*case)


def estimator_matrix(shapes: list[str]) -> Iterator[Result]:
    """The estimators' calls on many rows beside scikit-learn's, µs (for given shapes, a sample)."""
    if not shapes:
        yield from (compare(*case) for case in matrix_cases())
        return
    for case in drawn_batch_cases(shapes):
        rows = python_rows(case)
        contestants = {name: estimator_epoch(case, each, rows) for name, each in LIBRARIES.items()}
        check_learning(case, contestants)
        yield Result(f"partial_fit, {case}", race(contestants), {FASTEST: 2})
