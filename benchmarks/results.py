"""One row of results, and whether it meets its target."""

from __future__ import annotations

from typing import NamedTuple

OURS = "bpnet"
LEVEL = 0.9


class Result(NamedTuple):
    case: str
    times: dict[str, float]  # names that start with OURS are ours, and the rest are peers
    target: float
    # For the same unit as the times: the products at the rate of np.matmul, and the reading
    # that no library can avoid.
    arithmetic: float = 0.0
    memory: float = 0.0
    note: str = ""

    @property
    def rival(self) -> str:
        peers = [name for name in self.times if not name.startswith(OURS)]
        return min(peers, key=self.times.__getitem__, default=OURS)

    @property
    def ratio(self) -> float:
        return self.times[self.rival] / self.times[OURS]

    @property
    def verdict(self) -> str:
        if self.ratio >= self.target:
            return "met"
        outruns_matmul = self.times[self.rival] / self.target < self.arithmetic
        if outruns_matmul and self.ratio > 1 and self.arithmetic >= LEVEL * self.times[OURS]:
            return "at the arithmetic limit"
        if self.ratio >= LEVEL and self.memory > self.times[self.rival] / 2:
            return "at the memory limit"
        return "**missed**"

    def __str__(self) -> str:
        times = ", ".join(f"{name} {time:.3g}" for name, time in self.times.items())
        share = f" {self.arithmetic / self.times[OURS]:.0%} of matmul" if self.arithmetic else ""
        return f"{self.case}: {self.ratio:.2f}× ({self.verdict}){share} {self.note} [{times}]"


class Table(NamedTuple):
    job: str
    title: str
    results: list[Result]
    missing: list[str]  # peers that were not installed
