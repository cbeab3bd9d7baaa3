"""Threads, fork, Ctrl-C, the floating-point mode and memory."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from support import (
    DIFFERENTIABLE,
    LEARNERS,
    data_for,
    name_of,
    peak_growth,
    run_python,
    small_network,
    snapshot,
)

import bpnet
from bpnet._basics.threads import _container_quota

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or interval timers")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("function", DIFFERENTIABLE[:-1:2] + DIFFERENTIABLE[-3:-2], ids=name_of)
def test_any_number_of_threads_gives_the_same_bits(kernel, monkeypatch, function, dtype):
    started = []
    start = threading.Thread.start
    monkeypatch.setattr("threading.Thread.start", lambda self: started.append(start(self)))

    def results(threads):
        bpnet.set_threads(threads)
        functions = [function] * 3 + [bpnet.SoftmaxFunction()]
        network = bpnet.ActivationNetwork(functions, 301, 203, 3, 11, 5, seed=0, dtype=dtype)
        x, t = data_for(network, 1000)
        sparse = scipy.sparse.csr_array(np.where(x > 2, x, 0))
        teacher = bpnet.AdamLearning(network, batch_size=333, dropout=0.1, l2=0.01, seed=0)
        errors = [teacher.run_epoch(x, t, t[:, 0]), teacher.run_epoch(sparse, t)]
        return errors, snapshot(teacher), network.compute(x), network.gradient(x, t)

    expected = results(1)
    assert not started
    for threads in (2, 5):
        np.testing.assert_equal(results(threads), expected)
    assert started


@pytest.mark.parametrize("width", [5, 300], ids=["with the GIL", "without"])
def test_eight_threads_computing_get_the_serial_results(both, width):
    network = both.ActivationNetwork(bpnet.TanhFunction(), 200, width, 3, seed=0)
    x = data_for(network, 400)[0]
    work = [*x, *np.split(x, 40)]
    expected = [network.compute(each) for each in work]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(network.compute, work)), expected)


@pytest.mark.parametrize("make", LEARNERS.values(), ids=LEARNERS)
def test_threads_that_train_one_learner_take_turns(both, make):
    shared, serial = make(small_network(both)), make(small_network(both))
    data = data_for(shared.network, 200)
    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(lambda _: shared.run_epoch(*data), range(8)))
    assert sorted(errors) == sorted(serial.run_epoch(*data) for _ in range(8))
    np.testing.assert_equal(snapshot(shared), snapshot(serial))


def test_threadpoolctls_limit_is_respected():
    environment = {name: v for name, v in os.environ.items() if not name.endswith("_NUM_THREADS")}
    code = """
        import bpnet, threadpoolctl
        bpnet.set_threads(3)
        with threadpoolctl.threadpool_limits(1):
            print(bpnet.get_threads())
        print(bpnet.get_threads(), len(threadpoolctl.threadpool_info()))
    """
    inside, outside, libraries = map(int, run_python(code, env=environment).split())
    if libraries == 0 or os.cpu_count() == 1:
        pytest.skip("threadpoolctl has nothing to limit here")
    assert (inside, outside) == (1, 3)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, np.inf),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, np.inf),
        ({}, np.inf),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert _container_quota(tmp_path) == cores


@posix_only
def test_a_forked_child_trains_on_more_threads_than_cores():
    run_python("""
        import os, numpy as np, bpnet
        bpnet.set_threads(4 * os.cpu_count())
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 300, 300, 1, seed=0)
        teacher, x = bpnet.AdamLearning(network, batch_size=256), np.ones((2048, 300))
        first = teacher.run_epoch(x, np.zeros(2048))
        child = os.fork()
        if child == 0:
            os._exit(not teacher.run_epoch(x, np.zeros(2048)) != first)
        assert os.waitpid(child, 0)[1] == 0
    """)


@posix_only
@pytest.mark.parametrize(
    "call",
    [
        "bpnet.BackPropagationLearning(network).run_epoch(x, t)",
        "bpnet.AdamLearning(network, batch_size=256).run_epoch(x, t)",
        "bpnet.ResilientBackpropagationLearning(network).run_epoch(x, t)",
        "network.compute(x)",
        "model.fit(x[:2000], t[:2000, 0])",
    ],
)
def test_ctrl_c_ends_a_call_that_would_take_many_minutes(call):
    run_python(f"""
        import signal, numpy as np, bpnet, bpnet.sklearn
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 2, 1500, 1500, 1, seed=0)
        model = bpnet.sklearn.MLPRegressor(max_iter=10**9, n_iter_no_change=np.inf)
        x, t = np.broadcast_to(1.0, (10**8, 2)), np.broadcast_to(0.5, (10**8, 1))
        before = network.get_parameters()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            {call}
        except KeyboardInterrupt:
            assert np.array_equal(network.get_parameters(), before)
            usable = model.network_ if hasattr(model, "coefs_") else network
            assert np.isfinite(usable.compute(x[:2])).all()
        else:
            raise SystemExit("the call ended by itself")
    """)


def test_training_flushes_subnormals_and_restores_the_callers_mode(kernel):
    network = small_network(dtype=np.float32)
    x, t = data_for(network, 1000)
    teacher = bpnet.AdamLearning(network, batch_size=1, beta2=0.99)
    teacher.run_epoch(x, t)
    x[:, 0] = 0
    for _ in range(49):
        teacher.run_epoch(x, t)
    bpnet.BackPropagationLearning(network).run(x[0], t[0])
    tiny = np.finfo(np.float32).tiny
    for name in ("mean", "mean_square"):
        values = abs(snapshot(teacher)[name])
        assert (values == 0).any()
        assert not ((values > 0) & (values < tiny)).any()
    assert tiny / np.float32(4) > 0


@pytest.mark.parametrize("dtype", ["float64", "uint8"])
def test_the_data_is_never_copied_whole(both, dtype):
    setup = f"""
        import {both.__name__} as bpnet
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 2000, 1, seed=0)
        x, t = np.ones((8000, 2000), "{dtype}"), np.linspace(0, 1, 8000)
    """
    code = """
        network.fit_scaling(x)
        bpnet.train(bpnet.AdamLearning(network), x, t, epochs=1, validation=0.2)
        network.compute(x)
    """
    assert peak_growth(setup, code) < 8000 * 2000 * 8 / 3


def test_the_peak_counts_the_cores_own_scratch():
    setup = """
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 2, 50_000, 1, seed=0)
        x = np.ones((240, 2))
    """
    assert peak_growth(setup, "network.compute(x)") > 48 * 50_000 * 8 * 0.9


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="reads /proc")
def test_a_million_calls_leak_nothing():
    pages = run_python("""
        import numpy as np, bpnet
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 2, 3, 1)
        wide = bpnet.ActivationNetwork(bpnet.ReluFunction(), 2, 600, 1)  # too wide for the stack
        teacher, adam = bpnet.BackPropagationLearning(network), bpnet.AdamLearning(network)
        x, t = np.ones((2, 2)), np.zeros((2, 1))

        def resident_after(rounds):
            for _ in range(rounds):
                network.compute(x[0]), network.compute([1, 2]), network.compute(x)
                wide.compute(x[0])
                teacher.run(x[0], t[0]), teacher.run_epoch(x, t), adam.run_epoch(x, t)
                try:
                    network.compute("x")
                except TypeError:
                    pass
            return int(open("/proc/self/statm").read().split()[1])

        warm = resident_after(5000)
        print(resident_after(125_000) - warm)
    """)
    assert int(pages) < 100  # four bytes a round
