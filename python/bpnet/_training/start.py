"""What `train` does to a model before the first epoch, and takes back if that never ends."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from bpnet._learners.handle import Handle
from bpnet._model.transaction import Snapshot
from bpnet._training.assessment import entry_of
from bpnet._training.auto_scaling import Scaler
from bpnet._training.run import Plan


class Start:
    def __init__(self, handle: Handle, scaler: Scaler) -> None:
        self._handle, self._scaler = handle, scaler
        self._before: Snapshot | None = None
        self._prepared: Snapshot | None = None

    def prepare(self, plan: Plan, rng: np.random.Generator | None, checked: set[Hashable]) -> None:
        """Scale the model and seed the learner. `checked` spares like models the same check."""
        handle, state = self._handle, self._handle.state
        scalings = self._scaler.scalings_for(state)
        if any(scalings):
            self._before = handle.snapshot()
            state.change(lambda: self._scaler.apply(state, *scalings))
            self._prepared = handle.snapshot()
        if plan.validation is not None:
            schema, objective = state.schema, handle.objective()
            scaled = id(schema.input_scaling), id(schema.output_scaling), schema.dtype
            if (key := (id(plan.validation), scaled, entry_of(objective))) not in checked:
                plan.validation.check(schema, objective)
                checked.add(key)
        if rng is not None:
            handle.offer_seed(rng)

    def undo_if_nothing_was_learned(self) -> None:
        before, prepared = self._before, self._prepared
        if before is not None and (prepared is None or prepared.equals(self._handle.snapshot())):
            self._handle.restore(before)
