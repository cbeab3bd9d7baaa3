"""However a call ends, it leaves one whole model, and the best one that it had."""

import copy
import functools
import gc
import itertools
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from support import (
    LEARNERS,
    XOR,
    OwnLearner,
    OwnSteps,
    interrupted,
    peak_growth,
    random_points,
    snapshot,
)

import bpnet
from bpnet.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, HELD = np.random.default_rng(0).normal(size=(2, 100, 4))
Y, HELD_Y = X.sum(axis=1), HELD.sum(axis=1)
NOISY = Y + np.random.default_rng(1).normal(size=100)
CLASSES = np.digitize(Y, [-1, 1])


def regressor(library=bpnet, outputs=1):
    functions = [bpnet.ReluFunction(), bpnet.IdentityFunction()]
    return library.ActivationNetwork(functions, 4, 8, outputs, seed=0)


def held_error(network):
    return network.gradient(HELD, HELD_Y)[0] / len(HELD)


class TestBestWeights:
    @pytest.mark.parametrize("restarts", [1, 2])
    @pytest.mark.parametrize("ending", [KeyboardInterrupt, OSError, bpnet.DivergenceError])
    def test_on_every_exit(self, both, ending, restarts):
        teacher, seen = bpnet.GradientDescentLearning(regressor(both)), []

        def spoil(history):
            seen.append(history.validation_errors[-1])
            history.learner.learning_rate *= 1.5
            if ending is not bpnet.DivergenceError and seen[-1] > 10 * min(seen):
                raise ending

        options = {"patience": 999, "restarts": restarts, "callback": spoil, "seed": 0}
        with pytest.raises(ending):
            both.train(teacher, X, Y, validation=(HELD, HELD_Y), **options)
        assert held_error(teacher.network) == pytest.approx(min(seen))
        assert abs(snapshot(teacher)["velocity"]).max() < 100

    def test_the_starting_weights_are_a_candidate(self, both):
        network = regressor(both)
        both.train(bpnet.LevenbergMarquardtLearning(network), X, Y, epochs=15)
        before = network.get_parameters()
        history = both.train(
            bpnet.AdamLearning(network, 0.05), X, NOISY, validation=(HELD, HELD_Y), patience=3
        )
        assert (history.best_epoch, len(history.errors)) == (None, 3)
        assert "starting weights" in repr(history)
        assert np.array_equal(network.get_parameters(), before)

    def test_so_are_those_of_a_warm_start(self):
        options = {"early_stopping": True, "warm_start": True, "learning_rate_init": 0.01}
        model = MLPRegressor(random_state=0, max_iter=500, **options).fit(X, Y)
        before, score = model.predict(HELD), model.best_validation_score_
        model.set_params(learning_rate_init=5).fit(X, Y)
        assert np.array_equal(model.predict(HELD), before)
        assert model.best_validation_score_ == score


