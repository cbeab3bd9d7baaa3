"""What each learner makes of small, raw problems when `train` is given no settings."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn import datasets

import bpnet
from benchmarks.results import Bound, figure

Array = NDArray[np.float64]
SEEDS = range(10)
TEST_ROWS = 1000
MOST_BAYESIAN_RATIO = 1.2
# A network that removes less than this share of a constant's training error has ended at one.
LEAST_GAIN = 0.01
PLAIN, BAYESIAN = "LM", "Bayesian LM"


class Data(NamedTuple):
    inputs: Array
    targets: Array
    training_rows: int  # the rest are for testing


class Problem(NamedTuple):
    draw: Callable[[np.random.Generator], Data]
    hidden: int
    has_classes: bool = False


class Run(NamedTuple):
    error: float  # RMSE on the test rows; infinite after a divergence
    is_constant: bool
    warned: bool


def bundled(load: Callable[..., Any], hidden: int, has_classes: bool) -> Problem:
    """One of scikit-learn's data sets, split in halves."""

    def draw(rng: np.random.Generator) -> Data:
        x, y = load(return_X_y=True)
        targets = np.eye(y.max() + 1)[y] if has_classes else y.reshape(len(y), -1)
        order = rng.permutation(len(x))
        return Data(x[order], targets[order], len(x) // 2)

    return Problem(draw, hidden, has_classes)


def sine(pace: float) -> Problem:
    def draw(rng: np.random.Generator) -> Data:
        x = np.r_[np.linspace(0, 10, 100), rng.uniform(0, 10, TEST_ROWS)][:, None]
        return Data(x, rng.normal(np.sin(pace * x), 0.1), 100)

    return Problem(draw, 20)


def plane(inputs: int, rows: int, unit: float) -> Problem:
    """Only four of the inputs matter, and the noise is half of the signal."""

    def draw(rng: np.random.Generator) -> Data:
        x = rng.uniform(-1.7, 1.7, (rows + TEST_ROWS, inputs))
        return Data(unit * x, unit * rng.normal(x[:, :4].sum(axis=1, keepdims=True) / 2, 0.5), rows)

    return Problem(draw, 8)


def friedman(rng: np.random.Generator) -> Data:
    x, y = datasets.make_friedman1(200 + TEST_ROWS, noise=1, random_state=rng.integers(2**31))
    return Data(x, y[:, None], 200)


PROBLEMS = {
    "iris": bundled(datasets.load_iris, 6, has_classes=True),
    "wine": bundled(datasets.load_wine, 6, has_classes=True),
    "breast cancer": bundled(datasets.load_breast_cancer, 4, has_classes=True),
    "diabetes": bundled(partial(datasets.load_diabetes, scaled=False), 8, has_classes=False),
    "Friedman 1": Problem(friedman, 10),
    "sin x": sine(1),
    "sin 2x": sine(2),
    "sin 4x": sine(4),
    "plane, 16 inputs, 256 rows": plane(16, 256, 1),
    "plane in thousands, 32 inputs, 128 rows": plane(32, 128, 1000),
}
LEARNERS: dict[str, Callable[[bpnet.ActivationNetwork], bpnet.Learner]] = {
    "back-propagation": bpnet.BackPropagationLearning,
    "gradient descent": bpnet.GradientDescentLearning,
    "Adam": bpnet.AdamLearning,
    "RPROP": bpnet.ResilientBackpropagationLearning,
    PLAIN: bpnet.LevenbergMarquardtLearning,
    BAYESIAN: partial(bpnet.LevenbergMarquardtLearning, bayesian=True),
    "delta rule": bpnet.DeltaRuleLearning,
    "perceptron": bpnet.PerceptronLearning,
}


def rmse(outputs: Array, targets: Array) -> float:
    return float(np.sqrt(np.mean((outputs - targets) ** 2)))


def baselines(data: Data) -> tuple[float, float]:
    """Return the test errors of the best constant, and of linear regression."""
    x, y, rows = np.c_[data.inputs, np.ones(len(data.inputs))], data.targets, data.training_rows
    slopes = np.linalg.lstsq(x[:rows], y[:rows], rcond=None)[0]
    return rmse(y[:rows].mean(axis=0), y[rows:]), rmse(x[rows:] @ slopes, y[rows:])


def network_for(learner: str, problem: Problem, data: Data, seed: int) -> bpnet.ActivationNetwork:
    inputs, outputs = data.inputs.shape[1], data.targets.shape[1]
    last = bpnet.SigmoidFunction() if problem.has_classes else bpnet.IdentityFunction()
    if learner == "perceptron":
        return bpnet.ActivationNetwork(bpnet.ThresholdFunction(), inputs, outputs, seed=seed)
    if learner == "delta rule":
        return bpnet.ActivationNetwork(last, inputs, outputs, seed=seed)
    functions = [bpnet.TanhFunction(), last]
    return bpnet.ActivationNetwork(functions, inputs, problem.hidden, outputs, seed=seed)


def run(learner: str, problem: Problem, data: Data, seed: int) -> Run:
    (x, y, rows), network = data, network_for(learner, problem, data, seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            bpnet.train(LEARNERS[learner](network), x[:rows], y[:rows], seed=seed, progress=False)
        except bpnet.DivergenceError:
            return Run(np.inf, is_constant=False, warned=True)
    outputs = network.compute(x)
    share_left = (rmse(outputs[:rows], y[:rows]) / rmse(y[:rows].mean(axis=0), y[:rows])) ** 2
    return Run(rmse(outputs[rows:], y[rows:]), share_left > 1 - LEAST_GAIN, bool(caught))


def spread(errors: list[float]) -> str:
    return f"{figure(median(errors))} / {figure(max(errors))}"


def summary(runs: list[Run]) -> str:
    diverged = sum(np.isinf(each.error) for each in runs)
    warned = sum(each.warned for each in runs) - diverged
    counts = [f"{n} {what}" for n, what in ((diverged, "diverged"), (warned, "warned")) if n]
    return ", ".join([spread([each.error for each in runs]), *counts])


def defaults(shapes: list[str]) -> Iterator[Bound]:
    """Learners with no settings, ten seeds each. The second table has test RMSE: median / worst."""
    for name, problem in PROBLEMS.items():
        splits = [problem.draw(np.random.default_rng(seed)) for seed in SEEDS]
        constant, linear = map(list, zip(*map(baselines, splits), strict=True))
        runs = {
            learner: [run(learner, problem, *each) for each in zip(splits, SEEDS, strict=True)]
            for learner in LEARNERS
            if learner != "perceptron" or problem.has_classes
        }
        details = {"problem": name, "constant": spread(constant), "linear": spread(linear)}
        details |= {
            learner: summary(runs[learner]) if learner in runs else "" for learner in LEARNERS
        }
        silent = sum(r.is_constant and not r.warned for found in runs.values() for r in found)
        yield Bound(f"{name}: runs that end at a constant in silence", silent, 0, details=details)

        bayesian, plain = ([each.error for each in runs[mode]] for mode in (BAYESIAN, PLAIN))
        ratios = np.divide(bayesian, np.minimum(plain, linear))
        over = np.count_nonzero(ratios > MOST_BAYESIAN_RATIO)
        yield Bound(
            f"{name}: {BAYESIAN} over the better of {PLAIN} and linear, worst seed",
            float(ratios.max()),
            MOST_BAYESIAN_RATIO,
            f"median {np.median(ratios):.2f}" + f"; over in {over} of {len(SEEDS)}" * bool(over),
        )
