"""Narrow sensor networks with about ten neighbors each and 10% to 20% noise, which tend to fold.

Each fit is compared with one that starts from the true points. Errors are in grid steps.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import product

import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

from _networks import compute_position_error, make_shaped_network
from _script import add_seeds_argument, build_parser, is_standard_run, save_table_and_figure, time_call
from rankfill import ConvergenceWarning, Points, UndeterminedWarning, edm

SHAPES = ("strip", "L", "ring", "bar")
NOISE_LEVELS = (0.1, 0.2)


def plot_errors(table: pd.DataFrame) -> Figure:
    """Plot each fit's error against that of its reference."""
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    axes = figure.add_subplot(
        xlabel="RMS position error, from the true points", ylabel="RMS position error, from the default start"
    )
    axes.axline((0, 0), slope=1, color="0.8", zorder=0)
    for shape, rows in table.groupby("shape", sort=False):
        axes.scatter(rows.error_from_truth, rows.error, s=18, label=shape)
    reported = table[~table.converged]
    axes.scatter(reported.error_from_truth, reported.error, s=90, fc="none", ec="k", label="warning")
    figure.legend(loc="outside right upper")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 7)
    arguments = parser.parse_args(argv)
    shapes = SHAPES[:1] if arguments.quick else SHAPES
    seeds = range(1 if arguments.quick else arguments.seeds)
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UndeterminedWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)  # The table records `converged`.
        for shape, noise, seed in tqdm(list(product(shapes, NOISE_LEVELS, seeds))):
            truth, data = make_shaped_network(shape, noise, seed)
            dim = truth.shape[1]
            fit, seconds = time_call(partial(edm, data, dim))
            error = compute_position_error(truth, fit.model.points)
            reference_error = compute_position_error(truth, edm(data, dim, start=Points(truth)).model.points)
            rows.append((shape, noise, seed, error, reference_error, fit.converged, seconds))
    columns = ["shape", "noise", "seed", "error", "error_from_truth", "converged", "seconds"]
    table = pd.DataFrame(rows, columns=columns)
    print(table.to_string(index=False, float_format="{:.3g}".format))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, plot_errors(table), "network_folds", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
