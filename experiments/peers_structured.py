"""max_det compared with chompack on a permuted band, and with cvxpy on a non-chordal pattern.

Timing starts from a SciPy sparse triangle and includes ordering. The error for a band is that of the log
determinant. Otherwise it is the maximum of the residuals and of the inverse at the missing entries.
``pip install chompack cvxpy`` adds the peers.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.linalg import toeplitz
from scipy.sparse import coo_array

from _peers import add_time_ratios, measure_min_time, plot_peer_times
from _script import build_parser, is_standard_run, save_table_and_figure
from kernels.runtime.array_types import Array
from rankfill import max_det

BANDWIDTH = 10
AUTOCOVARIANCES = 0.5 ** np.sqrt(np.arange(BANDWIDTH + 1))


def make_band(size: int) -> tuple[coo_array, float]:
    """Return a permuted Toeplitz band, and the log determinant of the autoregression that completes it."""
    starts, lags = np.nonzero(np.add.outer(np.arange(size), np.arange(BANDWIDTH + 1)) < size)
    rows, cols = np.random.default_rng(0).permutation(size)[[starts, starts + lags]]
    lower = coo_array((AUTOCOVARIANCES[lags], (np.maximum(rows, cols), np.minimum(rows, cols))), (size, size))
    clique_log_det = np.linalg.slogdet(toeplitz(AUTOCOVARIANCES))[1]
    separator_log_det = np.linalg.slogdet(toeplitz(AUTOCOVARIANCES[:-1]))[1]
    return lower, separator_log_det + (size - BANDWIDTH) * (clique_log_det - separator_log_det)


def compute_rankfill_log_det(matrix: coo_array) -> float:
    model = max_det(matrix).model
    return float(np.log(model.coefficients[model.indptr[:-1]] * model.deviations[model.order] ** 2).sum())


def compute_chompack_log_det(matrix: coo_array) -> float:
    chompack = import_module("chompack")
    lower = import_module("cvxopt").spmatrix(matrix.data, matrix.row.astype(int), matrix.col.astype(int))
    factor = chompack.cspmatrix(chompack.symbolic(lower, p=chompack.maxcardsearch(lower))) + lower
    chompack.completion(factor)
    return float(-2 * np.log(factor.diag()).sum())


def make_random_pattern(size: int, fraction: float) -> coo_array:
    """Return the diagonal and a random `fraction` of the lower triangle of a correlation matrix."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((size, 2 * size))
    signal = rng.standard_normal((size, 3)) @ rng.standard_normal((3, 2 * size)) / 2
    correlations = np.asarray(np.corrcoef(noise + signal))
    indices = np.nonzero(np.tril(rng.random((size, size)) < fraction) | np.eye(size, dtype=bool))
    return coo_array((correlations[indices], indices))


def solve_with_cvxpy(matrix: coo_array) -> Array:
    cvxpy = import_module("cvxpy")
    completion = cvxpy.Variable(matrix.shape, symmetric=True)
    constraints = [completion[matrix.row, matrix.col] == matrix.data]
    cvxpy.Problem(cvxpy.Maximize(cvxpy.log_det(completion)), constraints).solve(cvxpy.SCS)
    return completion.value


def compute_optimality_error(matrix: coo_array, completion: Array) -> float:
    """Return the maximum violation of the optimality conditions."""
    inverse = np.tril(np.linalg.inv(completion))
    inverse[matrix.coords] = 0
    return max(np.abs(completion[matrix.coords] - matrix.data).max(), np.abs(inverse).max())


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    rows = []
    for size in [200] if arguments.quick else [20_000, 1_000_000]:
        matrix, expected = make_band(size)
        for name, method in {
            "max_det": compute_rankfill_log_det,
            "chompack": compute_chompack_log_det,
        }.items():
            if name == "max_det" or (find_spec(name) and size < 10**5):
                log_det, seconds = measure_min_time(partial(method, matrix))
                rows.append((f"band, n = {size:,}", name, seconds, abs(log_det / expected - 1)))
    for size, fraction in [(12, 0.3)] if arguments.quick else [(200, 0.03), (200, 0.2), (200, 0.6)]:
        matrix = make_random_pattern(size, fraction)
        workload = f"n = {size}, {fraction:.0%} known"
        fit, seconds = measure_min_time(partial(max_det, matrix))
        rows.append((workload, "max_det", seconds, compute_optimality_error(matrix, fit.to_dense())))
        if find_spec("cvxpy"):
            completion, seconds = measure_min_time(partial(solve_with_cvxpy, matrix), 1)
            rows.append((workload, "cvxpy", seconds, compute_optimality_error(matrix, completion)))
    table = add_time_ratios(pd.DataFrame(rows, columns=["workload", "method", "seconds", "error"]))
    committed = is_standard_run(parser, arguments) and {"chompack", "cvxpy"} <= set(table["method"])
    figure = plot_peer_times(table, "error")
    save_table_and_figure(table, figure, "peers_structured", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
