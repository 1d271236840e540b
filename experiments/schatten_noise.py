"""Stopping at the noise level compared with an exact fit: 200 x 200, rank 5, 30% observed."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from _labels import get_method_label
from _matrices import make_random_problem
from _script import (
    add_seeds_argument,
    aggregate_seeds,
    build_parser,
    is_standard_run,
    load_or_compute,
    map_grid,
    plot_line_panels,
    save_table_and_figure,
)
from rankfill import men, men_sp, observe

NAME = "schatten_noise"
# The `noise` argument of each stopping rule, as a multiple of the true noise level.
NOISE_MULTIPLIERS = {"exact fit, noise=0": 0, "noise given": 1, "default": None}


def compute_table(arguments: Namespace) -> pd.DataFrame:
    side = 40 if arguments.quick else 200
    rank = 1 if arguments.quick else 5
    levels = [0.1] if arguments.quick else [0.01, 0.1, 1]

    def run_case(solve: Any, level: float, seed: int, name: str) -> tuple[Any, ...]:
        problem = make_random_problem((side, side), rank, int(0.3 * side**2), seed=seed)
        noise_std = level * problem.values.std()
        noisy = np.random.default_rng([seed, 1]).normal(problem.values, noise_std)
        data = observe(noisy, at=(problem.rows, problem.cols), shape=(side, side))
        multiplier = NOISE_MULTIPLIERS[name]
        model = solve(data, noise=None if multiplier is None else multiplier * noise_std).model
        return solve.__name__, level, name, seed, problem.compute_error(model), model.rank

    seeds = range(1 if arguments.quick else arguments.seeds)
    rows = map_grid(arguments, run_case, (men_sp, men), levels, seeds, NOISE_MULTIPLIERS)
    return pd.DataFrame(rows, columns=["solver", "noise", "method", "seed", "error", "rank"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    add_seeds_argument(parser, 3)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    labeled = table.assign(solver=table["solver"].map(get_method_label))
    summary = aggregate_seeds(labeled.drop(columns="seed"), ["solver", "noise", "method"], ["error"])
    print(summary.to_string(index=False, float_format="{:.3g}".format))
    normalized = labeled.assign(error=table["error"] / table["noise"])
    axes_settings = {
        "xlabel": "Noise level (relative to the signal)",
        "ylabel": "Relative error / noise level",
        "xscale": "log",
        "ylim": (0, 1.1 * normalized["error"].max()),
    }
    figure = plot_line_panels(normalized, "solver", "noise", "error", **axes_settings)
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, NAME, arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()
