"""Random sequences of calls on an estimator that is left in peace, and on one that is not."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from machines import REFUSALS, ROWS, SEEDS, WAYS_TO_COPY, as_sparse, copied, is_same, run
from support import interrupted

import bpnet.sklearn
from bpnet.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:Got `batch_size`"
)
LABELS = np.array(["ash", "elm", "oak"])
# Each task's estimator, and its targets for some inputs.
TASKS = {
    "value": (MLPRegressor, lambda x: x[:, 0]),
    "values": (MLPRegressor, lambda x: x[:, :2]),
    "binary": (MLPClassifier, lambda x: np.arange(len(x)) % 2),
    "classes": (MLPClassifier, lambda x: LABELS[np.arange(len(x)) % 3]),
    "labels": (MLPClassifier, lambda x: (x > 0).astype(int)),
}
FORMS = {
    "dense": np.asarray,
    "float32": np.float32,
    "sparse": as_sparse,
    "table": lambda x: pd.DataFrame(x, columns=list("abc")),
}
PARAMETERS = {
    "solver": ["sgd", "adam", "lbfgs", "lm"],
    "activation": ["tanh", "relu"],
    "hidden_layer_sizes": [(4, 3), 5],
    "learning_rate": ["invscaling", "adaptive"],
    "learning_rate_init": [0.01, 0.001],
    "batch_size": [5, "auto"],
    "dropout": [0.2, 0.0],
    "warm_start": [True, False],
    "early_stopping": ["loss", True, False],
}
SETTINGS = st.sampled_from([{name: each} for name, some in PARAMETERS.items() for each in some])


def fitted(estimator):
    """The public results of fitting, as copies."""
    found = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
    for name in found.keys() & {"coefs_", "intercepts_"}:
        found[name] = np.concatenate(found[name], None)
    return {name: np.array(value).tolist() for name, value in found.items()}


class Estimators(RuleBasedStateMachine):
    @initialize(
        task=st.sampled_from(list(TASKS)),
        form=st.sampled_from(list(FORMS)),
        settings=st.lists(SETTINGS, max_size=3),
        stream=st.booleans(),
    )
    def build(self, task, form, settings, stream):
        (kind, self.targets), self.form = TASKS[task], FORMS[form]
        common = {"hidden_layer_sizes": 5, "max_iter": 3, "validation_fraction": 0.25}
        seeds = [np.random.RandomState(0) if stream else 0 for _ in range(2)]
        self.estimators = [kind(random_state=seed, **common) for seed in seeds]
        for setting in settings:
            self.set_params(setting)

    def data(self, rows, seed):
        x = np.random.default_rng(seed).normal(size=(rows, 3))
        return self.form(x), self.targets(x)

    def is_fitted(self):
        return hasattr(self.estimators[0], "coefs_")

    def is_stochastic(self):
        return hasattr(self.estimators[0], "partial_fit")

    def attempt(self, call, estimator):
        """Return any refusal, which must have changed nothing."""
        before = fitted(estimator)
        try:
            call(estimator)
        except REFUSALS as error:
            assert is_same(fitted(estimator), before), error
            return repr(error)
        return None

    def on_both(self, call):
        first, second = (self.attempt(call, each) for each in self.estimators)
        assert first == second

    def one_epoch(self, x, y, weights=None):
        if isinstance(self.estimators[0], MLPRegressor):
            return lambda each: each.partial_fit(x, y, weights)
        classes = np.arange(3) if y.ndim > 1 else np.unique(self.data(3, 0)[1])
        return lambda each: each.partial_fit(x, y, classes=classes, sample_weight=weights)

    @rule(setting=SETTINGS)
    def set_params(self, setting):
        self.on_both(lambda each: each.set_params(**setting))

    @rule(seed=SEEDS, weighted=st.booleans())
    def fit(self, seed, weighted):
        x, y = self.data(24, seed)
        self.on_both(lambda each: each.fit(x, y, np.arange(24) % 5 if weighted else None))

    @precondition(is_stochastic)
    @rule(rows=ROWS, seed=SEEDS, weighted=st.booleans())
    def partial_fit(self, rows, seed, weighted):
        weights = np.linspace(0.5, 1.5, rows) if weighted else None
        self.on_both(self.one_epoch(*self.data(rows, seed), weights))

    @precondition(lambda self: self.is_fitted() and self.is_stochastic())
    @rule(seed=SEEDS, tenths=st.integers(1, 9))
    def interrupt_partial_fit(self, seed, tenths):
        call, (first, second) = self.one_epoch(*self.data(8, seed)), self.estimators
        before, stream, refusals = fitted(second), second._random.get_state(), []
        lines = interrupted(lambda: refusals.append(self.attempt(call, first)))
        if not any(refusals):
            interrupted(lambda: call(second), lines * tenths // 10 + seed)
        if is_same(fitted(second), before):
            second._random.set_state(stream)  # it may be the user's, so nothing winds it back
            self.attempt(call, second)

    @rule(fault=st.sampled_from(["inputs", "rows", "weights"]), whole=st.booleans())
    def give_bad_data_to_the_second(self, fault, whole):
        x, y = self.data(24, 0)
        x = x * np.nan if fault == "inputs" else x
        data = x, y[:-1] if fault == "rows" else y, [-1] * 24 if fault == "weights" else None
        whole = whole or not self.is_stochastic()
        call = (lambda each: each.fit(*data)) if whole else self.one_epoch(*data)
        assert self.attempt(call, self.estimators[1])

    @precondition(is_fitted)
    @rule(in_place=st.booleans())
    def halve_the_first_weights(self, in_place):
        for each in self.estimators:
            if in_place:
                each.coefs_[0][...] /= 2
            else:
                each.coefs_[0] = each.coefs_[0] / 2

    @precondition(is_fitted)
    @rule()
    def freeze_or_thaw(self):
        for each in self.estimators:
            each.network_.layers[0].frozen ^= True

    @rule(way=WAYS_TO_COPY)
    def replace_the_second_by_its_copy(self, way):
        try:
            self.estimators[1] = copied(self.estimators[1], way, bpnet.sklearn.load)
        except ValueError as error:
            assert way == "file"
            assert not self.is_fitted() or "solver" in str(error) or "early_stop" in str(error)

    @precondition(is_fitted)
    @rule()
    def predict(self):
        x = self.data(7, 0)[0]
        assert np.array_equal(*(each.predict(x) for each in self.estimators))
        for each in self.estimators:
            assert np.array_equal(each.coefs_[0].T, each.network_.layers[0].weights)

    @invariant()
    def agree(self):
        assert fitted(self.estimators[0]) == fitted(self.estimators[1])


def test_copies_refusals_and_interruptions_leave_no_mark():
    run(Estimators, 0, share=2 / 3)
