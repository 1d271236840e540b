"""Random matrices of low rank, their samples, and trials of recovery."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rankfill
from _script import (
    MARKERS,
    add_comparison_arguments,
    build_parser,
    is_standard_run,
    map_grid,
    resolve_methods,
    time_call,
)
from kernels.runtime.array_types import Array
from rankfill import LowRank, Observed, observe

FIXED_RANK_SOLVERS = ("als", "gradient_descent", "gauss_newton", "riemannian_cg", "optspace", "svp")
_TRIAL_SOLVERS = dict.fromkeys([*FIXED_RANK_SOLVERS, "ialm"])
# A trial succeeds if the relative error over the whole matrix is below this value.
RECOVERY_THRESHOLD = 1e-4
# With skewed sampling, every row gets at least this multiple of the rank in entries.
_MIN_ROW_ENTRIES_PER_RANK = 5


@dataclass(frozen=True, eq=False)
class Problem:
    """A matrix, and its observed entries as coordinate arrays in row-major order."""

    truth: LowRank
    rows: Array
    cols: Array
    values: Array

    def to_observed(self) -> Observed:
        return observe(self.values, at=(self.rows, self.cols), shape=self.truth.shape)

    def compute_error(self, estimate: LowRank | Array) -> float:
        """Return the relative error over the whole matrix, without forming it."""
        if not isinstance(estimate, LowRank):
            return float(np.linalg.norm(estimate - self.truth.to_dense()) / self._compute_norm(self.truth))
        left = np.hstack([estimate.left, -self.truth.left])
        right = np.hstack([estimate.right, self.truth.right])
        return self._compute_norm(LowRank(left, right)) / self._compute_norm(self.truth)

    @staticmethod
    def _compute_norm(matrix: LowRank) -> float:
        left = np.asarray(np.linalg.qr(matrix.left, mode="r"))
        right = np.asarray(np.linalg.qr(matrix.right, mode="r"))
        return float(np.linalg.norm(left @ right.T))


def _sample_skewed_indices(
    shape: tuple[int, int], rank: int, count: int, skew: float, rng: np.random.Generator
) -> Array:
    """Return flat indices whose row counts follow a power law with exponent ``-skew``."""
    row_count, column_count = shape
    weights = np.arange(1.0, row_count + 1) ** -skew
    base_count = _MIN_ROW_ENTRIES_PER_RANK * rank
    entry_counts = base_count + rng.multinomial(count - base_count * row_count, weights / weights.sum())
    indices = []
    for row, entry_count in enumerate(entry_counts):
        cols = rng.choice(column_count, min(entry_count, column_count), replace=False)
        indices.append(row * column_count + cols)
    return np.concatenate(indices)


def split_flat_indices(flat_indices: Array, column_count: int) -> tuple[Array, Array]:
    """Return the int32 row and column indices of `flat_indices`, in row-major order."""
    rows, cols = np.divmod(np.sort(flat_indices), column_count)
    return rows.astype(np.int32), cols.astype(np.int32)


def make_random_problem(
    shape: tuple[int, int],
    rank: int,
    count: int,
    seed: int = 0,
    *,
    condition: float | None = None,
    spikiness: float = 0,
    skew: float = 0,
    min_count: int = 0,
) -> Problem:
    """Sample `count` entries of a product of Gaussian factors.

    With `condition`, the singular values decay geometrically by that factor. Row k of each factor is scaled
    by ``k**-spikiness``, and row k of the matrix is sampled in proportion to ``k**-skew``. Sampling repeats
    until every row and column has `min_count` entries.
    """
    row_count, column_count = shape
    rng = np.random.default_rng(seed)

    def make_factor(size: int) -> Array:
        return rng.standard_normal((size, rank)) * np.arange(1.0, size + 1)[:, None] ** -spikiness

    left = make_factor(row_count)
    right = make_factor(column_count)
    if condition:
        left = np.linalg.qr(left)[0] * np.geomspace(condition, 1, rank)
        right = np.linalg.qr(right)[0]
    truth = LowRank(left, right)
    while True:
        if skew:
            flat_indices = _sample_skewed_indices(shape, rank, count, skew, rng)
        else:
            flat_indices = rng.choice(row_count * column_count, count, replace=False)
        rows, cols = split_flat_indices(flat_indices, column_count)
        min_per_row = np.bincount(rows, minlength=row_count).min()
        min_per_column = np.bincount(cols, minlength=column_count).min()
        if min(min_per_row, min_per_column) >= min_count:
            return Problem(truth, rows, cols, truth.predict(rows, cols))


def make_ill_conditioned_problem(
    side: int, condition: float, oversampling: float, seed: int, rank: int = 5
) -> Problem:
    """Sample `oversampling` entries per degree of freedom, and at least `rank` per row and column."""
    count = int(oversampling * rank * (2 * side - rank))
    return make_random_problem((side, side), rank, count, seed, condition=condition, min_count=rank)


def _run_solver(name: str, problem: Problem) -> LowRank:
    rank_arguments = (problem.truth.rank,) if name in FIXED_RANK_SOLVERS else ()
    with warnings.catch_warnings(action="ignore"):  # Failure is what these trials measure.
        return getattr(rankfill, name)(
            problem.to_observed(), *rank_arguments, max_iter=500, progress=False
        ).model


def _run_dense_method(method: Callable[[Array], Array], problem: Problem) -> Array:
    incomplete = np.full(problem.truth.shape, np.nan)
    incomplete[problem.rows, problem.cols] = problem.values
    return method(incomplete)


def parse_trial_options(
    description: str | None, argv: Sequence[str] | None, seeds: int
) -> tuple[Namespace, bool]:
    """Return the arguments of a recovery script, and the result of `is_standard_run`."""
    parser: ArgumentParser = build_parser(description)
    add_comparison_arguments(parser, _TRIAL_SOLVERS)
    parser.set_defaults(seeds=seeds)
    arguments = parser.parse_args(argv)
    return arguments, is_standard_run(parser, arguments)


def run_trials(
    arguments: Namespace, cases: Iterable[dict[str, Any]], make_problem: Callable[..., Problem]
) -> pd.DataFrame:
    """Run each method on ``make_problem(**case, seed=seed)`` and aggregate each case over the seeds."""
    methods = {
        name: partial(_run_dense_method, user_method) if user_method else partial(_run_solver, name)
        for name, user_method in resolve_methods(arguments.methods, _TRIAL_SOLVERS).items()
    }

    def run_case(case: dict[str, Any], seed: int, name: str) -> dict[str, Any]:
        problem = make_problem(**case, seed=seed)
        estimate, seconds = time_call(methods[name], problem)
        return {**case, "method": name, "error": problem.compute_error(estimate), "seconds": seconds}

    seeds = range(1 if arguments.quick else arguments.seeds)
    runs = pd.DataFrame(map_grid(arguments, run_case, cases, seeds, methods))
    groups = runs.groupby(list(runs.columns.drop(["error", "seconds"])), sort=False)
    return groups.agg(
        recovered=("error", lambda errors: np.mean(errors < RECOVERY_THRESHOLD)),
        median_error=("error", "median"),
        median_seconds=("seconds", "median"),
    ).reset_index()


def plot_recovery(table: pd.DataFrame, column: str, label: str) -> Figure:
    """Draw the result of `run_trials` against one of its columns."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    success_axes, error_axes = figure.subplots(1, 2)
    for (method, rows), marker in zip(table.groupby("method", sort=False), cycle(MARKERS)):
        success_axes.semilogx(rows[column], rows["recovered"], marker=marker, fillstyle="none", label=method)
        error_axes.loglog(rows[column], rows["median_error"], marker=marker, fillstyle="none")
    success_axes.set(xlabel=label, ylabel=f"Fraction of trials with an error below {RECOVERY_THRESHOLD:g}")
    error_axes.set(xlabel=label, ylabel="Median relative error")
    for axes in success_axes, error_axes:
        axes.set_xscale("log" if table[column].max() > 100 * table[column].min() else "linear")
    figure.legend(loc="outside right upper")
    return figure
