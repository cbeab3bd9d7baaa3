"""torch-levenberg-marquardt, with its quickest solver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_levenberg_marquardt as tlm

from benchmarks.cases import Case
from benchmarks.peers.with_torch import model


def marquardt(case: Case, stop: Callable[[float], bool]) -> None:
    layers = [
        each if isinstance(each, torch.nn.Linear) else torch.nn.Tanh() for each in model(case)
    ]
    module: Any = tlm.training.LevenbergMarquardtModule(
        torch.nn.Sequential(*layers), tlm.loss.MSELoss(), solve_method="cholesky"
    )
    x, t = torch.from_numpy(case.inputs), torch.from_numpy(case.targets)
    while not stop(float(module.training_step(x, t)[1]) * case.sizes[-1] / 2):
        pass
