"""The kernel interface in plain NumPy: the oracle for every fast path."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bpnet._arrays import Matrix
from bpnet._engine import Model, Rule
from bpnet._losses import Objective
from bpnet._rows import spans
from bpnet._samples import Samples
from bpnet._types import Array
from bpnet.reference._layer import Layer
from bpnet.reference._losses import output_errors
from bpnet.reference._optimizers import dropout_mask, take_step
from bpnet.reference._source import Refused, Source, in_range

# Overflow is reported once, through the result, and not as warnings along the way.
_quiet = np.errstate(all="ignore")


class Signal(NamedTuple):
    """What went into a layer, and what came out."""

    x: Array
    z: Array
    y: Array


class NumpyEngine:
    """Implements `bpnet._engine.Engine`, where its methods are described."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._dtype = model.parameters.dtype
        self._layers = [Layer(plan, model.parameters) for plan in model.plans]
        self._source = Source(model)

    # The four steps. They take a vector, or a matrix of rows.

    def _forward(self, x: Array, masks: Sequence[Array] = ()) -> list[Signal]:
        signals = []
        for index, layer in enumerate(self._layers):
            z, y = layer.forward(x)
            signals.append(Signal(x, z, y))
            x = y * masks[index] if index < len(masks) else y
        return signals

    def _backward(
        self, signals: list[Signal], errors: Array, fused: bool, masks: Sequence[Array] = ()
    ) -> list[tuple[Array, Array | None]]:
        """Return each layer's δ and slope errors, given the errors of the outputs."""
        last = signals[-1]
        found = [(errors, None) if fused else self._layers[-1].backward(last.z, last.y, errors)]
        for index in reversed(range(len(signals) - 1)):
            errors = found[-1][0] @ self._layers[index + 1].weights
            if masks:
                errors *= masks[index]
            found.append(self._layers[index].backward(signals[index].z, signals[index].y, errors))
        return found[::-1]

    def _calculate_error(
        self, signals: list[Signal], target: Array, objective: Objective, weight: float, out: Array
    ) -> float:
        _, z, y = signals[-1]
        losses, errors, fused = output_errors(objective, self._layers[-1], z, y, target)
        found = self._backward(signals, weight * errors, fused)
        for plan, (delta, slope_errors) in zip(self._model.plans, found, strict=True):
            plan.traced_sums(out)[...] = delta
            if slope_errors is not None:
                plan.traced_outputs(out)[...] = slope_errors
        return weight * float(losses.sum())

    def _calculate_updates(
        self, signals: list[Signal], rate: float, momentum: float, errors: Array, updates: Array
    ) -> None:
        gain = rate * (1 - momentum)
        for layer, signal in zip(self._layers, signals, strict=True):
            plan = layer.plan
            updates[layer.span] *= rate * momentum
            step = gain * plan.traced_sums(errors)
            # Transposed, so that the product is laid out as most layers are.
            plan.weights(updates).T[...] += signal.x[:, None] * step
            if self._model.thresholds:
                plan.thresholds(updates)[...] += step
            if layer.kernel == "prelu":
                plan.slopes(updates)[...] += gain * plan.traced_outputs(errors)

    @_quiet
    def update_network(self, updates: Array) -> None:
        self._update_network(updates)

    def _update_network(self, updates: Array) -> None:
        if not self._model.thresholds:
            for plan in self._model.plans:
                plan.thresholds(updates)[...] = 0
        for layer in self._layers:
            self._model.parameters[layer.span] += updates[layer.span]

    # The trace of a single sample.

    def _publish(self, signals: list[Signal]) -> None:
        for plan, signal in zip(self._model.plans, signals, strict=True):
            plan.traced_sums(self._model.trace)[...] = signal.z
            plan.traced_outputs(self._model.trace)[...] = signal.y
        self._model.traced[...] = True

    def _traced(self, x: Array) -> list[Signal]:
        signals, trace = [], self._model.trace
        for plan in self._model.plans:
            signals.append(Signal(x, plan.traced_sums(trace), plan.traced_outputs(trace)))
            x = signals[-1].y
        return signals

    def _unless_diverged(self, error: float, memory: Array) -> float:
        finite = np.isfinite(self._model.parameters).all() and np.isfinite(memory).all()
        return error if finite else math.nan

    # The interface.

    @_quiet
    def compute_row(self, x: object) -> Array | None:
        row = self._source.plain_row(x, self._model.plans[0].inputs, self._model.input_scaling)
        if row is None:
            return None
        signals = self._forward(row)
        self._publish(signals)
        return self._source.outputs(signals[-1].y)

    @_quiet
    def compute(self, inputs: Matrix, outputs: Array) -> bool:
        finite = True
        for rows in spans(len(inputs), self._source.block_rows):
            x = self._source.inputs(inputs[rows])
            finite &= bool(np.isfinite(x).all())
            outputs[rows] = self._source.outputs(self._forward(x)[-1].y)
        return finite

    @_quiet
    def calculate_error(
        self, target: Array, objective: Objective, weight: float, errors: Array
    ) -> float:
        labelled = len(target) != self._model.plans[-1].neurons
        try:
            target = self._source.targets(
                target[0, ...] if labelled else target, labelled, objective
            )
        except Refused:
            return math.nan
        return self._calculate_error(self._traced(np.empty(0)), target, objective, weight, errors)

    @_quiet
    def calculate_updates(
        self, x: Array, rate: float, momentum: float, errors: Array, updates: Array
    ) -> None:
        self._calculate_updates(
            self._traced(self._source.inputs(x)), rate, momentum, errors, updates
        )

    @_quiet
    def learn_row(
        self,
        x: object,
        target: object,
        objective: Objective,
        rate: float,
        momentum: float,
        errors: Array,
        updates: Array,
    ) -> float | None:
        row = self._source.plain_row(x, self._model.plans[0].inputs, self._model.input_scaling)
        wanted = self._source.plain_row(
            target, self._model.plans[-1].neurons, self._model.output_scaling
        )
        if row is None or wanted is None or not in_range(wanted, objective):
            return None
        signals, found = self._forward(row), np.zeros_like(errors)
        error = self._calculate_error(signals, wanted, objective, 1.0, found)
        # While these squares are finite with room to spare, so is any update.
        size = abs(error) + found @ found + sum(signal.x @ signal.x for signal in signals)
        if not size < np.sqrt(np.finfo(self._dtype).max):
            return None
        self._publish(signals)
        errors[...] = found
        self._calculate_updates(signals, rate, momentum, errors, updates)
        self._update_network(updates)
        return error

    @_quiet
    def learn_rows(
        self,
        samples: Samples,
        objective: Objective,
        rate: float,
        momentum: float,
        errors: Array,
        updates: Array,
        form: str,
    ) -> tuple[float, tuple[str, ...]]:
        forms = ("plain",) * len(self._layers)
        error = 0.0
        try:
            for inputs, targets, weights in self._source.blocks(samples, objective):
                for x, target, weight in zip(inputs, targets, weights.tolist(), strict=True):
                    signals = self._forward(x)
                    error += self._calculate_error(signals, target, objective, weight, errors)
                    self._calculate_updates(signals, rate, momentum, errors, updates)
                    self._update_network(updates)
        except Refused:
            return math.nan, forms
        return self._unless_diverged(error, updates), forms

    def _add_gradient(
        self,
        block: tuple[Array, Array, Array],
        objective: Objective,
        gradient: Array | None,
        masks: Sequence[Array] = (),
    ) -> float:
        x, targets, weights = block
        signals = self._forward(x, masks)
        _, z, y = signals[-1]
        losses, errors, fused = output_errors(objective, self._layers[-1], z, y, targets)
        if gradient is not None:
            errors = errors * weights[:, None].astype(self._dtype)
            found = self._backward(signals, errors, fused, masks)
            for plan, signal, (delta, slopes) in zip(
                self._model.plans, signals, found, strict=True
            ):
                plan.weights(gradient).T[...] -= signal.x.T @ delta
                if self._model.thresholds:
                    plan.thresholds(gradient)[...] -= delta.sum(axis=0)
                if slopes is not None:
                    plan.slopes(gradient)[...] -= slopes.sum(axis=0)
        return float(weights @ losses.sum(axis=1))

    @_quiet
    def gradient(self, samples: Samples, objective: Objective, gradient: Array | None) -> float:
        try:
            blocks = self._source.blocks(samples, objective)
            error = sum(self._add_gradient(block, objective, gradient) for block in blocks)
        except Refused:
            return math.nan
        return error if gradient is None or np.isfinite(gradient).all() else math.nan

    def _masks(self, rule: Rule, step: int, first: int, rows: int) -> list[Array]:
        numbers = np.arange(first, first + rows)
        return [
            dropout_mask(rule, step, index, numbers, plan.neurons).astype(self._dtype)
            for index, plan in enumerate(self._model.plans[:-1] if rule.dropout else ())
        ]

    def _descend(self, rule: Rule, step: int, gradient: Array, memory: Array, l2: float) -> None:
        parameters = self._model.parameters
        for layer in self._layers:
            plan = layer.plan
            parts = [(slice(plan.weights_at, plan.thresholds_at), l2, rule.weight_decay)]
            parts.append((slice(plan.thresholds_at, layer.span.stop), 0.0, 0.0))
            for part, penalty, decay in parts:
                w = parameters[part]
                remembered = list(memory.reshape(-1, len(parameters))[:, part])
                take_step(rule, step, w, gradient[part] + penalty * w, remembered, decay)

    @_quiet
    def learn_batches(
        self,
        samples: Samples,
        objective: Objective,
        rule: Rule,
        steps: int,
        memory: Array,
    ) -> tuple[float, int, float, float]:
        error = losses = penalties = 0.0
        try:
            for batch in spans(len(samples.inputs), rule.batch_size, samples.order):
                gradient = np.zeros_like(self._model.parameters)
                loss, weight, rows = 0.0, 0.0, 0
                for block in self._source.blocks(samples, objective, batch):
                    masks = self._masks(rule, steps + 1, rows, len(block[0]))
                    loss += self._add_gradient(block, objective, gradient, masks)
                    weight += float(block[2].sum())
                    rows += len(block[0])
                error += loss
                if weight == 0:
                    continue
                l2 = rule.l2 / weight if rule.scikit_learn else rule.l2
                if rule.scikit_learn:
                    squares = sum(float(np.square(layer.weights).sum()) for layer in self._layers)
                    losses += rows * loss / weight
                    penalties += rows * l2 * squares / 2
                steps += 1
                self._descend(rule, steps, gradient / weight, memory, l2)
        except Refused:
            error = math.nan
        return self._unless_diverged(error, memory), steps, losses, penalties

    def _for_each_output(self, signals: list[Signal]) -> Iterator[list[tuple[Array, Array | None]]]:
        """Yield the derivatives of each output in turn by every layer's sums and slopes."""
        for output in range(self._model.plans[-1].neurons):
            unit = np.zeros_like(signals[-1].y)
            unit[:, output] = 1
            yield self._backward(signals, unit, fused=False)

    @_quiet
    def input_jacobians(self, inputs: Array, results: Array) -> None:
        for rows in spans(len(inputs), self._source.block_rows):
            signals = self._forward(self._source.inputs(inputs[rows]))
            for output, found in enumerate(self._for_each_output(signals)):
                results[rows, output] = found[0][0] @ self._layers[0].weights

    @_quiet
    def linearize(
        self, samples: Samples, objective: Objective, jacobian: Array, residuals: Array
    ) -> bool:
        rows = slice(None) if samples.order is None else samples.order
        try:
            x, targets, weights = self._source.read(samples, rows, objective)
        except Refused:
            return False
        signals, roots = self._forward(x), np.sqrt(weights)[:, None]
        residuals[...] = (roots * (targets - signals[-1].y)).ravel()
        for output, found in enumerate(self._for_each_output(signals)):
            columns = []
            for signal, (delta, slopes) in zip(signals, found, strict=True):
                columns.append((delta[:, :, None] * signal.x[:, None, :]).reshape(len(x), -1))
                columns.append(delta * self._model.thresholds)
                if slopes is not None:
                    columns.append(slopes)
            jacobian[output :: targets.shape[1]] = roots * np.hstack(columns)
        return bool(np.isfinite(residuals).all())
