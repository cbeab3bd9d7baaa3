"""Run jobs, each in a process of its own that is held to its number of cores."""

from __future__ import annotations

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.cases import random_shapes
from benchmarks.jobs import JOBS, run_job


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time bpnet and peers.")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--shapes", nargs="+", default=[], help="such as 21-10-3")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="draw N shapes")
    parser.add_argument("--seed", type=int, default=0, help="for --random")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    shapes = options.shapes + random_shapes(options.random, options.seed)
    names = options.jobs or [name for name, job in JOBS.items() if job.takes_shapes or not shapes]

    # These hold NumPy to older kernels on some machines.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    cores = sorted(os.sched_getaffinity(0))
    for name in names:
        threads = JOBS[name].threads
        for library in ("OMP", "OPENBLAS", "MKL"):
            os.environ[f"{library}_NUM_THREADS"] = str(threads)
        os.sched_setaffinity(0, cores[-threads:])  # JAX heeds nothing else
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            report.record(options.output, pool.submit(run_job, name, shapes).result())
    print(f"wrote {report.write(options.output)}")


if __name__ == "__main__":
    main()
