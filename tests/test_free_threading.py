"""Threads that share one model. These races are rare with a GIL, and common without one."""

import io
import pickle
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from support import data_for, run_python, small_network, snapshot

import bpnet
from bpnet.sklearn import MLPRegressor


def together(*calls, times=500):
    """Repeat each call on a thread of its own, from one moment on."""
    start, interval = Barrier(len(calls)), sys.getswitchinterval()

    def repeat(call):
        start.wait()
        for _ in range(times):
            call()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(repeat, calls))
    finally:
        sys.setswitchinterval(interval)


def unchanging(call):
    """Return a check that `call` gives what it gives now."""
    expected = call()

    def check():
        assert np.array_equal(call(), expected)

    return check


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL")
def test_no_build_turns_the_gil_back_on(kernel):
    enabled = run_python("""
        import sys, bpnet
        for dtype in ("float64", "float32"):
            bpnet.ActivationNetwork(bpnet.TanhFunction(), 2, 1, dtype=dtype).compute([0, 1])
        print(sys._is_gil_enabled())
    """)
    assert enabled.split() == ["False"]


def test_each_thread_has_its_own_scratch_and_trace():
    network = small_network()
    x = data_for(network, 4)[0]

    def checks(row):
        return unchanging(lambda: [network.compute(row), network.output])

    batches = (unchanging(lambda rows=rows: network.compute(x[:rows])) for rows in (2, 4))
    together(*map(checks, x), *batches, times=5000)


def test_each_thread_has_its_own_loss():
    network = small_network()
    data = data_for(network, 2)
    losses = bpnet.SquaredLoss(), bpnet.AbsoluteLoss(), bpnet.HuberLoss(0.1), None
    checks = (unchanging(lambda f=f: network.gradient(*data, loss=f)[1]) for f in losses)
    together(*checks, times=2000)


def test_a_list_may_change_while_it_is_read():
    network, row = small_network(), [0.5] * 3
    expected = network.compute(row)

    def refill():
        row.clear()
        row.extend([float("0.5") for _ in range(3)])

    def compute():
        output = network._state.engine.compute_row(row)  # NumPy would read a refused list again
        assert output is None or np.array_equal(output, expected)

    together(refill, compute, times=50_000)


def test_no_step_is_lost_among_threads_that_run_compute_and_save():
    shared, serial = (bpnet.BackPropagationLearning(small_network()) for _ in "ab")
    (x,), (t,) = data_for(shared.network, 1)
    together(
        *[lambda: shared.run(x, t)] * 2,
        lambda: shared.network.compute(x),
        lambda: shared.save(io.BytesIO()),
        times=300,
    )
    for _ in range(600):
        serial.run(x, t)
    np.testing.assert_equal(snapshot(shared), snapshot(serial))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimator_is_whole_while_it_is_refitted():
    x, t = data_for(small_network(), 5)
    model = MLPRegressor(hidden_layer_sizes=3, max_iter=2, random_state=0).fit(x, t)
    together(
        lambda: model.fit(x, t),
        unchanging(lambda: [model.predict(x) for _ in range(10)]),
        unchanging(lambda: pickle.loads(pickle.dumps(model)).predict(x)),
        times=100,
    )
