"""pyrenn. Its Jacobian is a Python loop over samples, so it gets the smallest problem only."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable

import numpy as np
import pyrenn

from benchmarks import curves
from benchmarks.cases import Case

MOST_WEIGHTS = 400


def marquardt(case: Case, stop: Callable[[float], bool]) -> None:
    network, x, t = pyrenn.CreateNN(case.sizes), case.inputs.T, case.targets.T
    network["w"] = np.concatenate([[*w.ravel(), *0 * w[0]] for w in case.first_weights()])
    done = False
    while not done:
        with contextlib.redirect_stdout(io.StringIO()):
            network = pyrenn.train_LM(x, t, network, k_max=1, dampfac=1e-3)
        done = stop(curves.mean_loss(case, pyrenn.NNOut(x, network).reshape(-1, case.rows).T))