class TestRestarts:
    @pytest.mark.parametrize("last_epoch", [30, 130], ids=["in the first run", "in the third"])
    def test_ctrl_c_keeps_the_best_so_far(self, last_epoch):
        teacher, epochs = bpnet.AdamLearning(regressor(), 0.03), itertools.count(1)

        def interrupt(history):
            if next(epochs) == last_epoch:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            bpnet.train(teacher, X, Y, epochs=50, restarts=5, callback=interrupt, seed=0)
        assert held_error(teacher.network) < 0.05

    def test_the_winner_is_adopted_whole(self, both):
        def change(history):
            inner = history.learner.learner
            inner.network.set_activation_function(bpnet.SigmoidFunction(8))
            inner.momentum, inner.loss, inner.network.note = 0.25, bpnet.HuberLoss(), inner

        network = both.ActivationNetwork(bpnet.SigmoidFunction(), 2, 4, 1, seed=0)
        inner = bpnet.BackPropagationLearning(network)
        teacher = bpnet.RehearsalLearning(inner, 4, seed=0)
        history = both.train(teacher, *XOR, epochs=300, restarts=3, callback=change, seed=0)
        assert network.layers[0].activation_function == bpnet.SigmoidFunction(8)
        assert (inner.momentum, inner.loss, network.note) == (0.25, bpnet.HuberLoss(), inner)
        assert network.gradient(*XOR)[0] / 4 == pytest.approx(history.errors[-1], rel=0.2)

    def test_losers_are_freed_at_once(self):
        alive, most = weakref.WeakSet(), []

        def count(history):
            alive.add(history.learner.network)
            most.append(len(alive))

        gc.disable()
        try:
            bpnet.train(bpnet.AdamLearning(regressor()), X, Y, epochs=1, restarts=9, callback=count)
        finally:
            gc.enable()
        assert max(most) == 2

    def test_losers_on_threads_do_not_pile_up(self):
        setup = """
            bpnet.set_threads(2)
            network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 500, 500, 1, seed=0)
            teacher, x = bpnet.AdamLearning(network), np.ones((8, 500))
        """
        code = "bpnet.train(teacher, x, np.zeros(8), epochs=1, restarts=60)"
        one_run = 3 * 8 * 500**2
        assert peak_growth(setup, code) < 20 * one_run


class TestEstimators:
    @pytest.fixture
    def model(self):
        return MLPClassifier(max_iter=50, random_state=0).fit(X, np.array(list("abc"))[CLASSES])

    def test_replacing_the_arrays_leaves_the_old_ones_alone(self, model):
        before, kept = model.predict_proba(X), model.coefs_
        model.coefs_ = [np.zeros_like(each) for each in kept]
        assert not np.allclose(model.predict_proba(X), before)
        model.coefs_ = kept
        assert np.array_equal(model.predict_proba(X), before)

    def test_editing_a_shallow_copy_leaves_the_original_alone(self, model):
        before, twin = model.predict_proba(X), copy.copy(model)
        twin.coefs_ = [2 * each for each in twin.coefs_]
        assert not np.allclose(twin.predict_proba(X), before)
        assert np.array_equal(model.predict_proba(X), before)

    def test_the_solver_keeps_its_state_when_the_arrays_are_replaced(self):
        written, replaced = (MLPRegressor(random_state=0).partial_fit(X, Y) for _ in "ab")
        written.coefs_[0] *= 0.5
        replaced.coefs_ = [replaced.coefs_[0] * 0.5, replaced.coefs_[1]]
        np.testing.assert_equal(*(m.partial_fit(X, Y).coefs_ for m in (written, replaced)))

    @pytest.mark.parametrize("method", ["fit", "partial_fit"])
    def test_a_warm_fit_that_diverges_keeps_the_earlier_model(self, method):
        model = MLPRegressor(solver="sgd", batch_size=2, warm_start=True, random_state=0).fit(X, Y)
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match="non-finite"):
            getattr(model, method)(X * 1e4, Y * 1e4)
        assert np.array_equal(model.predict(X), before.predict(X))
        assert (model.loss_curve_, model.t_) == (before.loss_curve_, before.t_)

    def test_a_refit_without_memory_keeps_the_earlier_labels(self, model, monkeypatch):
        def no_memory(*arguments):
            raise MemoryError

        before = model.predict(X)
        monkeypatch.setattr("bpnet.sklearn._base.first_weights", no_memory)
        with pytest.raises(MemoryError):
            model.fit(X, np.array(list("zyx"))[CLASSES])
        assert np.array_equal(model.predict(X), before)

    def test_the_network_knows_the_columns(self):
        frame, targets = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame({"u": Y, "d": -Y})
        model = MLPRegressor(max_iter=5).fit(frame, targets)
        model.coefs_ = [2 * each for each in model.coefs_]
        with pytest.raises(ValueError, match="inputs have columns in another order"):
            model.network_.compute(frame[list("dcba")])
        with pytest.raises(ValueError, match="targets have columns in another order"):
            model.partial_fit(frame, targets[["d", "u"]])


