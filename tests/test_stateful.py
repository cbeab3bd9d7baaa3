"""Random sequences of public calls, good and bad, made on both versions at once."""

import copy
import io
import re

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)  # fmt: skip
from support import ALL_FUNCTIONS, Softplus, assert_close, data_for, designs

import bpnet
import bpnet.reference

# Rules with gentle settings, under which rounding errors do not grow. RPROP and the perceptron
# turn a rounding error into a whole step, so they have tests of their own.
MAKERS = [
    lambda n: bpnet.BackPropagationLearning(n, 0.002, 0.5),
    lambda n: bpnet.DeltaRuleLearning(n, 0.002),
    lambda n: bpnet.GradientDescentLearning(n, 0.001, batch_size=9, dropout=0.2, seed=0),
    lambda n: bpnet.AdamLearning(n, epsilon=0.01, weight_decay=0.1, loss=bpnet.HuberLoss()),
    lambda n: bpnet.RehearsalLearning(bpnet.BackPropagationLearning(n, 0.002), 5, seed=0),
]
SEEDS, ROWS = st.integers(0, 9), st.sampled_from([1, 2, 8, 17, 40])
JUNK = st.sampled_from(
    [None, "x", [], [[]], [[1], [1, 2]], {}, object, 2**80, -1, np.nan, 1j, np.zeros((2, 0, 3))]
)


class Twins(RuleBasedStateMachine):
    @initialize(design=designs([np.float64]))
    def build(self, design):
        self.networks = list(design.twins())
        self.teachers = [MAKERS[0](network) for network in self.networks]

    def on_both(self, call):
        """The two must give the same numbers, or refuse alike and change nothing."""
        outcomes = []
        for teacher in self.teachers:
            before = teacher.network.get_parameters()
            try:
                outcomes.append(call(teacher))
            except (ValueError, TypeError, RuntimeError) as error:
                outcomes.append(repr(error))
                assert np.array_equal(teacher.network.get_parameters(), before)
        if any(outcome is None or isinstance(outcome, str) for outcome in outcomes):
            assert outcomes[0] == outcomes[1]
        else:
            assert_close(*outcomes, 1e-7)

    def data(self, rows, seed):
        return data_for(self.teachers[0].network, rows, seed)

    @rule(make=st.sampled_from(MAKERS))
    def change_learner(self, make):
        try:
            self.teachers = [make(teacher.network) for teacher in self.teachers]
        except ValueError as error:
            assert (
                "one layer" in str(error) or "Perceptron" in str(error) or "softmax" in str(error)
            )

    @rule(
        function=st.sampled_from([*ALL_FUNCTIONS[:-3], *ALL_FUNCTIONS[-2:], Softplus()]), at=SEEDS
    )
    def change_function(self, function, at):
        at %= len(self.networks[0].layers)
        self.on_both(lambda t: t.network.layers[at].set_activation_function(function))

    @rule(seed=SEEDS, outputs=st.booleans())
    def scale(self, seed, outputs):
        x, t = self.data(30, seed)
        self.on_both(lambda each: each.network.fit_scaling(x, t if outputs else None))

    @rule(seed=SEEDS)
    def randomize(self, seed):
        self.on_both(lambda t: t.network.randomize(seed=seed))

    @rule(rows=ROWS, seed=SEEDS, weighted=st.booleans(), spoiled=st.booleans())
    def run_epoch(self, rows, seed, weighted, spoiled):
        x, t = self.data(rows, seed)
        x[-1, -1] = np.inf if spoiled else x[-1, -1]
        self.on_both(lambda each: each.run_epoch(x, t, t[:, 0].round() if weighted else None))

    @rule(seed=SEEDS)
    def run(self, seed):
        (x,), (t,) = self.data(1, seed)
        self.on_both(lambda each: each.run(x, t))

    @rule(seed=SEEDS)
    def step_by_hand(self, seed):
        (x,), (t,) = self.data(1, seed)
        if isinstance(self.teachers[0], bpnet.BackPropagationLearning):
            self.on_both(lambda each: each.network.compute(x))
            self.on_both(lambda each: each.calculate_error(t))
            self.on_both(lambda each: each.calculate_updates(x))
            self.on_both(lambda each: each.update_network())

    @rule(seed=SEEDS)
    def train(self, seed):
        data, options = self.data(12, seed), {"epochs": 1, "validation": 0.3, "seed": seed}
        self.on_both(lambda each: bpnet.train(each, *data, **options).validation_errors)

    @rule(rows=ROWS, seed=SEEDS)
    def look(self, rows, seed):
        x, t = self.data(rows, seed)
        self.on_both(lambda each: each.network.compute(x))
        self.on_both(lambda each: each.network.jacobian(x[0]))
        self.on_both(lambda each: each.network.gradient(x, t)[1])

    @rule(junk=JUNK, position=st.integers(0, 3))
    def pass_junk(self, junk, position):
        arguments = [*self.data(2, 0), None, None]
        arguments[position] = junk
        self.on_both(lambda each: each.run_epoch(*arguments))
        self.on_both(lambda each: each.run(junk, junk))
        self.on_both(lambda each: each.network.compute(junk))
        self.on_both(lambda each: each.network.set_parameters(junk))

    @rule(threads=st.integers(1, 3))
    def set_threads(self, threads):
        bpnet.set_threads(threads)

    @rule(through_file=st.booleans())
    def copy(self, through_file):
        for index, library in enumerate((bpnet, bpnet.reference)):
            try:
                copied = copy.deepcopy(self.teachers[index])
                if through_file:
                    copied.save(file := io.BytesIO())
            except ValueError as error:
                assert re.search("Perceptron|softmax|pickle", str(error))
            else:
                self.teachers[index] = library.load(file) if through_file else copied

    @invariant()
    def agree(self):
        assert_close(*(teacher.network.get_parameters() for teacher in self.teachers), 1e-7)


def test_both_versions_stay_in_step(kernel):
    run_state_machine_as_test(Twins, settings=settings(stateful_step_count=20))
