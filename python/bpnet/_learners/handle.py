"""One way to drive any learner, built in or a user's own."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from bpnet._basics.errors import diverged
from bpnet._basics.types import Data
from bpnet._data.arrays import Sparse
from bpnet._data.samples import Samples
from bpnet._files.registry import name_of
from bpnet._learners.protocol import Learner, check_learner
from bpnet._learners.teacher import Teacher
from bpnet._model.network import state_of
from bpnet._model.transaction import Restorable, Snapshot
from bpnet._parts.losses import Objective
from bpnet._parts.objectives import is_loss


class Handle:
    """What the training loop and rehearsal need of a learner, beyond its three public members."""

    def __init__(self, learner: Learner) -> None:
        self.learner = check_learner(learner)
        self.state = state_of(learner.network)
        self._teacher = teacher = learner if isinstance(learner, Teacher) else None
        self.is_built_in = name_of(type(learner)) is not None
        self.full_batch = teacher is not None and teacher._full_batch
        self.memories = [] if teacher is None else teacher._memories()
        self.owners: list[Restorable] = [self.state, *self.memories]

    def objective(self) -> Objective:
        """Return what it minimises. A user's own may say so in an attribute ``loss``."""
        if self._teacher is not None:
            return self._teacher._objective()
        loss = getattr(self.learner, "loss", None)
        return self.state.objective(loss if is_loss(loss) else None)

    @property
    def knows_loss(self) -> bool:
        """Whether `objective` is surely what the learner's own errors measure."""
        return self._teacher is not None or is_loss(getattr(self.learner, "loss", None))

    @property
    def innermost(self) -> Any:
        """The learner itself, or the one that it wraps."""
        return self._objects()[1]

    def offer_seed(self, rng: np.random.Generator) -> None:
        """Seed a learner that its user left unseeded, and draw nothing from `rng` to do so."""
        for index, memory in enumerate(self.memories):
            memory.offer_seed(zlib.crc32(repr(rng.bit_generator.state).encode(), index))

    def snapshot(self) -> Snapshot:
        with self.state.guard.lock:
            return Snapshot(self.owners)

    def restore(self, snapshot: Snapshot) -> None:
        with self.state.guard.lock:
            snapshot.restore(self.owners)

    def epoch_on(self, inputs: Data, targets: Data, rows: Samples) -> Callable[[Samples], float]:
        """Return a function that runs an epoch on these rows, in any order."""
        run_epoch = self.learner.run_epoch
        if self._teacher is not None and getattr(run_epoch, "__func__", None) is Teacher.run_epoch:
            return self._teacher._epoch
        # A user's code may check nothing, and knows only SciPy's matrices.
        rows.check(self.state.schema, self.objective())
        x, t = (each.compressed if isinstance(each, Sparse) else each for each in (inputs, targets))

        def learn(samples: Samples) -> float:
            error = float(run_epoch(x, t, sample_weight=samples.sample_weight, order=samples.order))
            if not math.isfinite(error):
                raise diverged()
            self.state.change(lambda: self.state.note_learning(samples))
            return error

        # It runs without the lock, since it may hand the network to threads of its own.
        return lambda samples: self.snapshot().unless_it_raises(lambda: learn(samples))

    def restart(self, rng: np.random.Generator) -> None:
        """Draw new weights for the layers that learn, and forget all about the old ones."""
        layers = [index for index, frozen in enumerate(self.state.layout.frozen) if not frozen]
        self.state.change(lambda: self.state.randomize(layers, None, rng))
        for memory in self.memories:
            memory.reset()

    def adopt(self, twin: Handle) -> None:
        """Become what a deep copy of this learner has become. Views of the weights stay live."""
        pairs = list(zip(self._objects(), twin._objects(), strict=True))
        # The copy's attributes must end up referring to the originals.
        originals: dict[int, Any] = {id(theirs): ours for ours, theirs in pairs}
        with self.state.guard.lock:
            self.state.record = twin.state.record  # first, since a loss may need the functions
            for ours, theirs in pairs:
                if isinstance(theirs, Teacher):
                    for name, value in theirs._settings().items():
                        setattr(ours, name, value)
                if hasattr(theirs, "__dict__"):
                    vars(ours).update(copy.deepcopy(vars(theirs), originals))
            self.restore(twin.snapshot())

    def _objects(self) -> list[Any]:
        learners = [self.learner] if self._teacher is None else self._teacher._chain()
        return [self.learner.network, *learners]
