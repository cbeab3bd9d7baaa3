"""Make the fits that have no result yet, and write the page of all the results."""

from __future__ import annotations

import argparse
import warnings
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from threadpoolctl import threadpool_limits

import bpnet
from benchmarks.report import machine
from benchmarks.tables import growth
from benchmarks.tables.contenders import CONTENDERS
from benchmarks.tables.page import OURS, Page
from benchmarks.tables.sources import HELD_OUT, SEEDS, TUNED, read
from benchmarks.tables.store import Store


def main() -> None:
    parts = [*CONTENDERS, "growth"]
    parser = argparse.ArgumentParser("python -m benchmarks.tables", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument(
        "--realmlp-rows", type=int, default=4500, help="RealMLP skips larger tables"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    chosen, store = options.parts or parts, Store(options.output / "tables.jsonl")
    versions = {name: each.version() for name, each in CONTENDERS.items() if find_spec(each.module)}
    warnings.simplefilter("ignore")
    threadpool_limits(1)
    bpnet.set_threads(1)

    for name, source, seed in product(versions, TUNED + HELD_OUT, SEEDS):
        if name in chosen and (name != "RealMLP" or len(read(source)[0]) <= options.realmlp_rows):
            measure = partial(CONTENDERS[name].measure, source, seed)
            store.ensure(measure, name, versions[name], source.name, seed)
    for size in growth.SIZES if "growth" in chosen else ():
        store.ensure(partial(growth.measure, *size), "growth", versions[OURS], *size)

    measured = ", ".join(f"{name} {version}" for name, version in versions.items())
    path = options.output / "tables.md"
    path.write_text(f"{machine()} Contenders: {measured}.\n\n{Page(store, versions)}\n", "utf-8")
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
