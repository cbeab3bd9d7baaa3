"""Taking control of training: hidden outputs, gradients by hand, frozen layers and schedules."""

import io

import numpy as np
import pytest
import scipy.sparse
from support import LEARNERS, OwnSteps, assert_close, data_for, small_network, snapshot

import bpnet

X, T = data_for(small_network(), 40)


def deep(library=bpnet, **options):
    functions = [bpnet.PReluFunction(), bpnet.TanhFunction(), bpnet.IdentityFunction()]
    return library.ActivationNetwork(functions, 3, 5, 4, 2, seed=0, **options)


def scaled(library):
    network = deep(library)
    network.fit_scaling(3 * X + 1, 50 * T)
    return network


def test_a_layers_outputs_come_from_scaled_inputs(both):
    network = scaled(both)
    output, signal = (
        network.compute(X[1]),
        (X - network.input_scaling[0]) / network.input_scaling[1],
    )
    for index, layer in enumerate(network.layers):
        signal = layer.compute(signal)
        assert_close(network.compute(X, layer=index), signal, 1e-14)
        assert_close(network.compute(X[0], layer=index - 3), signal[0], 1e-14)
    assert np.array_equal(network.output, output)
    network.input_scaling = None
    assert np.array_equal(network.compute(X, layer=0), network.layers[0].compute(X))
    with pytest.raises(ValueError, match="layer must be at most 2"):
        network.compute(X, layer=3)


class TestBackward:
    def test_it_is_in_the_users_units(self, every):
        network = scaled(every)
        network.layers[0].frozen = True  # which binds only learners
        gradient, by_inputs = network.backward(X, T)
        assert_close(by_inputs, np.einsum("ro,roi->ri", T, network.jacobian(X)), 1e-13)
        start, slopes = network.get_parameters(), []
        for step in 1e-6 * np.eye(len(start)):
            sums = []
            for parameters in (start + step, start - step):
                network.set_parameters(parameters)
                sums.append((network.compute(X) * T).sum())
            slopes.append((sums[0] - sums[1]) / 2e-6)
        assert_close(gradient, slopes, 1e-7)

    def test_one_vector_or_no_rows(self, both):
        network = deep(both)
        (gradient, by_input), rows = network.backward(X[0], T[0]), network.backward(X[:1], T[:1])
        assert (gradient.tolist(), by_input.tolist()) == (rows[0].tolist(), rows[1][0].tolist())
        assert not network.backward(X[:0], T[:0])[0].any()

    @pytest.mark.parametrize(
        ("message", "x", "gradients"),
        [
            (r"shape \(40, 2\)", X, T[:, 0]),
            ("output_gradients must be finite", X, T * np.nan),
            ("x must be finite", X * np.inf, T),
        ],
    )
    def test_bad_data_is_named(self, both, message, x, gradients):
        with pytest.raises(ValueError, match=message):
            deep(both).backward(x, gradients)


STEPPERS = [
    lambda n: bpnet.GradientDescentLearning(n, batch_size=40, l2=0.1, clip_norm=0.2, input_l1=1),
    lambda n: bpnet.AdamLearning(n, batch_size=40, weight_decay=0.1),
    bpnet.ResilientBackpropagationLearning,
]


@pytest.mark.parametrize("make", STEPPERS, ids=["descent", "adam", "rprop"])
class TestStep:
    @pytest.mark.parametrize("frozen", [False, True])
    def test_it_is_an_epoch_of_one_batch(self, every, make, frozen):
        by_hand, whole = (make(deep(every, thresholds=not frozen)) for _ in "ab")
        by_hand.network.layers[1].frozen = whole.network.layers[1].frozen = frozen
        for _ in range(3):
            network = by_hand.network
            by_hand.step(network.backward(X, network.compute(X) - T)[0] / len(X))
            whole.run_epoch(X, T)
        for name in snapshot(whole).keys() - {"seed"}:
            assert_close(snapshot(by_hand)[name], snapshot(whole)[name], 1e-12)

    def test_a_bad_gradient_changes_nothing(self, both, make):
        teacher = make(deep(both))
        before, size = snapshot(teacher), len(teacher.network.get_parameters())
        for gradient in (np.ones(size - 1), np.full(size, np.nan)):
            with pytest.raises(ValueError, match="gradient must"):
                teacher.step(gradient)
        np.testing.assert_equal(snapshot(teacher), before)


def test_a_step_that_overflows_is_undone(every):
    teacher = bpnet.AdamLearning(deep(every, dtype=np.float32))
    before = snapshot(teacher)
    with pytest.raises(bpnet.DivergenceError):
        teacher.step(np.full(len(before["mean"]), 1e30))
    np.testing.assert_equal(snapshot(teacher), before)


