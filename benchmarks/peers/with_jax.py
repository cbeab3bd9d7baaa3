"""JAX, with a whole epoch compiled as one ``lax.scan`` and its buffers donated."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import compiled_rows
from benchmarks.timing import Contestant

jax.config.update("jax_enable_x64", True)
# We wait for every result, so handing work to another thread would only add to its time.
jax.config.update("jax_cpu_enable_async_dispatch", False)
tree_map = jax.tree.map
HIDDEN = {
    "sigmoid": jax.nn.sigmoid,
    "ReLU": jax.nn.relu,
    "GELU": partial(jax.nn.gelu, approximate=False),
    "tanh GELU": jax.nn.gelu,
    "SiLU": jax.nn.silu,
    "ELU": jax.nn.elu,
    "softplus": jax.nn.softplus,
    "LayerNorm": lambda z, gains, shifts: jax.nn.relu(jax.nn.standardize(z) * gains + shifts),
}


def first_layers(case: Case) -> Any:
    """In NumPy, since JAX would compile each operation for each shape."""
    layers = [[weights, np.zeros_like(weights[0])] for weights in case.first_weights()]
    if case.hidden == "LayerNorm":
        for layer in layers[:-1]:
            layer += [np.ones_like(layer[1]), np.zeros_like(layer[1])]
    return layers


def on_device(arrays: Any) -> Any:
    return jax.device_put(arrays, may_alias=False)


def last_sums(case: Case, layers: Any, x: Any) -> Any:
    for weights, thresholds, *learned in layers[:-1]:
        x = HIDDEN[case.hidden](x @ weights + thresholds, *learned)
    return x @ layers[-1][0] + layers[-1][1]


def forward(case: Case, layers: Any, x: Any) -> Any:
    return (jax.nn.softmax if case.softmax else jax.nn.sigmoid)(last_sums(case, layers, x))


def mean_loss(case: Case, layers: Any, x: Any, target: Any) -> Any:
    z = last_sums(case, layers, x)
    if case.softmax:
        losses = -target * jax.nn.log_softmax(z)
    elif case.classify:
        losses = jax.nn.softplus(z) - target * z
    else:
        losses = (target - jax.nn.sigmoid(z)) ** 2 / 2
    return losses.sum() / case.batch


def step(case: Case, rate: Any, state: Any, batch: Any, objective: Any = mean_loss) -> Any:
    layers, memory = state
    loss, gradient = jax.value_and_grad(partial(objective, case))(layers, *batch)
    momentum = case.momentum
    if case.rule == "adam":
        time, mean, square = memory
        mean = tree_map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradient)
        memory = time + 1, mean, square
        size = rate * jnp.sqrt(1 - 0.999 ** memory[0]) / (1 - 0.9 ** memory[0])
        change = tree_map(lambda m, v: -size * m / (jnp.sqrt(v) + 1e-8), mean, square)
    elif momentum == 0:
        change = tree_map(lambda g: -rate * g, gradient)
    else:
        aforge = case.rule == "aforge"
        carry, gain = (rate * momentum, rate * (1 - momentum)) if aforge else (momentum, rate)
        change = memory = tree_map(lambda d, g: carry * d - gain * g, memory, gradient)
    return (tree_map(jnp.add, layers, change), memory), loss


def first_state(case: Case) -> Any:
    layers = first_layers(case)
    memory = tree_map(np.zeros_like, layers) if case.momentum or case.rule == "adam" else ()
    if case.rule == "adam":
        memory = np.zeros((), case.dtype), memory, tree_map(np.zeros_like, layers)
    return layers, memory


def batches(case: Case, rows: int) -> Any:
    leading = (-1, case.batch) if case.batch > 1 else (-1,)
    return on_device([a[:rows].reshape(*leading, a.shape[1]) for a in (case.inputs, case.targets)])


def learning(case: Case) -> Contestant:
    rows = compiled_rows(case)
    state, data = on_device(first_state(case)), batches(case, rows)
    epoch = jax.jit(partial(jax.lax.scan, partial(step, case, case.rate)), donate_argnums=0)

    def run() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(epoch(state, data))

    compute = jax.jit(partial(forward, case))
    return Contestant(run, rows, lambda: np.asarray(compute(state[0], case.inputs[:rows])))


def computing(case: Case) -> Contestant:
    layers, x = on_device([first_layers(case), case.inputs])
    compute = jax.jit(partial(forward, case))
    return Contestant(lambda: compute(layers, x).block_until_ready(), case.rows)


def trainer(case: Case, x: Any, labels: Any) -> Any:
    """Shuffled epochs of Adam on real data, at a rate that can change. Compiled beforehand."""
    state, rng = on_device(first_state(case)), np.random.default_rng(case.seed)
    data = jnp.array(x), jax.nn.one_hot(labels, case.sizes[-1], dtype=case.dtype)

    def scan(state: Any, data: Any, order: Any, rate: Any) -> Any:
        return jax.lax.scan(
            lambda s, rows: step(case, rate, s, [a[rows] for a in data]), state, order
        )

    def shuffled() -> Any:
        return rng.permutation(len(x)).reshape(-1, case.batch)

    compiled = jax.jit(scan, donate_argnums=0).lower(state, data, shuffled(), 0.0).compile()

    compute = jax.jit(partial(forward, case))

    def epoch(rate: float) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(compiled(state, data, shuffled(), rate))

    return epoch, lambda rows: np.asarray(compute(state[0], rows))


def log_cosh(case: Case, layers: Any, x: Any, target: Any) -> Any:
    return jnp.log(jnp.cosh(last_sums(case, layers, x) - target)).sum() / case.batch


def log_cosh_step(case: Case) -> Contestant:
    state, batch = on_device([first_state(case), (case.inputs, case.targets)])
    compiled = jax.jit(partial(step, case, case.rate, objective=log_cosh), donate_argnums=0)
    compute = jax.jit(partial(last_sums, case))

    def run() -> None:
        nonlocal state
        state, loss = compiled(state, batch)
        loss.block_until_ready()

    return Contestant(run, outputs=lambda: np.asarray(compute(state[0], batch[0])))


def many_learning(case: Case, count: int) -> Contestant:
    """``vmap`` over the compiled epoch, with the data shared."""
    members = [first_state(replace(case, seed=seed)) for seed in range(count)]
    state = on_device(tree_map(lambda *parts: np.stack(parts), *members))
    rows = min(case.rows, max(64, 10**8 // (count * case.weights) // case.batch * case.batch))
    data, scan = batches(case, rows), partial(jax.lax.scan, partial(step, case, case.rate))
    epoch = jax.jit(
        jax.vmap(lambda member, data: scan(member, data)[0], (0, None)), donate_argnums=0
    )
    compute = jax.jit(jax.vmap(partial(forward, case), (0, None)))

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(epoch(state, data))

    def outputs() -> Any:
        """Those of the worst member."""
        return max(np.asarray(compute(state[0], case.inputs[:rows])), key=case.error)

    return Contestant(run, count * rows, outputs)
