"""What every learner is, and what the built-in ones share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from bpnet._arrays import as_finite
from bpnet._engine import Engine
from bpnet._errors import diverged
from bpnet._losses import Loss, Objective, require_gradient
from bpnet._network import ActivationNetwork
from bpnet._persistent import Persistent
from bpnet._samples import Samples, as_sample, as_samples
from bpnet._settings import Setting, count
from bpnet._types import Array, Data


@runtime_checkable
class Learner(Protocol):
    """All that `train` needs of a learner. Your own needs no base class."""

    @property
    def network(self) -> ActivationNetwork:
        """The network that is being trained."""

    def run(self, input: Data, target: Data) -> float:
        """Update the network from one sample, and return its loss before the update."""

    def run_epoch(
        self, inputs: Data, targets: Data, sample_weight: Data = None, order: Data = None
    ) -> float:
        """Learn from every row, or from those in `order`, and return the summed loss."""


def check_learner(learner: Learner) -> Learner:
    if not (isinstance(learner, Learner) and isinstance(learner.network, ActivationNetwork)):
        raise TypeError(f"expected a learner, with network, run and run_epoch, got {learner!r}")
    return learner


def objective_of(learner: Learner) -> Objective:
    """Return what a learner minimises. A user's own may say so in an attribute ``loss``."""
    if isinstance(learner, Teacher):
        return learner._objective()
    loss = getattr(learner, "loss", None)
    return learner.network._objective(loss if isinstance(loss, Loss) else None)


