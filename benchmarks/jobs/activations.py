"""GELU, SiLU, ELU, softplus and LayerNorm, under the same targets as the other activations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product

from benchmarks.cases import DTYPES, Case, drawing_for
from benchmarks.jobs.computing import time_matrix, time_row
from benchmarks.jobs.learning import time_batches, time_per_sample
from benchmarks.results import Result

NAMES = ["GELU", "tanh GELU", "SiLU", "ELU", "softplus", "LayerNorm"]
PEERS = ("JAX", "PyTorch")
# Beyond this the products take nearly all the time, and other jobs measure those.
MOST_WEIGHTS = 500_000


def cases(shapes: list[str], *usual: str) -> Iterator[Case]:
    """Every activation on the usual shapes, or one for each given shape with a hidden layer."""
    drawn = [(shape, str(drawing_for(shape).choice(NAMES))) for shape in shapes]
    for shape, name in drawn or product(usual, NAMES):
        if len(Case(shape).sizes) > 2 and Case(shape).weights <= MOST_WEIGHTS:
            yield Case(shape, classify=True, activation=name)


def typed_cases(shapes: list[str]) -> list[Case]:
    """Both dtypes, which take turns on given shapes."""
    found = cases(shapes, "120-64-64-3")
    pairs = zip(found, cycle(DTYPES)) if shapes else product(found, DTYPES)
    return [replace(case, dtype=dtype) for case, dtype in pairs]


def for_onnx(case: Case) -> bool:
    """ONNX Runtime has no exact GELU in float64."""
    return (case.hidden, case.dtype) != ("GELU", "float64")


def activations_learning(shapes: list[str]) -> Iterator[Result]:
    """Learning with the smooth activations, and LayerNorm before ReLU; µs a sample."""
    for case in cases(shapes, "64-32-10"):
        yield time_per_sample(replace(case, rule="aforge", momentum=0), PEERS)
    for case in typed_cases(shapes):
        yield time_batches(replace(case, rule="adam", batch=64), PEERS)


def activations_matrix(shapes: list[str]) -> Iterator[Result]:
    """`compute` on a matrix with the same activations, µs a row."""
    for case in typed_cases(shapes):
        yield time_matrix(case, [*PEERS, "ONNX Runtime"] if for_onnx(case) else PEERS)


def activations_row(shapes: list[str]) -> Iterator[Result]:
    """`compute` on one row with the same activations, µs."""
    for case in cases(shapes, "21-10-3", "120-64-64-3"):
        dtype = "float64" if for_onnx(case) else "float32"
        yield time_row(replace(case, dtype=dtype, fixed_rows=1), ["ONNX Runtime"])
