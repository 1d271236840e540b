"""Figure 5 of the tensor-train paper: the mean error of ten runs on random trains against the sampling rate.

Every method that takes a rank gets the true one. The error bars span the runs. The paper's sizes are
--sides 50 80.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _images import compute_relative_error
from _labels import get_column_label, get_method_label
from _script import is_standard_run, load_or_compute, map_grid, save_table_and_figure
from _tensors import (
    PAPER_METHODS,
    TensorSolver,
    build_tensor_parser,
    drop_random_entries,
    make_random_train,
    plot_method_groups,
    resolve_tensor_methods,
    run_solver,
)
from rankfill.comparison.curves import Curve, Panel

NAME = "tt_figure5_synthetic"
RANK = 3
RATES = [0.1, 0.2, 0.3, 0.5, 0.7, 0.9]
GROUPS = {
    "As published": PAPER_METHODS,
    "With rankfill's defaults": ["tt_core_nuclear", "halrtc", "tt_als", "tt_wopt"],
}
# On exact data the error of the plain iteration grows with its penalty, which the paper does not give.
OPTIONS = {"tt_core_nuclear_plain": {"penalty": 1e-6}}


def compute_table(arguments: Namespace) -> pd.DataFrame:
    methods = resolve_tensor_methods(arguments)

    def run_case(shape: tuple[int, ...], rate: float, seed: int, name: str) -> tuple[Any, ...]:
        truth = make_random_train(shape, RANK, seed).to_dense()
        incomplete = drop_random_entries(truth, rate, seed)
        method = methods[name]
        if isinstance(method, TensorSolver):
            estimate = run_solver(method, incomplete, rank=RANK, **OPTIONS.get(name, {})).filled()
        else:
            estimate = method(incomplete)
        return "×".join(map(str, shape)), rate, seed, name, compute_relative_error(truth, estimate)

    if arguments.quick:
        runs = map_grid(arguments, run_case, [(12,) * 3], [0.5], [0], methods)
    else:
        shapes = [(side,) * order for side, order in zip(arguments.sides, (4, 3), strict=True)]
        runs = map_grid(arguments, run_case, shapes, RATES, range(arguments.seeds), methods)
    return pd.DataFrame(runs, columns=["tensor", "rate", "seed", "method", "rse"])


def summarize_runs(table: pd.DataFrame) -> pd.DataFrame:
    errors = table.groupby(["tensor", "rate", "method"], sort=False)["rse"]
    return errors.agg(rse="mean", minimum="min", maximum="max").reset_index()


def plot_errors(summary: pd.DataFrame) -> Figure:
    panels = []
    for tensor, tensor_rows in summary.groupby("tensor", sort=False):
        curves = {}
        for method, rows in tensor_rows.groupby("method", sort=False):
            bars = np.abs([rows["rse"] - rows["minimum"], rows["maximum"] - rows["rse"]])
            curves[get_method_label(method)] = Curve(rows["rate"].to_numpy(), rows["rse"].to_numpy(), bars)
        labels = {"title": tensor, "xlabel": get_column_label("rate"), "ylabel": get_column_label("rse")}
        panels.append(Panel(curves, labels | {"yscale": "log"}))
    return plot_method_groups(panels, GROUPS)


def main(argv: Sequence[str] | None = None) -> None:
    methods = list(dict.fromkeys(name for names in GROUPS.values() for name in names))
    parser = build_tensor_parser(__doc__, methods, seed_count=10)
    parser.add_argument(
        "--sides",
        nargs=2,
        type=int,
        default=[12, 30],
        metavar="N",
        help="sides of the 4-way and 3-way tensors",
    )
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    summary = summarize_runs(table)
    print(summary.to_string(index=False, float_format="{:.2g}".format))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(
        table, plot_errors(summary), NAME, arguments.out, committed=committed, summary=summary
    )


if __name__ == "__main__":
    main()
