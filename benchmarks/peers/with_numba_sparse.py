"""Loops that touch only the weights of stored values, compiled by Numba. They have no momentum.

`first` is the first layer's weights, inputs × neurons. `upper` holds its thresholds, then each
later layer's weights, neurons × inputs, and thresholds. `y` holds every layer's outputs in turn.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numba
import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.timing import Contestant

compiled = partial(numba.njit, fastmath=True, error_model="numpy")
F32 = np.float32


@compiled(inline="always")
def add_scaled(total: Any, factor: Any, part: Any) -> None:
    for i in range(len(part)):
        total[i] += factor * part[i]


@compiled()
def forward(x: Any, row: int, sizes: Any, first: Any, upper: Any, y: Any) -> Any:
    values, columns, starts = x
    sums, at, place = y[: sizes[0]], sizes[0], 0
    for j in range(len(sums)):
        sums[j] = upper[j]
    for k in range(starts[row], starts[row + 1]):
        add_scaled(sums, values[k], first[columns[k]])
    for neurons in sizes[1:]:
        below, place = sums, place + len(sums)
        sums, inputs = y[place : place + neurons], len(below)
        for i in range(inputs):
            below[i] = max(below[i], F32(0))
        for j in range(neurons):
            total, weights = upper[at + neurons * inputs + j], upper[at + j * inputs :]
            for i in range(inputs):
                total += weights[i] * below[i]
            sums[j] = total
        at += neurons * (inputs + 1)
    most = sums.max()
    for j in range(len(sums)):
        sums[j] = np.exp(sums[j] - most)
    sums /= sums.sum()
    return sums


@compiled()
def backward(target: Any, sizes: Any, upper: Any, y: Any, e: Any, out: Any, factor: Any) -> None:
    """Fill the errors `e`, and add `factor` times the upper gradient to `out`."""
    at, place = len(upper), len(y) - sizes[-1]
    e[:] = 0
    for j in range(sizes[-1]):
        e[place + j] = y[place + j] - target[j]
    for layer in range(len(sizes) - 1, 0, -1):
        inputs, neurons = sizes[layer - 1], sizes[layer]
        at -= neurons * (inputs + 1)
        below, errors = y[place - inputs : place], e[place - inputs : place]
        for j in range(neurons):
            start = at + j * inputs
            add_scaled(errors, e[place + j], upper[start : start + inputs])
            add_scaled(out[start:], factor * e[place + j], below)
            out[at + neurons * inputs + j] += factor * e[place + j]
        for i in range(inputs):
            errors[i] *= F32(below[i] > 0)
        place -= inputs
    add_scaled(out, factor, e[: sizes[0]])


@compiled()
def compute(x: Any, sizes: Any, first: Any, upper: Any) -> Any:
    y, outputs = np.empty(sizes.sum(), F32), np.empty((len(x[2]) - 1, sizes[-1]), F32)
    for row in range(len(outputs)):
        for j, output in enumerate(forward(x, row, sizes, first, upper, y)):
            outputs[row, j] = output
    return outputs


@compiled()
def descend(x: Any, sizes: Any, first: Any, upper: Any, t: Any, batch: int, rate: float) -> None:
    (values, columns, starts), factor = x, F32(-rate / batch)
    y, e = np.empty(sizes.sum(), F32), np.empty((batch, sizes.sum()), F32)
    change = upper if batch == 1 else np.zeros_like(upper)
    for start in range(0, len(t), batch):
        rows = range(start, min(start + batch, len(t)))
        for row in rows:
            forward(x, row, sizes, first, upper, y)
            backward(t[row], sizes, upper, y, e[row - start], change, factor)
        for row in rows:
            for k in range(starts[row], starts[row + 1]):
                add_scaled(first[columns[k]], factor * values[k], e[row - start][: sizes[0]])
        if batch > 1:
            add_scaled(upper, F32(1), change)
            change[:] = 0


@compiled(inline="always")
def adam_step(weights: Any, gradient: Any, moments: Any, size: Any) -> None:
    mean, square = moments[0], moments[1]
    for i in range(len(weights)):
        g, gradient[i] = gradient[i], 0
        m, v = F32(0.9) * mean[i] + F32(0.1) * g, F32(0.999) * square[i] + F32(0.001) * g * g
        # A dead neuron's mean would fade into subnormal numbers, which are slow.
        mean[i], square[i] = m * F32(abs(m) > F32(1e-30)), v
        weights[i] -= size * m / (np.sqrt(v) + F32(1e-8))


@compiled()
def lazy_adam(
    x: Any, sizes: Any, first: Any, upper: Any, t: Any, batch: int, rate: float, state: Any
) -> None:
    (values, columns, starts), (steps, first_moments, upper_moments) = x, state
    y, e, gradient = np.empty(sizes.sum(), F32), np.empty(sizes.sum(), F32), np.zeros_like(upper)
    # A batch's gradient has a slot for each column that it touches.
    most = batch * np.diff(starts).max()
    slots, touched = np.full(len(first), -1, np.int32), np.empty(most, np.int32)
    gradients = np.zeros((most, sizes[0]), F32)
    for start in range(0, len(t), batch):
        count = 0
        for row in range(start, min(start + batch, len(t))):
            forward(x, row, sizes, first, upper, y)
            backward(t[row], sizes, upper, y, e, gradient, F32(1 / batch))
            for k in range(starts[row], starts[row + 1]):
                if slots[columns[k]] < 0:
                    slots[columns[k]], touched[count] = count, columns[k]
                    count += 1
                add_scaled(gradients[slots[columns[k]]], values[k] / F32(batch), e[: sizes[0]])
        steps[0] += 1
        size = F32(rate * np.sqrt(1 - 0.999 ** steps[0]) / (1 - 0.9 ** steps[0]))
        adam_step(upper, gradient, upper_moments, size)
        for slot, column in enumerate(touched[:count]):
            adam_step(first[column], gradients[slot], first_moments[column], size)
            slots[column] = -1


def model(case: Case) -> tuple[Any, Array, Array, Array]:
    x: Any = case.inputs
    first, *later = case.first_weights()
    blocks = [np.zeros_like(first[0])]
    for weights in later:
        blocks += [weights.T.ravel(), np.zeros_like(weights[0])]
    return (x.data, x.indices, x.indptr), np.array(case.sizes[1:]), first, np.concatenate(blocks)


def sparse_learning(case: Case) -> Contestant:
    _, _, first, upper = parts = model(case)
    settings = case.targets, case.batch, case.rate
    run = partial(descend, *parts, *settings)
    if case.rule == "adam":
        moments = np.zeros((len(first), 2, first.shape[1]), F32), np.zeros((2, len(upper)), F32)
        run = partial(lazy_adam, *parts, *settings, (np.zeros(1), *moments))
    return Contestant(run, case.rows, partial(compute, *parts))


def sparse_computing(case: Case) -> Contestant:
    return Contestant(partial(compute, *model(case)), case.rows)
