"""scikit-learn's MLP. It has no sigmoid output under squared error, so is spared that sigmoid."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn import neural_network

from benchmarks.cases import Case
from benchmarks.peers import python_rows
from benchmarks.timing import Contestant


def estimator_epoch(case: Case, module: Any, rows: int) -> Contestant:
    """One ``partial_fit`` of scikit-learn's estimator, or of ours."""
    x, t = case.inputs[:rows], case.targets[:rows]
    model = (module.MLPClassifier if case.classify else module.MLPRegressor)(
        hidden_layer_sizes=case.sizes[1:-1],
        activation="relu" if case.classify else "logistic",
        solver="adam" if case.rule == "adam" else "sgd",
        learning_rate_init=case.rate / (1 if case.classify else 16),
        momentum=case.momentum,
        nesterovs_momentum=False,
        batch_size=case.batch,
        shuffle=False,
        random_state=0,
    )
    y = t.argmax(axis=1) if case.softmax else t[:, 0] if t.shape[1] == 1 else t
    extra = {"classes": np.arange(max(2, t.shape[1]))} if case.classify else {}
    # It has no weights until it has learned, so it starts with one batch.
    model.partial_fit(x[: case.batch], y[: case.batch], **extra)

    def outputs() -> Any:
        found = model.predict_proba(x) if case.classify else model.predict(x).reshape(rows, -1)
        return found[:, -t.shape[1] :]

    return Contestant(lambda: model.partial_fit(x, y), rows, outputs)


def learning(case: Case) -> Contestant:
    return estimator_epoch(case, neural_network, python_rows(case))


def trainer(case: Case, x: Any, labels: Any) -> Any:
    """Shuffled epochs of Adam on real data, at a rate that can change."""
    random = np.random.RandomState(case.seed)
    model = neural_network.MLPClassifier(
        case.sizes[1:-1], alpha=0, batch_size=case.batch, random_state=random
    )

    def epoch(rate: float) -> None:
        if hasattr(model, "_optimizer"):  # it ignores a changed learning_rate_init
            model._optimizer.learning_rate_init = rate
        model.partial_fit(x, labels, classes=np.arange(case.sizes[-1]))

    return epoch, model.predict_proba