class Teacher(Persistent, ABC):
    """A built-in learner: it checks its data, and undoes any call that fails."""

    __slots__ = ("_loss", "_memory", "_network", "_paired", "_paired_with", "_written")
    # Whether an epoch is one update, from all its rows.
    _full_batch: ClassVar[bool] = False
    # What the rule remembers between calls: arrays laid out like the parameters, which
    # follow one another in `_memory`, and whole numbers, named by their attributes.
    _arrays: ClassVar[tuple[str, ...]] = ()
    _counters: ClassVar[tuple[str, ...]] = ()

    def __init__(self, network: ActivationNetwork, loss: Loss | None) -> None:
        if not isinstance(network, ActivationNetwork):
            raise TypeError(f"network must be an ActivationNetwork, got {network!r}")
        self._network = network
        self._pair(loss)
        self._memory = network._layout.zeros(len(self._arrays) * network._layout.size)
        # Every buffer that learning writes.
        self._written = [network._parameters, self._memory]

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({', '.join([repr(self._subject), *settings])})"

    @property
    def network(self) -> ActivationNetwork:
        """The network that is being trained."""
        return self._network

    @property
    def _subject(self) -> object:
        """The constructor's first argument."""
        return self._network

    def run(self, input: Data, target: Data) -> float:
        """Update the network from one sample, and return its loss before the update."""
        return self._run(input, target, self._learn)

    def run_epoch(
        self, inputs: Data, targets: Data, sample_weight: Data = None, order: Data = None
    ) -> float:
        """Learn from each row in turn, and return the summed loss.

        Parameters
        ----------
        inputs : matrix, rows × inputs
        targets : matrix, rows × outputs
            A vector will do for one output, or as the class labels of a softmax output.
        sample_weight : vector, optional
            What each row's loss is multiplied by.
        order : vector of row numbers, optional
            The rows to go through, in place of all of them as given.

        Returns
        -------
        float
            The sum of each row's loss before its own update, without any penalty term.

        Raises
        ------
        ValueError, DivergenceError
            The network and the learner are then as they were, as they are after Ctrl-C.
        """
        samples = as_samples(self._network, inputs, targets, sample_weight, order)
        return self._attempt(samples, self._learn)

    @abstractmethod
    def _learn(self, samples: Samples, objective: Objective) -> float:
        """Return the summed loss, or NaN for bad data or a divergence."""

    def _run(
        self, input: Data, target: Data, learn: Callable[[Samples, Objective], float]
    ) -> float:
        """Learn from one sample, and leave its output from before the update in the network."""
        network = self._network
        sample = as_sample(network, input, target)
        with network._lock:
            before = network._trace.copy(), network._traced.copy()
            try:
                network._engine.compute_row(sample.inputs[:][0])
                return self._attempt(sample, learn)
            except BaseException:
                network._trace[...], network._traced[...] = before
                raise

    def _attempt(self, samples: Samples, learn: Callable[[Samples, Objective], float]) -> float:
        network = self._network
        with network._lock:
            objective = self._objective()
            checkpoint = self._checkpoint()
            try:
                error = learn(samples, objective)
                if not math.isfinite(error):
                    samples.check(network, objective)
                    self._roll_back(checkpoint)
                    error = self._learn_again(samples, objective)
                if not math.isfinite(error):
                    raise diverged()
            except BaseException:
                self._roll_back(checkpoint)
                raise
            if samples.names is not None:
                network._input_names = samples.names
            return error

    def _learn_again(self, samples: Samples, objective: Objective) -> float:
        """Retry a failure on good data in a safer way, if the rule has one."""
        return math.nan

    def _checkpoint(self) -> Any:
        # One allocation, which the allocator can hand out again without fresh pages.
        return np.concatenate(self._written), [getattr(self, name) for name in self._counters]

    def _roll_back(self, checkpoint: Any) -> None:
        saved, counters = checkpoint
        for buffer in self._written:
            buffer[...], saved = saved[: len(buffer)], saved[len(buffer) :]
        for name, before in zip(self._counters, counters, strict=True):
            setattr(self, name, before)

    def _check_network(self) -> None:
        """Refuse a network that this rule cannot train."""
        require_gradient(self._network._functions)

    def _pair(self, loss: Loss | None) -> None:
        self._check_network()
        self._paired = self._network._objective(loss)
        self._paired_with: Engine = self._network._engine
        self._loss = loss

    def _objective(self) -> Objective:
        """Return the loss as the kernels take it, paired anew if the functions changed."""
        if self._paired_with is not self._network._engine:
            self._pair(self._loss)
        return self._paired

    def _settings(self) -> dict[str, Any]:
        """Return the keyword arguments that would build this learner anew."""
        owner = type(self)
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(getattr(owner, name, None), Setting)
        }

    def _remembered(self) -> dict[str, Array]:
        buffers = self._memory.reshape(-1, self._network._layout.size)
        return dict(zip(self._arrays, buffers, strict=True))

    def _get_state(self) -> dict[str, Any]:
        """Return a copy of what the rule remembers: numbers, and arrays without padding."""
        flatten = self._network._layout.flatten
        arrays = {name: flatten(buffer) for name, buffer in self._remembered().items()}
        return arrays | {name[1:]: getattr(self, name) for name in self._counters}

    def _set_state(self, state: dict[str, Any]) -> None:
        """Take on what `_get_state` returned, in place. It may come from a damaged file."""
        layout, shape = self._network._layout, (self._network._layout.count,)
        for name, buffer in self._remembered().items():
            layout.unflatten(as_finite(name, state[name], shape, layout.dtype), buffer)
        for name in self._counters:
            most = 2**32 - 1 if name.endswith("seed") else 2**62  # what the kernels can hold
            setattr(self, name, count(name[1:], state[name[1:]], 0, most))

    def _reset(self) -> None:
        """Forget all that was learned, as a new learner with these settings would have."""
        self._memory[...] = 0


class TeacherWithLoss(Teacher):
    """A learner that can follow the gradient of any loss."""

    __slots__ = ()

    @property
    def loss(self) -> Loss | None:
        """The loss; None means cross-entropy on a softmax output, and else squared error."""
        return self._loss

    @loss.setter
    def loss(self, loss: Loss | None) -> None:
        self._pair(loss)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"loss": self._loss}
