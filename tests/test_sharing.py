"""A model that is copied, forked or computed while another thread trains it."""

import copy
import io
import pickle
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse
from support import OwnSteps, data_for, run_python, small_network, snapshot

import bpnet
from bpnet.sklearn import MLPRegressor

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or interval timers")


@contextmanager
def repeating(call):
    """Call it again and again on another thread, which is switched to often."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.is_set():
            call()

    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


def reloaded(teacher):
    teacher.save(file := io.BytesIO())
    return bpnet.load(file)


@pytest.mark.parametrize(
    "take",
    [
        reloaded,
        copy.deepcopy,
        lambda teacher: pickle.loads(pickle.dumps(teacher)),
        lambda teacher: pickle.loads(pickle.dumps((teacher.network, teacher)))[1],
    ],
    ids=["file", "deep copy", "pickle", "pickle with the network first"],
)
def test_a_copy_is_of_one_moment(take):
    def make():
        return bpnet.RehearsalLearning(bpnet.AdamLearning(small_network(), seed=0), 5, seed=0)

    teacher, serial, data = make(), make(), data_for(small_network(), 30)
    with repeating(lambda: teacher.run_epoch(*data)):
        copies = [take(teacher)]
        while len({snapshot(each)["steps"] for each in copies}) < 20:
            copies.append(take(teacher))
    for twin in copies:
        while snapshot(serial)["steps"] < snapshot(twin)["steps"]:
            serial.run_epoch(*data)
        np.testing.assert_equal(snapshot(twin), snapshot(serial))


def test_a_save_that_arrives_as_a_sparse_epoch_begins_waits_its_turn(monkeypatch):
    teacher, file = bpnet.BackPropagationLearning(small_network()), io.BytesIO()
    x, t = data_for(teacher.network, 5)
    data, reach = (scipy.sparse.csr_array(x), t), type(teacher)._reach
    epoch = threading.Thread(target=teacher.run_epoch, args=data, daemon=True)
    save = threading.Thread(target=teacher.save, args=[file], daemon=True)

    def reach_once_the_save_waits(self, samples):
        if save.ident is None:
            save.start()
        while not self._state.guard._has_reader:
            save.join(0.001)
        return reach(self, samples)

    monkeypatch.setattr(type(teacher), "_reach", reach_once_the_save_waits)
    epoch.start()
    epoch.join(30)
    assert not epoch.is_alive()
    save.join()
    np.testing.assert_equal(snapshot(bpnet.load(file)), snapshot(teacher))


def test_an_estimators_pickle_is_of_one_moment():
    x, t = data_for(small_network(), 30)
    model, serial = (MLPRegressor(shuffle=False, random_state=0).partial_fit(x, t) for _ in "ab")
    with repeating(lambda: model.partial_fit(x, t)):
        copies = []
        while len({each.t_ for each in copies}) < 20:
            copies.append(pickle.loads(pickle.dumps(model)))
    for twin in copies:
        while serial.t_ < twin.t_:
            serial.partial_fit(x, t)
        np.testing.assert_equal(
            (twin.coefs_, twin.loss_curve_), (serial.coefs_, serial.loss_curve_)
        )


def test_compute_on_another_thread_does_not_disturb_the_classic_steps(both):
    class Disturbed(OwnSteps):
        def calculate_error(self, target):
            output = self.network.output
            (other := threading.Thread(target=self.network.compute, args=[[9, 9, 9]])).start()
            other.join()
            assert np.array_equal(self.network.output, output)
            return super().calculate_error(target)

    disturbed, alone = Disturbed(small_network(both)), OwnSteps(small_network(both))
    data = data_for(alone.network, 5)
    assert disturbed.run_epoch(*data) == alone.run_epoch(*data)
    np.testing.assert_equal(snapshot(disturbed), snapshot(alone))


def test_a_subclass_may_copy_the_network_between_its_steps():
    class Keeping(bpnet.BackPropagationLearning):
        def update_network(self):
            super().update_network()
            self.kept = copy.deepcopy(self.network)

    teacher = Keeping(small_network())
    teacher.run_epoch(*data_for(teacher.network, 5))
    assert np.array_equal(teacher.kept.get_parameters(), teacher.network.get_parameters())


@posix_only
def test_saving_from_a_signal_handler_halfway_through_an_epoch_is_refused():
    message = run_python("""
        import io, signal, numpy as np, bpnet
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 2, 500, 500, 1, seed=0)
        x, t = np.broadcast_to(1.0, (10**8, 2)), np.broadcast_to(0.5, (10**8, 1))
        signal.signal(signal.SIGALRM, lambda *_: network.save(io.BytesIO()))
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            bpnet.AdamLearning(network).run_epoch(x, t)
        except RuntimeError as error:
            print(error)
        network.save(io.BytesIO())
    """)
    assert "signal handler" in message


@posix_only
def test_a_child_forked_while_another_thread_trains_has_the_model_from_before_that_call():
    run_python("""
        import io, os, signal, threading, numpy as np, bpnet
        halfway, forked = threading.Event(), threading.Event()

        class Pausing(bpnet.BackPropagationLearning):
            def update_network(self):
                super().update_network()
                halfway.set()
                forked.wait()

        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 1, 3, 1, seed=0)
        before = network.get_parameters()
        threading.Thread(target=Pausing(network).run_epoch, args=([[1], [2]], [1, 0])).start()
        halfway.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            unchanged = np.array_equal(network.get_parameters(), before)
            network.save(io.BytesIO())
            bpnet.BackPropagationLearning(network).run([1], 1)
            os._exit(not unchanged)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """)


@posix_only
def test_ctrl_c_stops_restarts_on_threads_halfway_through_an_epoch():
    run_python("""
        import signal, threading, numpy as np, bpnet
        bpnet.set_threads(2)
        network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 2, 1000, 1000, 1, seed=0)
        x, t = np.broadcast_to(1.0, (10**8, 2)), np.broadcast_to(0.5, (10**8, 1))
        before = network.get_parameters()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        try:
            bpnet.train(bpnet.AdamLearning(network), x, t, restarts=4, shuffle=False)
        except KeyboardInterrupt:
            assert np.array_equal(network.get_parameters(), before)
            assert threading.active_count() == 1
        else:
            raise SystemExit("the call ended by itself")
    """)


def test_restarts_and_their_batches_share_one_thread_limit(monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr("threading.Thread.start", lambda self: started.append(start(self)))
    bpnet.set_threads(4)
    network = bpnet.ActivationNetwork(bpnet.TanhFunction(), 300, 300, 1, seed=0)
    teacher, data = bpnet.AdamLearning(network, batch_size=256), data_for(network, 1024)
    bpnet.train(teacher, *data, epochs=1, restarts=4)
    assert 1 <= len(started) <= 4
