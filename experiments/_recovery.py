"""Trials of exact matrix recovery, for any algorithm of rankfill and for users' functions."""

import sys
from argparse import ArgumentParser, Namespace
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rankfill
from _labels import get_column_label
from _matrices import Problem
from _script import add_seeds_argument, build_parser, label_methods, map_grid, resolve_methods
from kernels.runtime.array_types import Array
from rankfill.comparison.plots import RECOVERY_THRESHOLD, plot_recovery_curves
from rankfill.comparison.runs import run_method
from rankfill.comparison.signatures import Method
from rankfill.export.bundler import list_algorithm_names

DEFAULT_METHODS = (
    *("als", "gradient_descent", "gauss_newton", "riemannian_cg", "optspace", "svp"),
    *("ialm", "auto_rank_riemannian", "men_sp"),
)
# The iteration limit of rankfill's solvers in a recovery trial.
TRIAL_MAX_ITER = 500
# The bias of soft_impute is proportional to its penalty; this value lets it reach an error of 1e-6.
_REQUIRED_SETTINGS = {"soft_impute": {"penalty": 1e-4}}


def build_recovery_parser(
    description: str | None, methods: Sequence[str] = DEFAULT_METHODS, seeds: int | None = None
) -> ArgumentParser:
    """Return a parser with --replot, --methods and, if `seeds` is not None, --seeds."""
    parser = build_parser(description, replot=True)
    parser.add_argument(
        "--methods",
        nargs="+",
        default=list(methods),
        metavar="NAME",
        help="any algorithm of rankfill, or FILE.py:FUNCTION for a method as in rankfill.compare_methods",
    )
    if seeds is not None:
        add_seeds_argument(parser, seeds)
    return parser


def resolve_solvers(names: list[str], **options: Any) -> dict[str, Method]:
    """Return the users' functions among `names`, and rankfill's algorithms with `options` bound."""
    solvers = resolve_methods(names, dict.fromkeys(list_algorithm_names()), validate=False)
    for name, solver in solvers.items():
        if solver is None:
            settings = _REQUIRED_SETTINGS.get(name, {})
            solvers[name] = partial(getattr(rankfill, name), progress=False, **settings, **options)
    return solvers


def make_solver_input(name: str, problem: Problem) -> Any:
    """Return the entries for an algorithm of rankfill, and an array with NaN for a user's function."""
    return problem.to_observed() if name in list_algorithm_names() else problem.to_incomplete_array()


def get_seeds(arguments: Namespace) -> range:
    return range(1 if arguments.quick else arguments.seeds)


def run_trials(
    arguments: Namespace, column: str, values: Iterable[float], make_problem: Callable[..., Problem]
) -> pd.DataFrame:
    """Run each method on ``make_problem(**{column: value}, seed=seed)``, and return a row for each run."""
    solvers = resolve_solvers(arguments.methods, max_iter=TRIAL_MAX_ITER)

    def run_case(value: float, name: str, seed: int) -> tuple[Any, ...]:
        problem = make_problem(**{column: value}, seed=seed)
        data = make_solver_input(name, problem)
        run = run_method(solvers[name], data, problem.truth.rank, problem.extract_estimate)
        if run.failure:
            print(f"{name} failed for {column}={value} and seed={seed}: {run.failure}", file=sys.stderr)
        error = np.nan if run.failure else problem.compute_error(run.estimate)
        return value, name, seed, error, run.seconds

    rows = map_grid(arguments, run_case, values, solvers, get_seeds(arguments))
    return pd.DataFrame(rows, columns=[column, "method", "seed", "relative_error", "seconds"])


def _mark_recoveries(trials: pd.DataFrame) -> pd.DataFrame:
    return trials.assign(recovered=trials["relative_error"] < RECOVERY_THRESHOLD)


def summarize_recovery(trials: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the recovery rate of each method, with one column for each value of `column`."""
    rates = _mark_recoveries(trials).pivot_table("recovered", "method", column, sort=False)
    return rates.rename(columns="{:g}".format).reset_index()


def plot_recovery(trials: pd.DataFrame, column: str, xscale: str = "log") -> Figure:
    """Plot the result of `run_trials` against `column`."""
    labeled_trials = label_methods(_mark_recoveries(trials))
    return plot_recovery_curves(labeled_trials, column, xlabel=get_column_label(column), xscale=xscale)


def is_recovered(
    solver: Method, make_truth: Callable[[int], Array], rank: int, fraction: float, seed: int
) -> bool:
    """Return whether `solver` recovers ``make_truth(seed)`` from `fraction` of its entries."""
    results = rankfill.compare_methods(
        make_truth(seed), {"solver": solver}, observed_fractions=[fraction], seeds=[seed], rank=rank, jobs=1
    )
    return bool(results["relative_error"].item() < RECOVERY_THRESHOLD)


def find_min_fractions(
    is_success: Callable[[float, int], bool], fractions: Sequence[float], seeds: Iterable[int]
) -> list[float]:
    """Return for each seed the least of the sorted `fractions` with ``is_success(fraction, seed)``, or NaN.

    Success is assumed to be monotone in the fraction. The first seed uses bisection. The others search
    linearly from the median so far, which takes about three evaluations.
    """
    indices: list[int] = []
    for seed in seeds:
        if not indices:
            indices.append(bisect_left(fractions, True, key=lambda fraction: is_success(fraction, seed)))
            continue
        index = min(median_low(indices), len(fractions) - 1)
        if is_success(fractions[index], seed):
            while index > 0 and is_success(fractions[index - 1], seed):
                index -= 1
        else:
            index += 1
            while index < len(fractions) and not is_success(fractions[index], seed):
                index += 1
        indices.append(index)
    return [fractions[index] if index < len(fractions) else np.nan for index in indices]
