"""tt_als compared with teneva's ALS, to an error of 1e-6 on tensor trains of rank 5, and at low rates.

Timing starts from the indices and values. teneva gets a dense TT-SVD start, which is timed, and 2000
entries of the truth as a stopping criterion. ``pip install teneva`` includes it.
"""

import warnings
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
from _tensors import make_random_train
from kernels.runtime.array_types import Array
from rankfill import TensorTrain, observe, tt_als

CASES = [(80, 3, 0.3), (80, 3, 0.1), (80, 3, 0.05), (50, 4, 0.3), (50, 4, 0.05), (50, 4, 0.01)]


class Sample(NamedTuple):
    """A tensor train and its observed entries."""

    truth: TensorTrain
    indices: tuple[Array, ...]
    values: Array


def sample_train(side: int, order: int, rate: float, rank: int, seed: int = 0) -> Sample:
    truth = make_random_train((side,) * order, rank, seed)
    size = side**order
    flat_indices = np.sort(np.random.default_rng(seed).choice(size, round(rate * size), replace=False))
    indices = np.unravel_index(flat_indices, truth.shape)
    return Sample(truth, indices, truth.predict(*indices))


def fit_rankfill(truth: TensorTrain, indices: tuple[Array, ...], values: Array) -> TensorTrain:
    with warnings.catch_warnings(action="ignore"):  # The error column reports failures.
        return tt_als(observe(values, at=indices, shape=truth.shape), max(truth.ranks), max_iter=100).model


def fit_teneva(truth: TensorTrain, indices: tuple[Array, ...], values: Array) -> TensorTrain:
    teneva = import_module("teneva")
    dense = np.zeros(truth.shape)
    dense[indices] = values * dense.size / values.size
    validation_indices = np.random.default_rng(9).integers(truth.shape, size=(2000, len(indices)))
    stopping = {"I_vld": validation_indices, "y_vld": truth.predict(*validation_indices.T), "e_vld": 1e-6}
    start = teneva.svd(dense, r=max(truth.ranks))
    cores = teneva.als(np.column_stack(indices), values, start, nswp=100, lamb=1e-6, **stopping)
    return TensorTrain(tuple(cores))


def estimate_error(truth: TensorTrain, estimate: TensorTrain) -> float:
    """Return the relative error on 100,000 random entries."""
    indices = np.random.default_rng(8).integers(truth.shape, size=(100_000, len(truth.shape))).T
    expected = truth.predict(*indices)
    return float(np.linalg.norm(estimate.predict(*indices) - expected) / np.linalg.norm(expected))


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    has_teneva = bool(find_spec("teneva"))
    if not has_teneva:
        print("teneva is not installed, so it is skipped.")
    rows = []
    quick = arguments.quick
    for side, order, rate in tqdm([(15, 3, 0.5)] if quick else CASES):
        sample = sample_train(side, order, rate, 2 if quick else 5)
        name = f"{side}^{order}, {rate:.0%}"
        model, seconds = measure_min_time(partial(fit_rankfill, *sample))
        rows.append((name, "tt_als", seconds, estimate_error(sample.truth, model), ""))
        if has_teneva:
            model, seconds = measure_min_time(partial(fit_teneva, *sample), 1 if order > 3 else 3)
            rows.append((name, "teneva", seconds, estimate_error(sample.truth, model), ""))
    for side, order, rate, rank, count in (
        [(20, 3, 0.1, 2, 2)] if quick else [(80, 3, 0.02, 5, 10), (100, 5, 2e-4, 3, 2)]
    ):
        runs = []
        for seed in range(count):
            sample = sample_train(side, order, rate, rank, seed)
            model, seconds = time_call(fit_rankfill, *sample)
            runs.append((seconds, estimate_error(sample.truth, model)))
        seconds, error = np.median(runs, axis=0)
        remark = f"rank {rank}; {sum(error < 1e-6 for _, error in runs)} of {count} recovered"
        rows.append((f"{side}^{order}, {100 * rate:g}%", "tt_als", seconds, error, remark))
    table = add_time_ratios(pd.DataFrame(rows, columns=["workload", "method", "seconds", "error", "remark"]))
    figure = plot_peer_times(table, "error")
    committed = is_standard_run(parser, arguments) and has_teneva
    save_table_and_figure(table, figure, "peers_tensor", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
