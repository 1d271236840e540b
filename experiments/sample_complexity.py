"""The chapter's Theorem 62.8: the entries that recover an n x n matrix of rank r grow as r n log n.

The rank is 2, and the factors have rows of unit norm, so the incoherence stays near 1 as n grows. The lower
bound is the count at which every row and column has r entries, on the same nested masks.
"""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _recovery import (
    TRIAL_MAX_ITER,
    build_recovery_parser,
    find_min_fractions,
    get_seeds,
    is_recovered,
    resolve_solvers,
)
from _script import (
    aggregate_seeds,
    extract_curves,
    is_standard_run,
    load_or_compute,
    map_grid,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill.comparison.curves import Panel, plot_panels
from rankfill.comparison.splits import Entries, split_entries

RANK = 2
SIDES = (25, 50, 100, 200, 400)
# The entry counts to search, as multiples of r n, in steps of 8%.
MULTIPLES = np.geomspace(2, 40, 40)
LOWER_BOUND = "Lower bound"


def make_truth(side: int, seed: int) -> Array:
    factors = np.random.default_rng([side, seed]).standard_normal((2, side, RANK))
    left, right = factors / np.linalg.norm(factors, axis=2, keepdims=True)
    return left @ right.T


def covers_rows_and_columns(side: int, fraction: float, seed: int) -> bool:
    """Return whether the mask of `compare_methods` has `RANK` entries in every row and column."""
    entries = Entries.from_data(np.ones((side, side)))
    observed, _ = split_entries(entries, np.arange(side**2), fraction, seed)
    return all(np.bincount(index, minlength=side).min() >= RANK for index in observed.indices)


def measure_entry_counts(arguments: Namespace) -> pd.DataFrame:
    solvers = resolve_solvers(arguments.methods, max_iter=TRIAL_MAX_ITER)
    seeds = get_seeds(arguments)

    def run_case(name: str, side: int) -> list[tuple[Any, ...]]:
        if name in solvers:
            is_success = partial(is_recovered, solvers[name], partial(make_truth, side), RANK)
        else:
            is_success = partial(covers_rows_and_columns, side)
        fractions = MULTIPLES * RANK / side
        min_fractions = find_min_fractions(is_success, fractions[fractions < 1].tolist(), seeds)
        entry_counts = np.round(np.nan_to_num(min_fractions, nan=1) * side**2)  # No recovery counts as all.
        return [(name, side, *pair) for pair in zip(seeds, entry_counts.astype(int), strict=True)]

    rows = chain(
        *map_grid(arguments, run_case, [*solvers, LOWER_BOUND], SIDES[:2] if arguments.quick else SIDES)
    )
    return pd.DataFrame(rows, columns=["method", "n", "seed", "entries"])


def plot_entry_counts(table: pd.DataFrame) -> Figure:
    sides = table["n"].unique()
    panels = []
    for label, divisors in {
        "r n": RANK * table["n"],
        "r n ln n": RANK * table["n"] * np.log(table["n"]),
    }.items():
        curves = extract_curves(table.assign(ratio=table["entries"] / divisors), "n", "ratio")
        panels.append(
            Panel(curves, {"xlabel": "Matrix size n", "ylabel": f"Entries / ({label})", "xscale": "log"})
        )
    figure = plot_panels(panels)
    for axes in figure.axes:
        axes.set_xticks(sides, map(str, sides))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_recovery_parser(__doc__, ["ialm", "als"], seeds=10)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, "sample_complexity", partial(measure_entry_counts, arguments))
    summary = aggregate_seeds(table.drop(columns="seed"), ["method", "n"], ["entries"]).round()
    print(summary.to_string(index=False))
    committed = is_standard_run(parser, arguments)
    figure = plot_entry_counts(table)
    save_table_and_figure(
        table, figure, "sample_complexity", arguments.out, committed=committed, summary=summary
    )


if __name__ == "__main__":
    main()
