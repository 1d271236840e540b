"""The textbook chapter's Example 62.7: error against time at 10,000 x 10,000, rank 10, 5,000,000 entries.

Writes example62_7_solvers.csv and example62_7_solvers.png. A run ends at an error of 1e-6 or after 20 s.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import rankfill
from _matrices import FIXED_RANK_SOLVERS, Problem, make_random_problem
from _script import build_parser, is_standard_run, save_table_and_figure

SOLVERS = [*FIXED_RANK_SOLVERS, "auto_rank_riemannian", "soft_impute", "svt", "ialm"]


TARGET_ERROR = 1e-6
TIMEOUT_SECONDS = 20
# The bias of soft_impute is proportional to its penalty; this value lets it reach TARGET_ERROR.
SOFT_IMPUTE_PENALTY = 1e-4


def record_convergence(name: str, problem: Problem, timeout: float) -> list[tuple[str, int, float, float]]:
    """Return the solver name, iteration, cumulative time and error of every iterate."""
    points = []

    def record_iterate(fit: rankfill.Completion[Any]) -> bool:
        seconds = fit.history.seconds.sum()
        error = problem.compute_error(fit.model)
        points.append((name, fit.n_iter, seconds, error))
        return bool(seconds > timeout or error < TARGET_ERROR)

    solver_arguments: list[float] = []
    if name in FIXED_RANK_SOLVERS:
        solver_arguments.append(problem.truth.rank)
    elif name == "soft_impute":
        solver_arguments.append(SOFT_IMPUTE_PENALTY)
    getattr(rankfill, name)(problem.to_observed(), *solver_arguments, callback=record_iterate, progress=False)
    return points


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=SOLVERS, default=SOLVERS, metavar="NAME")
    arguments = parser.parse_args(argv)
    warmup_problem = (
        make_random_problem((100, 100), 2, 5000)
        if arguments.quick
        else make_random_problem((600, 600), 10, 150_000)
    )
    problem = warmup_problem if arguments.quick else make_random_problem((10_000, 10_000), 10, 5_000_000)
    points = []
    for name in tqdm(arguments.methods):
        record_convergence(name, warmup_problem, float("inf"))  # Compile before timing.
        points += record_convergence(name, problem, TIMEOUT_SECONDS)
    table = pd.DataFrame(points, columns=["method", "iteration", "seconds", "error"])
    print(table.groupby("method", sort=False).last().to_string(float_format="{:.3g}".format))

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Seconds", ylabel="Relative error over the whole matrix")
    for method, rows in table.groupby("method", sort=False):
        axes.loglog(rows["seconds"], rows["error"], ".-", label=method)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "example62_7_solvers", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
