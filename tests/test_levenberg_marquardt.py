import numpy as np
import pytest
from support import assert_close, data_for, peak_growth

import bpnet


def curve_fitter(library, neurons, seed=0, **options):
    functions = [bpnet.TanhFunction(), bpnet.IdentityFunction()]
    network = library.ActivationNetwork(functions, 1, neurons, 1, seed=seed)
    return bpnet.LevenbergMarquardtLearning(network, **options)


def dense_jacobian(network, x):
    start = network.get_parameters()

    def outputs(parameters):
        network.set_parameters(parameters)
        return network.compute(x).ravel()

    columns = [outputs(start + step) - outputs(start - step) for step in 1e-6 * np.eye(len(start))]
    network.set_parameters(start)
    return np.array(columns).T / 2e-6


@pytest.mark.parametrize("rows", [5, 100, 2500], ids=["few rows", "one chunk", "three chunks"])
@pytest.mark.parametrize("hidden", [bpnet.TanhFunction(), bpnet.PReluFunction()], ids=repr)
def test_a_step_is_the_dense_solve(every, rows, hidden):
    network = every.ActivationNetwork([hidden, bpnet.SigmoidFunction()], 3, 11, 2, seed=0)
    x, t = data_for(network, rows)
    weights = np.random.default_rng(0).uniform(0, 2, rows)
    roots, start = np.sqrt(np.repeat(weights, 2)), network.get_parameters()
    jacobian = roots[:, None] * dense_jacobian(network, x)
    residuals = roots * (t - network.compute(x)).ravel()
    teacher = bpnet.LevenbergMarquardtLearning(network)
    teacher.damping = 5
    assert teacher.run_epoch(x, t, weights) == pytest.approx(residuals @ residuals / 2)
    expected = np.linalg.solve(jacobian.T @ jacobian + 5 * np.eye(len(start)), residuals @ jacobian)
    assert_close(network.get_parameters() - start, expected, 1e-6)


@pytest.mark.filterwarnings("ignore:target_error")
def test_most_seeds_fit_the_sinc():
    x = np.linspace(-3, 3, 100)[:, None]
    options = {"epochs": 500, "target_error": 1e-7}
    runs = [bpnet.train(curve_fitter(bpnet, 12, s), x, np.sinc(x), **options) for s in range(10)]
    assert sum(run.stop_reason == "target_error" for run in runs) >= 8


@pytest.mark.parametrize("rows", [25, 100], ids=["fewer rows than weights", "more"])
def test_bayesian_regularization_fits_the_signal_and_not_the_noise(rows):
    x, grid = np.linspace(-1, 1, rows)[:, None], np.linspace(-1, 1, 500)[:, None]
    misses = {False: [], True: []}
    for bayesian, found in misses.items():
        for seed in range(5):
            noisy = np.sin(4 * x) + np.random.default_rng(seed).normal(0, 0.2, x.shape)
            teacher = curve_fitter(bpnet, 20, seed, bayesian=bayesian)
            bpnet.train(teacher, x, noisy, epochs=200)
            found.append(np.mean((teacher.network.compute(grid) - np.sin(4 * grid)) ** 2))
    assert max(misses[True]) < 0.02
    assert np.median(misses[True]) < np.median(misses[False]) / 2
    assert 3 < teacher.effective_parameters < 15


@pytest.mark.parametrize("bayesian", [False, True])
@pytest.mark.parametrize("size", [1, 1e8])
def test_it_recovers_from_duplicate_columns_and_ends_on_an_exact_fit(both, bayesian, size):
    x = np.repeat(np.linspace(-size, size, 20)[:, None], 2, axis=1)
    network = both.ActivationNetwork(bpnet.IdentityFunction(), 2, 1, seed=0)
    teacher = bpnet.LevenbergMarquardtLearning(network, bayesian=bayesian)
    for slope in (3, -5):  # having converged must not leave it stuck
        errors = bpnet.train(teacher, x, slope * x[:, 0], epochs=100).errors
        assert errors[-1] < 1e-20 * errors[0]


def test_a_huge_network_is_refused_before_anything_is_allocated():
    with pytest.raises(ValueError, match=r"95,901 parameters.* 74 GB.*AdamLearning"):
        bpnet.LevenbergMarquardtLearning(bpnet.ActivationNetwork(bpnet.TanhFunction(), 957, 100, 1))


def test_the_jacobian_is_never_held_whole(both):
    setup = f"""
        import {both.__name__} as bpnet
        network = bpnet.ActivationNetwork(bpnet.SigmoidFunction(), 3, 5, 2, seed=0)
        x, t = np.random.default_rng(0).random((200_000, 3)), np.full((200_000, 2), 0.3)
        teacher = bpnet.LevenbergMarquardtLearning(network)
        teacher.run_epoch(x[:99], t[:99])
    """
    assert peak_growth(setup, "teacher.run_epoch(x, t)") < 400_000 * 32 * 8 / 5
