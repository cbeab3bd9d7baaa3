"""bpnet as a contestant, through its public API."""

from __future__ import annotations

import contextlib
import io
import os
from types import ModuleType
from typing import Any
from unittest import mock

import bpnet
from benchmarks.cases import Case
from benchmarks.results import OURS
from benchmarks.timing import Contestant


def kernel_name() -> str:
    """The kernel that `show_config` reports."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        bpnet.show_config()
    return printed.getvalue().partition("kernel: ")[2].split()[0].rstrip(",;")


# Our contestants, and the kernel of each.
KERNELS = {OURS: ""} | ({f"{OURS} AVX2": "avx2"} if kernel_name() == "avx512" else {})


def network(case: Case, library: ModuleType = bpnet, kernel: str = "") -> Any:
    sigmoid = bpnet.SigmoidFunction(alpha=1)
    with mock.patch.dict(os.environ, {"BPNET_KERNEL": kernel} if kernel else {}):
        built = library.ActivationNetwork(
            bpnet.ReluFunction() if case.classify else sigmoid,
            *case.sizes,
            output_function=bpnet.SoftmaxFunction() if case.softmax else sigmoid,
            dtype=case.dtype,
        )
    for layer, weights in zip(built.layers, case.first_weights(), strict=True):
        layer.weights = weights.T
    return built


def teacher(case: Case, library: ModuleType = bpnet, kernel: str = "") -> Any:
    built = network(case, library, kernel)
    loss = bpnet.CrossEntropyLoss() if case.classify else None
    if case.rule == "aforge":
        return bpnet.BackPropagationLearning(built, case.rate, case.momentum, loss=loss)
    if case.rule == "rprop":
        return bpnet.ResilientBackpropagationLearning(built, 1e-3, loss=loss)
    if case.rule == "adam":
        return bpnet.AdamLearning(built, case.rate, batch_size=case.batch, loss=loss)
    return bpnet.GradientDescentLearning(
        built, case.rate, case.momentum, batch_size=case.batch, loss=loss
    )


def learning(case: Case, learner: Any, rows: int = 0) -> Contestant:
    x, t = case.inputs[: rows or None], case.targets[: rows or None]
    return Contestant(lambda: learner.run_epoch(x, t), len(x), lambda: learner.network.compute(x))
