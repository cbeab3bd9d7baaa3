"""Regression problems for Levenberg-Marquardt: tanh layers under an identity output."""

from __future__ import annotations

from typing import Any

import numpy as np

import bpnet
from benchmarks import ours
from benchmarks.cases import Array, Case


def network(case: Case) -> Any:
    built = ours.network(case)
    hidden = [bpnet.TanhFunction()] * (len(case.sizes) - 2)
    built.set_activation_function([*hidden, bpnet.IdentityFunction()])
    return built


def mean_loss(case: Case, outputs: Array) -> float:
    return float(np.sum((outputs - case.targets) ** 2) / 2 / case.rows)
