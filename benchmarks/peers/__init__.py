"""Each contestant in its best set-up.

A module offers some of ``learning(case)``, ``computing(case)`` and ``one_row(case)``, which
return a `Contestant`, or None for a case that it cannot run.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

from benchmarks.cases import Case
from benchmarks.timing import Contestant

MODULES = {
    "JAX": "with_jax",
    "FANN": "with_fann",
    "PyTorch": "with_torch",
    "scikit-learn": "with_sklearn",
    "ONNX Runtime": "with_onnx",
    "NumPy": "with_numpy",
    "pyrenn": "with_pyrenn",
    "torch-lm": "with_torch_lm",
    "SciPy": "with_scipy",
}
# A peer that loops in Python gets at most this many steps in a run.
PYTHON_STEPS = 64


@cache
def installed(name: str) -> ModuleType | None:
    try:
        return import_module(f"benchmarks.peers.{MODULES[name]}")
    except (ImportError, OSError):
        return None


def entrants(job: str, case: Case) -> dict[str, Contestant]:
    offered = {name: getattr(installed(name), job, None) for name in MODULES}
    entered = {name: enter(case) for name, enter in offered.items() if enter}
    return {name: contestant for name, contestant in entered.items() if contestant}


def python_rows(case: Case) -> int:
    return min(case.rows, PYTHON_STEPS * case.batch)