def test_clipping_tames_a_gradient_too_large_to_square(every):
    network = every.ActivationNetwork(bpnet.IdentityFunction(), 1, 1, dtype=np.float32)
    network.set_parameters([0, 0])
    bpnet.GradientDescentLearning(network, 1, clip_norm=5).step([3e30, -4e30])
    assert_close(network.get_parameters(), [-3, 4], 1e-6)


def test_l1_drops_useless_inputs_and_spares_the_rest(every):
    network = every.ActivationNetwork(
        [bpnet.TanhFunction(), bpnet.IdentityFunction()], 3, 4, 1, seed=0
    )
    teacher = bpnet.GradientDescentLearning(network, 0.03, batch_size=40, input_l1=0.1)
    bpnet.train(teacher, X, X[:, 0], epochs=500, seed=0)
    assert network.layers[0].weights.any(axis=0).tolist() == [True, False, False]
    assert network.layers[1].weights.all()


class TestFrozen:
    @pytest.mark.parametrize("make", [*LEARNERS.values(), OwnSteps], ids=[*LEARNERS, "steps"])
    @pytest.mark.parametrize("frozen", [{0}, {1}, {2}, {0, 1}, {0, 1, 2}], ids=str)
    def test_no_learner_changes_the_layer(self, every, make, frozen):
        def values():
            return [np.r_[x.weights.ravel(), x.thresholds, x.slopes] for x in network.layers]

        teacher = make(network := deep(every))
        teacher.run_epoch(X / 3, T)  # so that momentum has something to carry on with
        for index in frozen:
            network.layers[index].frozen = True
        before = values()
        teacher.run_epoch(X / 3, T), teacher.run(X[0], T[0])
        assert {i for i in range(3) if np.array_equal(values()[i], before[i])} == frozen

    @pytest.mark.parametrize("make", LEARNERS.values(), ids=LEARNERS)
    @pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
    def test_an_infinite_input_is_refused_though_it_spoils_no_weight(self, every, make, form):
        teacher, x = make(small_network(every)), X.copy()
        teacher.network.layers[0].frozen, x[13, 1] = True, np.inf
        before = snapshot(teacher)
        with pytest.raises(ValueError, match="infinity at row 13"):
            teacher.run_epoch(form(x), T)
        np.testing.assert_equal(snapshot(teacher), before)

    def test_restarts_keep_it_and_files_remember_it(self, both):
        network = deep(both)
        network.layers[0].frozen = True
        network.layers[0].weights = np.ones((5, 3))
        network.layers[2].weights[...] = 99  # so that a fresh draw wins
        both.train(bpnet.AdamLearning(network), X, T, epochs=1, restarts=3, seed=0)
        network.save(file := io.BytesIO())
        first, _, last = both.load(file).layers
        assert (first.frozen, last.frozen) == (True, False)
        assert (first.weights == 1).all() and abs(last.weights).max() < 9

    def test_the_gradient_is_still_the_true_one(self, both):
        network = deep(both)
        expected = network.gradient(X, T)
        network.layers[0].frozen = True
        np.testing.assert_equal(network.gradient(X, T), expected)


class TestSchedule:
    def rates(self, teacher, stop=None, **options):
        def record(history):
            seen.append(getattr(history.learner, "learner", history.learner).learning_rate)
            if stop and len(seen) == 2:
                stop(history)

        seen = []
        bpnet.train(teacher, X, T, epochs=4, callback=record, **options)
        return seen

    @pytest.mark.parametrize("name", ["backprop", "adam", "rehearsal"])
    @pytest.mark.parametrize("restarts", [1, 2])
    def test_cosine(self, name, restarts):
        teacher = LEARNERS[name](small_network())
        own = (rule := getattr(teacher, "learner", teacher)).learning_rate
        factors = [1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4] * restarts
        seen = self.rates(teacher, schedule="cosine", restarts=restarts)
        assert_close(seen, own * np.array(factors), 1e-14)
        assert rule.learning_rate == own

    def test_a_callbacks_change_carries_on(self):
        def halve(history):
            history.learner.learning_rate /= 2

        teacher = bpnet.AdamLearning(small_network(), 0.5)
        assert self.rates(teacher, halve, schedule=lambda done: 1 - done) == [
            0.5,
            0.375,
            0.125,
            0.0625,
        ]
        assert teacher.learning_rate == 0.25

    def test_the_rate_is_back_after_an_exception(self):
        teacher = bpnet.AdamLearning(small_network(), 0.5)
        with pytest.raises(ValueError, match="factor"):
            self.rates(teacher, schedule=lambda done: 0.3 - done)
        assert teacher.learning_rate == 0.5

    @pytest.mark.parametrize(
        ("name", "schedule"), [("rprop", "cosine"), ("marquardt", "cosine"), ("adam", "linear")]
    )
    def test_what_makes_no_sense_is_refused(self, name, schedule):
        with pytest.raises(ValueError, match="schedule"):
            bpnet.train(LEARNERS[name](small_network()), X, T, schedule=schedule)
