"""Two long-lived workers, one for each version, take turns on one core."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.jobs import JOBS
from benchmarks.results import OURS, Result, Table, describe

EARLIER = f"{OURS} earlier"
MOST_SLOWDOWN = 1.05
# A case gets the least rounds if the two versions then agree to within CLOSE. Otherwise it goes
# on, up to the most rounds or seconds, since the difference may be noise.
LEAST_ROUNDS, MOST_ROUNDS, MOST_SECONDS = 3, 15, 1.5
CLOSE = 0.015


class Worker:
    def __init__(self, path: Path | None = None) -> None:
        variables = dict(os.environ)
        if path:
            variables["PYTHONPATH"] = os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-m", "benchmarks.beside.worker"]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, text=True
        )
        self.source, self.jobs = self.answer()

    def answer(self) -> Any:
        line = self.process.stdout.readline()
        return json.loads(line) if line else sys.exit("a worker has failed; its error is above")

    def ask(self, *order: object) -> Any:
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return self.answer()

    def close(self) -> None:
        self.process.communicate()


def take_turns(workers: dict[str, Worker]) -> tuple[dict[str, float], int]:
    """Return each one's time, and the rounds that it took."""
    turns: dict[str, list[float]] = {name: [] for name in workers}
    deadline = time.perf_counter() + MOST_SECONDS
    for rounds in range(1, MOST_ROUNDS + 1):
        for name in sorted(workers, reverse=rounds % 2 == 0):  # neither always goes first
            turns[name].append(workers[name].ask("turn"))
        # Noise only ever adds time, but the one best turn may owe to a lucky placing in memory.
        times = {name: median(sorted(each)[: (rounds + 1) // 2]) for name, each in turns.items()}
        agree = abs(times[OURS] / times[EARLIER] - 1) < CLOSE
        if rounds >= LEAST_ROUNDS and (agree or time.perf_counter() > deadline):
            break
    return times, rounds


def compare_job(workers: dict[str, Worker], job: str, shapes: list[str]) -> Iterator[Result]:
    for worker in workers.values():
        worker.ask("start", job, shapes)
    while case := [worker.ask("next") for worker in workers.values()][-1]:
        times, rounds = take_turns(workers)
        result = Result(case, times, {EARLIER: 1 / MOST_SLOWDOWN}, note=f"{rounds} rounds")
        print(f"  {describe(result)}", flush=True)
        yield result


def compare(path: Path, jobs: list[str], shapes: list[str]) -> Iterator[Table]:
    """Time these jobs, or all that can be compared, beside the bpnet installed in `path`."""
    path = path.resolve()
    if not (path / "bpnet").is_dir():
        sys.exit(f"{path} holds no bpnet; install one there with pip install --no-deps --target")
    with closing(Worker()) as this, closing(Worker(path)) as earlier:
        if not Path(earlier.source).is_relative_to(path):
            sys.exit(f"{earlier.source} was imported in place of the bpnet in {path}")
        if unknown := set(jobs) - set(this.jobs):
            sys.exit(f"cannot compare {', '.join(unknown)}; choose from {', '.join(this.jobs)}")
        for job in jobs or [job for job in this.jobs if JOBS[job].takes_shapes or not shapes]:
            print(f"\n{job}", flush=True)
            start = time.perf_counter()
            rows = compare_job({OURS: this, EARLIER: earlier}, job, shapes)
            title = "µs a sample, or a call; the target is to be at most 5% slower."
            yield Table(job, title, [*rows], seconds=time.perf_counter() - start)
