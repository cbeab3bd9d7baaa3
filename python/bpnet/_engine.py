"""The kernel interface, which `bpcore` implements in Cython and `bpnet.reference` in NumPy.

An engine is bound to one network's buffers and keeps nothing else between calls. It never
words an error: it returns None, False or NaN, and the caller finds out why.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from bpnet._activations import BuiltIn, kernel_of

if TYPE_CHECKING:
    from bpnet._arrays import Matrix
    from bpnet._layout import LayerPlan
    from bpnet._losses import Objective
    from bpnet._samples import Samples
    from bpnet._scaling import Scaling
    from bpnet._types import Array


class Model(NamedTuple):
    """All that an engine knows of a network."""

    plans: Sequence[LayerPlan]
    parameters: Array
    trace: Array  # the sums and outputs of the last single sample
    traced: Array  # a boolean for each layer: whether its part of the trace is filled
    thresholds: bool
    input_scaling: Scaling | None = None
    output_scaling: Scaling | None = None


class Rule(NamedTuple):
    """How a batch's mean gradient moves the weights."""

    kind: str  # "momentum", "nesterov", "adam" or "rprop"
    batch_size: int
    rate: float = 0.0
    momentum: float = 0.0  # Adam's beta1
    beta2: float = 0.0
    epsilon: float = 0.0
    l2: float = 0.0
    weight_decay: float = 0.0
    dropout: float = 0.0
    seed: int = 0  # 32 bits, from which the dropout masks are hashed
    # scikit-learn's conventions in place of PyTorch's: the rate goes inside the velocity,
    # epsilon goes in before Adam's bias correction, and l2 is divided by each batch's weight.
    scikit_learn: bool = False
    rate_in_velocity: bool = False
    uncorrected_epsilon: bool = False
    l2_over_weight: bool = False
    reports_batches: bool = False


class Engine(Protocol):
    """Kernels for one network.

    `errors` is laid out like the trace: δ in place of the sums, and what moves the PReLU
    slopes in place of the outputs. `updates`, `gradient` and each of the two halves of
    `memory` are laid out like the parameters. A training call returns NaN for bad data or a
    divergence, and may by then have changed any buffer.
    """

    def compute_row(self, x: object) -> Array | None:
        """Compute and trace one sample; None if `x` is not a plain, finite vector."""

    def compute(self, inputs: Matrix, outputs: Array) -> bool:
        """Fill `outputs`; False if some input may not be finite."""

    def calculate_error(
        self, target: Array, objective: Objective, weight: float, errors: Array
    ) -> float:
        """Fill `errors` for the traced sample, and return its loss."""

    def calculate_updates(
        self, x: Array, rate: float, momentum: float, errors: Array, updates: Array
    ) -> None:
        """Turn `errors` into `updates`."""

    def update_network(self, updates: Array) -> None:
        """Add `updates` to the parameters."""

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
        """Take all four steps; or change nothing and return None, if in any doubt."""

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
        """Take all four steps for each sample, and return the summed loss.

        `form` is "auto", or forces "plain", "one_pass" or "blocked" where a layer allows it.
        """

    def learn_batches(
        self,
        samples: Samples,
        objective: Objective,
        rule: Rule,
        steps: int,
        memory: Array,
    ) -> tuple[float, int, float, float]:
        """Take a step for each batch, after `steps` earlier ones.

        Returns the summed loss and the new count of steps. Under scikit-learn's conventions
        there follow two sums over batches, each term times its batch's rows: the mean loss,
        and the L2 penalty.
        """

    def gradient(self, samples: Samples, objective: Objective, gradient: Array | None) -> float:
        """Return the summed loss, and put its gradient in the zeroed `gradient`, if any."""

    def input_jacobians(self, inputs: Array, results: Array) -> None:
        """Fill `results`, rows × outputs × inputs, in scaled units."""

    def linearize(
        self, samples: Samples, objective: Objective, jacobian: Array, residuals: Array
    ) -> bool:
        """Fill ∂output/∂parameters and target − output; False for bad data.

        Both are float64, with a row for each output of each sample, times the root of the
        sample's weight. The columns are in the order of `get_parameters`.
        """


def kernel_name() -> str:
    """Name the compiled kernel that new networks get."""
    import bpcore

    return bpcore.choose_kernel(os.environ.get("BPNET_KERNEL") or None)


def _described(model: Model, kernels: Sequence[tuple[str, float]]) -> SimpleNamespace:
    """Return the model with the fields that `bpcore` reads."""
    from bpnet._config import get_threads

    traces = {threading.get_ident(): (model.trace, model.traced)}
    plans = []
    for plan, kernel in zip(model.plans, kernels, strict=True):
        slope_errors_at = plan.outputs_at + plan.slopes_at - plan.thresholds_at
        blocks = [
            SimpleNamespace(at=at, errors_at=errors_at, decays=decays, learns=learns)
            for at, errors_at, decays, learns in [
                (plan.weights_at, 0, True, True),
                (plan.thresholds_at, plan.sums_at, False, model.thresholds),
                (plan.slopes_at, slope_errors_at, False, True),
            ][: 3 if kernel[0] == "prelu" else 2]
        ]
        plans.append(SimpleNamespace(**plan._asdict(), formula=(*kernel, None), blocks=blocks))
    return SimpleNamespace(
        plans=plans,
        parameters=model.parameters,
        trace_size=len(model.trace),
        input_scaling=model.input_scaling,
        output_scaling=model.output_scaling,
        trace=lambda thread: traces.setdefault(thread, (model.trace.copy(), model.traced.copy())),
        threads=get_threads,
        poll=lambda: None,
    )


def make_engine(model: Model, compiled: bool) -> Engine:
    """Bind kernels to a model. They are imported here, so that neither kind loads unused."""
    kernels = [
        (kernel, function._parameter)
        for function in (plan.function for plan in model.plans)
        if (kernel := kernel_of(function)) and isinstance(function, BuiltIn)
    ]
    if compiled and len(kernels) == len(model.plans):
        import bpcore

        engine: Engine = bpcore.load(kernel_name(), model.parameters.dtype.name)(
            _described(model, kernels)
        )
        return engine
    from bpnet.reference._engine import NumpyEngine

    return NumpyEngine(model)
