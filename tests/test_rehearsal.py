import numpy as np
import pytest
from support import OwnLearner, data_for, small_network, snapshot

import bpnet


class Spy(OwnLearner):
    def __init__(self, network):
        super().__init__(network)
        self.seen = []

    def run_epoch(self, inputs, targets, sample_weight=None, order=None):
        self.seen.append(inputs[:, 0].copy())
        return float(inputs[:, 0].sum())


def numbered(first, count):
    return np.repeat(np.arange(first, first + count)[:, None], 3, axis=1), np.zeros((count, 2))


@pytest.mark.parametrize("kind", [bpnet.BackPropagationLearning, bpnet.AdamLearning])
def test_old_digits_are_not_forgotten(digits, kind):
    x, y, test_x, test_y = digits
    accuracy = {}
    for rehearses in (False, True):
        functions = [bpnet.ReluFunction(), bpnet.SoftmaxFunction()]
        teacher = kind(bpnet.ActivationNetwork(functions, 64, 32, 10, seed=0), 0.01)
        if rehearses:
            teacher = bpnet.RehearsalLearning(teacher, 300, seed=0)
        bpnet.train(teacher, x[y < 5], y[y < 5], epochs=10, seed=0)
        bpnet.train(teacher, x[y >= 5], y[y >= 5], epochs=200, seed=0)
        right = teacher.network.compute(test_x).argmax(axis=1) == test_y
        assert right[test_y >= 5].mean() > 0.85
        accuracy[rehearses] = right[test_y < 5].mean()
    assert accuracy[False] < 0.5
    assert accuracy[True] > 0.85


def test_one_old_row_is_replayed_for_each_new_one_and_only_new_rows_are_reported():
    spy = Spy(small_network())
    teacher = bpnet.RehearsalLearning(spy, 100, seed=0)
    teacher.run_epoch(*numbered(0, 1000))
    for _ in range(30):
        spy.seen.clear()
        assert teacher.run_epoch(*numbered(1000, 1000)) == sum(range(1000, 2000))
    new, replayed = np.concatenate(spy.seen[::2]), np.concatenate(spy.seen[1::2])
    assert new.tolist() == list(range(1000, 2000))
    assert len(replayed) == 1000
    assert 90 < len(set(replayed)) <= 100
    assert 0.35 < np.mean(replayed < 1000) < 0.65


def test_a_full_batch_rule_takes_one_step_for_old_and_new():
    inner = bpnet.ResilientBackpropagationLearning(small_network())
    teacher = bpnet.RehearsalLearning(inner, 10, seed=0)
    for seed in range(2):
        data = data_for(inner.network, 50, seed)
        expected = inner.network.gradient(*data)[0]
        assert teacher.run_epoch(*data) == expected
    assert snapshot(inner)["steps"] == 2


def test_a_divergence_undoes_the_wrapped_learner_and_the_reservoir():
    network = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 3, 5, 2, seed=0)
    teacher = bpnet.RehearsalLearning(bpnet.GradientDescentLearning(network, 1), 10, seed=0)
    before = snapshot(teacher), snapshot(teacher.learner)
    with pytest.raises(bpnet.DivergenceError):
        teacher.run_epoch(*numbered(10**6, 1000))
    np.testing.assert_equal((snapshot(teacher), snapshot(teacher.learner)), before)
