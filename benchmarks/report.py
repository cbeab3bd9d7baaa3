"""The tables and the chart. Each job's results are kept, so that one job can be rerun alone."""

from __future__ import annotations

import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

from benchmarks.jobs import JOBS
from benchmarks.ours import kernel_name
from benchmarks.results import OURS, Result, Table

PACKAGES = [
    *("bpcore", "numpy", "scipy", "jax", "torch", "scikit-learn", "onnxruntime"),
    *("pyrenn", "torch-levenberg-marquardt"),
]
CHARTED = {
    "per_sample": "Per-sample learning",
    "mini_batch": "Mini-batch learning",
    "compute_row": "Computing one row",
    "compute_matrix": "Computing a matrix",
    "rprop": "RPROP, over FANN",
    "levenberg_marquardt": "Levenberg-Marquardt",
    "estimators": "Estimators, over scikit-learn",
}


def record(folder: Path, table: Table) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{table.job}.json").write_text(json.dumps(table))


def recorded(folder: Path) -> list[Table]:
    paths = [folder / f"{job}.json" for job in JOBS]
    tables = [Table(*json.loads(path.read_text())) for path in paths if path.exists()]
    return [table._replace(results=[Result(*row) for row in table.results]) for table in tables]


def machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"{cpu.get('model name', platform.machine())} (family {cpu.get('cpu family')}), "
        f"{os.cpu_count()} cores, kernel {kernel_name()}; {platform.system()}, "
        f"Python {platform.python_version()}; {versions}."
    )


def figure(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def markdown(table: Table) -> str:
    results = table.results
    names = list(dict.fromkeys(name for result in results for name in result.times))
    columns = {"case": [result.case for result in results]}
    for name in names:
        columns[name] = [figure(r.times[name]) if name in r.times else "–" for r in results]
    columns["ratio"] = [f"**{result.ratio:.2f}×**" for result in results]
    columns["target"] = [f"{result.target:g}×: {result.verdict}" for result in results]
    if any(result.arithmetic for result in results):
        columns["of matmul"] = [f"{r.arithmetic / r.times[OURS]:.0%}" for r in results]
    if any(result.memory for result in results):
        columns["reading alone"] = [figure(result.memory) for result in results]
    if any(result.note for result in results):
        columns["note"] = [result.note for result in results]
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    ratios = [result.ratio for result in results]
    summary = f"Geometric mean {geometric_mean(ratios):.2f}×; least {min(ratios):.2f}×."
    if table.missing:
        summary += f" Not installed: {', '.join(table.missing)}."
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"## {table.job}", "", f"{table.title} {summary}", "", *lines])


def chart(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [table for table in tables if table.job in CHARTED] or tables
    drawing = Figure(figsize=(8, 1.2 + 0.36 * len(shown)), layout="constrained")
    axes = drawing.subplots()
    for row, table in enumerate(shown):
        ratios = [result.ratio for result in table.results]
        mean = geometric_mean(ratios)
        axes.barh(row, mean - 1, left=1, height=0.7, color="#b9d3ee")
        axes.plot(ratios, [row] * len(ratios), "o", color="#1d4e89", alpha=0.6, markersize=4)
        axes.annotate(f"{mean:.1f}×", (1.01, row), xycoords=("axes fraction", "data"), va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 3, 5, 10, 20], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(shown)), [CHARTED.get(table.job, table.job) for table in shown])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Speed over the fastest peer in each case", loc="left")
    axes.set_xlabel("a dot is a case; a bar is the geometric mean")
    drawing.savefig(path, dpi=110)


def write(folder: Path) -> Path:
    tables = recorded(folder)
    chart(tables, folder / "chart.png")
    parts = ["# Benchmark results", machine(), "![Chart](chart.png)", *map(markdown, tables)]
    path = folder / "README.md"
    path.write_text("\n\n".join(parts) + "\n")
    return path
