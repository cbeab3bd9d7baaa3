"""Every job in one picture, those that we lose included."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.jobs import JOBS
from benchmarks.results import MISSED, Table

BLUE, PALE_BLUE, RED, PALE_RED, GREY = "#1d4e89", "#c9dcf2", "#c1351d", "#f5cfc7", "#666666"
TICKS = [0.001, 0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 300, 1000]
# Where the columns of figures end, in points to the right of the bars.
MEAN, MISSES = 48, 108
MARKS: dict[bool, dict[str, Any]] = {
    False: {"marker": "o", "markersize": 4, "color": BLUE, "alpha": 0.6, "linestyle": ""},
    True: {"marker": "x", "markersize": 5, "color": RED, "linestyle": ""},
}


def has_peers(table: Table) -> bool:
    return any(result.peers for result in table.results)


def draw_job(axes: Any, row: int, table: Table) -> None:
    def write(text: str, column: int, color: str) -> None:
        place = ("axes fraction", "data")
        axes.annotate(
            text,
            (1, row),
            (column, 0),
            place,
            "offset points",
            ha="right",
            va="center",
            color=color,
        )

    missed = table.count(MISSED)
    write(f"{missed} of {len(table.rows)}", MISSES, RED if missed else GREY)
    if not has_peers(table):
        write("no peer", MEAN, GREY)
        return
    wins = table.mean >= 1
    write(f"{table.mean:.{2 if table.mean < 2 else 1}f}×", MEAN, "black" if wins else RED)
    axes.barh(row, table.mean - 1, left=1, height=0.7, color=PALE_BLUE if wins else PALE_RED)
    for result in table.results:
        axes.plot(result.ratio, row, **MARKS[result.verdict == MISSED])


def draw(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = sorted(tables, key=lambda table: not has_peers(table))
    drawing = Figure(figsize=(9, 1.3 + 0.27 * len(tables)), layout="constrained")
    axes = drawing.subplots()
    axes.set_xscale("log")
    for row, table in enumerate(tables):
        draw_job(axes, row, table)
    for text, column in (("mean", MEAN), ("missed", MISSES)):
        axes.annotate(
            text, (1, 1), (column, 2), "axes fraction", "offset points", ha="right", weight="bold"
        )
    ratios = [ratio for table in filter(has_peers, tables) for ratio in table.ratios if ratio]
    axes.set_xticks(TICKS, [f"{tick:g}×" for tick in TICKS], fontsize=9)
    axes.set_xlim(min([0.5, *ratios]) / 1.2, max([2, *ratios]) * 1.2)
    axes.set_yticks(range(len(tables)), [JOBS[table.job].label for table in tables])
    axes.set_ylim(len(tables) - 0.4, -0.6)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Speed over the fastest peer; we lose left of 1×", loc="left")
    axes.plot([], [], label="a case", **MARKS[False])
    axes.plot([], [], label="a case that misses its target", **MARKS[True])
    axes.fill([], [], label="geometric mean", color=PALE_BLUE)
    drawing.legend(loc="outside lower center", ncols=3, frameon=False)
    drawing.savefig(path, dpi=110)
