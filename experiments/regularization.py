"""The default regularization of the fixed-rank solvers, against column means and the best fixed ridge.

Each seed draws a shape, a rank, a noise level, a density, an offset, and how far the solver's rank exceeds
the true one. Errors are root mean squares on the missing entries of the noisy matrix. The best ridge is the
one with which `als` has the smallest such error, so it is chosen in hindsight.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rankfill
from _script import add_seeds_argument, build_parser, is_standard_run, map_grid, save_table_and_figure
from kernels.runtime.array_types import Array

SOLVERS = ("als", "nonnegative", "svp", "optspace", "gradient_descent", "riemannian_cg", "gauss_newton")
SHAPES = ((120, 60), (60, 60), (300, 20), (30, 200), (200, 150))
RANKS = (1, 2, 3, 5)
EXCESS_RANKS = (0, 0, 2, 5)
# The ratio of the sizes of consecutive terms.
DECAYS = (1, 0.5)
# Noise and offset, relative to the standard deviation of the low-rank signal.
NOISE_LEVELS = (0.03, 0.1, 0.3, 1, 2)
OFFSETS = (0, 3, 30)
DENSITIES = (0.1, 0.15, 0.2, 0.3, 0.5)
RIDGES = np.geomspace(0.003, 30, 17)
# The solvers' constants were tuned on other problems than these.
FIRST_SEED = 1000


class NoisyProblem(NamedTuple):
    """A noisy `matrix`, its copy `data` with NaN at the missing entries, and the `rank` to fit."""

    matrix: Array
    data: Array
    rank: int
    noise: float
    offset: float

    def compute_error(self, estimate: Array) -> float:
        return float(np.sqrt(np.mean((estimate - self.matrix)[np.isnan(self.data)] ** 2)))


def make_noisy_problem(seed: int, nonnegative: bool) -> NoisyProblem:
    """Draw one problem of the sweep. With `nonnegative`, the true factors have no negative element."""
    rng = np.random.default_rng(seed)
    shape = rng.choice(SHAPES)
    rank = rng.choice(RANKS)
    noise = rng.choice(NOISE_LEVELS)
    offset = rng.choice(OFFSETS)
    left = rng.standard_normal((shape[0], rank)) * rng.choice(DECAYS) ** np.arange(rank)
    right = rng.standard_normal((rank, shape[1]))
    signal = np.abs(left) @ np.abs(right) if nonnegative else left @ right
    matrix = offset + signal / signal.std() + noise * rng.standard_normal(shape)
    data = np.where(rng.random(shape) < rng.choice(DENSITIES), matrix, np.nan)
    return NoisyProblem(matrix, data, int(rank + (offset != 0) + rng.choice(EXCESS_RANKS)), noise, offset)


def run_seed(seed: int) -> list[dict[str, Any]]:
    """Return one row for each solver, and one for `als` without regularization."""
    rows = []
    for name, ridge in [("als", 0), *((name, None) for name in SOLVERS)]:
        problem = make_noisy_problem(seed, nonnegative=name == "nonnegative")
        row_count, column_count = problem.data.shape
        parameter_count = problem.rank * (row_count + column_count - problem.rank)
        with warnings.catch_warnings(action="ignore"):  # Some rows and columns are empty.
            fit = getattr(rankfill, name)(problem.data, problem.rank, ridge=ridge, progress=False)
            column_means = np.nan_to_num(np.nanmean(problem.data, axis=0), nan=np.nanmean(problem.data))
            error = problem.compute_error(fit.to_dense())
            is_default_als = name == "als" and ridge is None
            best_ridge_error = compute_best_ridge_error(problem) if is_default_als else np.nan
        rows.append(
            {
                "seed": seed,
                "method": name if ridge is None else f"{name}, ridge=0",
                "oversampling": np.isfinite(problem.data).sum() / parameter_count,
                "noise": problem.noise,
                "offset": problem.offset,
                "converged": fit.converged,
                "over_column_means": error / problem.compute_error(column_means),
                "over_best_ridge": error / best_ridge_error,
            }
        )
    return rows


def compute_best_ridge_error(problem: NoisyProblem) -> float:
    """Return the smallest error of `als` over `RIDGES`."""
    observed = rankfill.observe(problem.data)
    fits = (
        rankfill.als(observed, problem.rank, ridge=ridge, max_iter=300, progress=False) for ridge in RIDGES
    )
    return min(problem.compute_error(fit.to_dense()) for fit in fits)


def plot_error_ratios(table: pd.DataFrame) -> Figure:
    """Plot each run's error relative to column means, and that of `als` relative to the best ridge."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    mean_axes, ridge_axes = figure.subplots(1, 2)
    for index, (_, runs) in enumerate(table.groupby("method", sort=False)):
        jitter = np.linspace(-0.3, 0.3, len(runs))
        mean_axes.plot(runs.over_column_means, index + jitter, ".", markersize=3)
    methods = table.method.unique()
    mean_axes.set_yticks(range(len(methods)), methods)
    mean_axes.axvline(1, color="black", linewidth=0.8)
    mean_axes.set(xscale="log", xlabel="Error over that of column means")
    mean_axes.invert_yaxis()
    ridge_axes.plot(table.oversampling, table.over_best_ridge, ".", color="C1")
    ridge_axes.axhline(1, color="black", linewidth=0.8)
    ridge_axes.set(
        xscale="log",
        xlabel="Entries per degree of freedom",
        ylabel="Error of als over that of the best ridge",
    )
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 120)
    arguments = parser.parse_args(argv)
    seeds = range(FIRST_SEED, FIRST_SEED + (2 if arguments.quick else arguments.seeds))
    table = pd.DataFrame([row for rows in map_grid(arguments, run_seed, seeds) for row in rows])
    summary = table.groupby("method", sort=False).agg(
        converged=("converged", "mean"),
        worse_than_means=("over_column_means", lambda ratios: (ratios > 1).sum()),
        max_over_means=("over_column_means", "max"),
        median_over_ridge=("over_best_ridge", "median"),
        max_over_ridge=("over_best_ridge", "max"),
    )
    print(summary.to_string(float_format="{:.3f}".format, na_rep=""))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(
        table, plot_error_ratios(table), "regularization", arguments.out, committed=committed
    )


if __name__ == "__main__":
    main()
