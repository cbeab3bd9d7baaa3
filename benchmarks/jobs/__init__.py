"""Each job takes shapes, or none for its usual ones, and yields results."""

import warnings
from importlib import import_module
from typing import NamedTuple

from benchmarks import peers
from benchmarks.results import Table


class Job(NamedTuple):
    module: str
    threads: int = 1
    takes_shapes: bool = True


JOBS = {
    "per_sample": Job("kernels"),
    "single_run": Job("kernels"),
    "mini_batch": Job("kernels"),
    "compute_row": Job("kernels"),
    "compute_matrix": Job("kernels"),
    "two_threads": Job("kernels", threads=2),
    "rprop": Job("kernels"),
    "train": Job("interfaces"),
    "levenberg_marquardt": Job("marquardt", takes_shapes=False),
    "estimators": Job("estimators"),
    "fashion_mnist": Job("fashion", threads=2, takes_shapes=False),
    "files": Job("interfaces"),
    "limits": Job("interfaces", threads=2, takes_shapes=False),
}


def run_job(name: str, shapes: list[str]) -> Table:
    warnings.simplefilter("ignore")  # peers warn that they were stopped early
    job = getattr(import_module(f"benchmarks.jobs.{JOBS[name].module}"), name)
    print(f"\n{job.__doc__}", flush=True)
    results = []
    for result in job(shapes):
        print(f"  {result}", flush=True)
        results.append(result)
    missing = [peer for peer in peers.MODULES if peers.installed(peer) is None]
    if missing:
        print(f"  not installed: {', '.join(missing)}")
    return Table(name, job.__doc__, results, missing)
