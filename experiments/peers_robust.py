"""robust_als and robust_pca compared with TensorLy's robust_pca, on 300 x 200 matrices of rank 5.

Half of the entries are observed, with noise of 0.01 unless the case is exact. The error is the RMSE on the
missing entries, for a matrix of unit variance. error_ratio divides it by that of als on the data without
outliers. TensorLy gets the best of several weights, chosen with the truth, and only that run is timed.
``pip install tensorly`` includes it.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from _peers import add_time_ratios, measure_min_time, plot_peer_times
from _script import build_parser, is_standard_run, save_table_and_figure, time_call
from kernels.runtime.array_types import Array
from rankfill import als, robust_als, robust_pca

RANK = 5
DENSITY = 0.5
# Multiples of the standard weight of the sparse part. TensorLy counts the nuclear norm twice.
TENSORLY_WEIGHT_FACTORS = (1.4, 2, 2.8)
TENSORLY_MAX_ITER = 300  # Its default of 100 ends before convergence.


class Case(NamedTuple):
    """A workload. `fraction` of the entries get errors of 5 to 15, or one entry becomes `single_value`."""

    name: str
    fraction: float = 0.05
    noise: float = 0.01
    is_one_sided: bool = False
    single_value: float | None = None
    offset: float = 0.0


CASES = [
    Case("5% outliers"),
    Case("5%, exact", noise=0),
    Case("5%, noise 0.3", noise=0.3),
    Case("5%, offset 100", offset=100),
    Case("10%, one-sided", fraction=0.1, is_one_sided=True),
    Case("20% outliers", fraction=0.2),
    Case("one -9999", fraction=0, single_value=-9999),
    Case("one 1e9", fraction=0, single_value=1e9),
]


class Problem(NamedTuple):
    """A matrix, and its noisy observations without and with outliers."""

    truth: Array
    clean: Array
    corrupted: Array


def make_problem(case: Case, shape: tuple[int, int], seed: int = 100) -> Problem:
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(shape[0], RANK)) @ rng.normal(size=(RANK, shape[1]))
    truth = truth / truth.std() + case.offset
    clean = np.where(rng.random(shape) < DENSITY, truth + case.noise * rng.normal(size=shape), np.nan)
    signs = 1 if case.is_one_sided else rng.choice([-1, 1], shape)
    corrupted = clean + (rng.random(shape) < case.fraction) * signs * rng.uniform(5, 15, shape)
    if case.single_value is not None:
        corrupted.flat[rng.choice(np.flatnonzero(~np.isnan(clean)))] = case.single_value
    return Problem(truth, clean, corrupted)


def compute_error(problem: Problem, estimate: Array) -> float:
    return float(np.sqrt(np.mean((estimate - problem.truth)[np.isnan(problem.clean)] ** 2)))


def fit_tensorly(data: Array, weight_factor: float) -> Array:
    """Return TensorLy's low-rank part. The median is subtracted first, since an offset biases it."""
    median = np.nanmedian(data)
    low_rank, _ = import_module("tensorly.decomposition").robust_pca(
        np.nan_to_num(data - median),
        mask=(~np.isnan(data)).astype(float),
        reg_E=weight_factor / np.sqrt(DENSITY * max(data.shape)),
        n_iter_max=TENSORLY_MAX_ITER,
        verbose=0,
    )
    return np.asarray(low_rank + median)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    has_tensorly = not arguments.quick and bool(find_spec("tensorly"))
    if not has_tensorly:
        print("TensorLy is skipped: it is not installed, or --quick is set.")
    rows = []
    for case in tqdm(CASES[:1] if arguments.quick else CASES):
        problem = make_problem(case, (100, 80) if arguments.quick else (300, 200))
        rank = RANK + (case.offset != 0)
        reference_error = compute_error(problem, als(problem.clean, rank).to_dense())
        for name, solve in ("robust_als", partial(robust_als, rank=rank)), ("robust_pca", robust_pca):
            result, seconds = measure_min_time(partial(solve, problem.corrupted))
            error = compute_error(problem, result.to_dense())
            rows.append(
                (case.name, name, seconds, error, error / reference_error, f"rank {result.model.rank}")
            )
        if has_tensorly:
            runs = []
            for factor in TENSORLY_WEIGHT_FACTORS:
                estimate, seconds = time_call(fit_tensorly, problem.corrupted, factor)
                runs.append((compute_error(problem, estimate), seconds, factor))
            error, seconds, factor = min(runs)
            rows.append(
                (case.name, "TensorLy", seconds, error, error / reference_error, f"weight x {factor}")
            )
    columns = ["workload", "method", "seconds", "error", "error_ratio", "remark"]
    table = add_time_ratios(pd.DataFrame(rows, columns=columns))
    committed = is_standard_run(parser, arguments) and has_tensorly
    save_table_and_figure(
        table, plot_peer_times(table, "error", ".2g"), "peers_robust", arguments.out, committed=committed
    )


if __name__ == "__main__":
    main()
