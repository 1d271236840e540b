"""The matrix solvers compared with R's rsparse, on the same data and threads.

Writes peers_matrix.csv and peers_matrix.png. rankfill is timed from coordinate arrays, with defaults.
rsparse uses the faster of its two solvers and the minimum number of sweeps.
Set RSCRIPT to include it:

    micromamba create -p PREFIX -c conda-forge r-rsparse && export RSCRIPT=PREFIX/bin/Rscript
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from time import sleep
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from _matrices import Problem, make_ill_conditioned_problem, make_random_problem
from _peers import BLAS_IDLE_SECONDS, add_time_ratios, measure_min_time, plot_peer_times
from _rsparse import has_rsparse, run_rsparse
from _script import build_parser, is_standard_run, save_table_and_figure, time_call
from rankfill import LowRank, als, gauss_newton, soft_impute

W3_RANK = 5
TARGET_ERROR = 1e-6
NUCLEAR_PENALTY = 20
MAX_SWEEPS = 32
Row = tuple[str, str, float, float, str]  # Workload, method, seconds, error, remark.
RECOVERY_WORKLOADS = {
    "W1": partial(make_random_problem, (10_000, 10_000), 10, 5_000_000),
    "rank 3": partial(make_random_problem, (10_000, 10_000), 3, 5_000_000),
    "rank 20": partial(make_random_problem, (10_000, 10_000), 20, 5_000_000),
    "rank 50": partial(make_random_problem, (5_000, 5_000), 50, 5_000_000),
    "tall": partial(make_random_problem, (100_000, 500), 10, 5_000_000),
    "power law": partial(make_random_problem, (10_000, 10_000), 10, 5_000_000, skew=0.8),
}


class PeerRun(NamedTuple):
    """One rsparse run. Runs order by error, floored at `TARGET_ERROR`, and then by time."""

    error: float
    seconds: float
    sweeps: int
    solver: str


def tune_rsparse(
    problem: Problem, rank: int, ridge: float, compute_error: Callable[[LowRank], float]
) -> tuple[float, float, str]:
    """Return the time, error and settings of rsparse's fastest run to `TARGET_ERROR`, or to its minimum."""
    runs: list[PeerRun] = []
    for solver in "conjugate_gradient", "cholesky":
        # Double the sweep count until it reaches the target, then bisect.
        low = 0
        high = MAX_SWEEPS + 1
        sweeps = 8
        while high - low > 1:
            model, seconds = run_rsparse(problem, rank, ridge, sweeps, solver, runs=1)
            error = compute_error(model)
            runs.append(PeerRun(max(error, TARGET_ERROR), seconds, sweeps, solver))
            if error <= TARGET_ERROR:
                high = sweeps
            else:
                low = sweeps
                is_too_slow = min(runs)[:2] < (TARGET_ERROR, seconds)
                is_at_float32_limit = error < 3 * TARGET_ERROR < 1e-6 * sweeps / 4
                if is_too_slow or is_at_float32_limit:
                    break
            sweeps = min(2 * sweeps, MAX_SWEEPS) if high > MAX_SWEEPS else (low + high) // 2
    best = min(runs)
    if best.error > TARGET_ERROR:
        best = min((run for run in runs if run.error < 2 * best.error), key=lambda run: run.seconds)
    model, seconds = run_rsparse(problem, rank, ridge, best.sweeps, best.solver, runs=2)
    return min(best.seconds, seconds), compute_error(model), f"{best.solver}, {best.sweeps} sweeps"


def benchmark_recovery(name: str, problem: Problem) -> list[Row]:
    """Time the exact recovery of `problem` at its true rank."""
    model, seconds = measure_min_time(lambda: als(problem.to_observed(), problem.truth.rank).model)
    rows = [(name, "als", seconds, problem.compute_error(model), "")]
    if has_rsparse():
        rows.append(
            (name, "rsparse", *tune_rsparse(problem, problem.truth.rank, 1e-9, problem.compute_error))
        )
    return rows


def benchmark_nuclear_norm(problem: Problem) -> list[Row]:
    """Time nuclear norm minimization. The error is the relative suboptimality of the objective."""

    def compute_objective(model: LowRank) -> float:
        residuals = model.predict(problem.rows, problem.cols) - problem.values
        return np.sum(residuals**2) / 2 + NUCLEAR_PENALTY * model.svd()[1].sum()

    optimum = compute_objective(soft_impute(problem.to_observed(), NUCLEAR_PENALTY, tol=1e-8).model)

    def compute_suboptimality(model: LowRank) -> float:
        return compute_objective(model) / optimum - 1

    model, seconds = measure_min_time(lambda: soft_impute(problem.to_observed(), NUCLEAR_PENALTY).model)
    rows = [("W2", "soft_impute", seconds, compute_suboptimality(model), f"finds rank {model.rank}")]
    if has_rsparse():
        rows.append(("W2", "rsparse", *tune_rsparse(problem, 15, NUCLEAR_PENALTY, compute_suboptimality)))
    return rows


def benchmark_ill_conditioned(side: int, trial_count: int) -> list[Row]:
    """Time recovery at condition number 1e5 from 1.5 entries per degree of freedom."""
    runs = []
    for seed in range(trial_count):
        problem = make_ill_conditioned_problem(side, 1e5, 1.5, seed, W3_RANK)
        sleep(BLAS_IDLE_SECONDS)
        with warnings.catch_warnings(action="ignore"):
            fit, seconds = time_call(lambda problem: gauss_newton(problem.to_observed(), W3_RANK), problem)
        runs.append((seconds, problem.compute_error(fit.model)))
    seconds, median_error = np.median(runs, axis=0)
    recovered_count = sum(error < TARGET_ERROR for _, error in runs)
    rows = [("W3", "gauss_newton", seconds, median_error, f"{recovered_count} of {trial_count} recovered")]
    if has_rsparse():
        model, seconds = run_rsparse(problem, W3_RANK, 1e-9, 500, "cholesky", runs=1)
        rows.append(("W3", "rsparse", seconds, problem.compute_error(model), "one trial, 500 sweeps"))
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    names = [*RECOVERY_WORKLOADS, "W2", "W3"]
    parser.add_argument(
        "--workloads", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    arguments = parser.parse_args(argv)
    if not has_rsparse():
        print("RSCRIPT is not set, so rsparse is skipped.")
    rows = []
    make_quick_problem = partial(make_random_problem, (200, 200), 3, 20_000)
    for name in tqdm(["W1", "W2", "W3"] if arguments.quick else arguments.workloads):
        if name == "W2":
            rows += benchmark_nuclear_norm(
                make_quick_problem() if arguments.quick else make_random_problem((1000, 1000), 10, 200_000)
            )
        elif name == "W3":
            rows += benchmark_ill_conditioned(*((50, 2) if arguments.quick else (1000, 100)))
        else:
            rows += benchmark_recovery(
                name, make_quick_problem() if arguments.quick else RECOVERY_WORKLOADS[name]()
            )
    table = pd.DataFrame(rows, columns=["workload", "method", "seconds", "error", "remark"])
    table = add_time_ratios(table)
    figure = plot_peer_times(table, "error")
    committed = is_standard_run(parser, arguments) and has_rsparse()
    save_table_and_figure(table, figure, "peers_matrix", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