def test_target_columns_in_another_order_are_refused(both):
    targets = pd.DataFrame({"up": Y, "down": -Y})
    teacher, swapped = bpnet.AdamLearning(regressor(both, 2)), targets[["down", "up"]]
    with pytest.raises(ValueError, match="validation targets have other columns"):
        both.train(teacher, X, targets, validation=(X, swapped))
    teacher.run_epoch(X, targets)
    teacher = pickle.loads(pickle.dumps(teacher))
    assert teacher.network.output_names == ("up", "down")
    for call in (teacher.run_epoch, teacher.network.gradient, teacher.network.fit_scaling):
        with pytest.raises(ValueError, match="targets have columns in another order"):
            call(X, swapped)
    with pytest.raises(ValueError, match="targets have columns in another order"):
        teacher.run(X[0], swapped.iloc[0])


def is_among(value, candidates):
    return any(np.array_equal(value, each) for each in candidates)


@pytest.mark.parametrize("options", [{}, {"validation": 0.3}, {"restarts": 2}], ids=str)
@pytest.mark.parametrize(
    "make", [*LEARNERS.values(), OwnSteps, OwnLearner], ids=[*LEARNERS, "steps", "own"]
)
def test_an_exception_anywhere_in_train_leaves_the_model_of_some_epoch(make, options):
    x, y = 100 * X[:7], np.tanh(Y[:7])

    def state(learner):
        memory = snapshot(learner) if hasattr(learner, "save") else {}
        return np.concatenate([learner.network.compute(x), *memory.values()], axis=None)

    def training(teacher, callback=None):
        return lambda: bpnet.train(teacher, x, y, epochs=3, seed=0, callback=callback, **options)

    def fresh():
        network = regressor()
        network.set_activation_function(bpnet.TanhFunction())
        return make(network)

    whole = [state(fresh())]
    training(fresh(), lambda history: whole.append(state(history.learner)))()
    for at in random_points(training(fresh())):
        teacher = fresh()
        interrupted(training(teacher), at)
        assert is_among(state(teacher), whole), at
        assert np.isfinite(pickle.loads(pickle.dumps(teacher)).run_epoch(x, y))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("fit", {}),
        ("fit", {"solver": "lbfgs"}),
        ("fit", {"warm_start": True}),
        ("fit", {"warm_start": True, "early_stopping": True}),
        ("partial_fit", {}),
    ],
    ids=str,
)
def test_an_exception_anywhere_in_a_fit_leaves_one_whole_model(method, options, error):
    old = np.array(list("abc"))[CLASSES]
    continues = method == "partial_fit" or options.get("warm_start")
    x, y = (X, old) if continues else (X[:, :3], np.where(Y > 0, "yes", "no"))
    first = MLPClassifier(5, max_iter=3, learning_rate_init=0.05, random_state=0, **options)
    first.fit(X, old)

    def fitting(model):
        return functools.partial(getattr(model, method), x, y)

    def state(model):
        outputs = model.predict_proba(X[:, : model.n_features_in_])
        return pickle.dumps((model.classes_.tolist(), outputs))

    whole = {state(first)}
    for epochs in (1, 2, 3):
        fitting(model := copy.deepcopy(first).set_params(max_iter=epochs))()
        whole.add(state(model))
    found = set()
    for at in random_points(fitting(copy.deepcopy(first))):
        interrupted(fitting(model := copy.deepcopy(first)), at, error)
        found.add(state(model))
        if state(model) == state(first) and not options.get("early_stopping"):
            assert (model.t_, model.n_iter_) == (first.t_, first.n_iter_)
        assert state(pickle.loads(pickle.dumps(model))) == state(model)
        assert model.n_features_in_ == len(model.coefs_[0])
        fitting(model)()
    assert state(first) in found
    # Between its steps, L-BFGS may have tried a point that is better than the last step's.
    assert found <= whole or (options.get("solver") == "lbfgs" and error is KeyboardInterrupt)
