"""The conditional mean of a Gaussian Markov process."""

import numpy as np
from numpy.testing import assert_allclose

from kernels.timeseries.smoothing import solve_conditional_mean


def test_conditional_mean_matches_dense_solve():
    rng = np.random.default_rng(0)
    series = rng.standard_normal((9, 3))
    missing_mask = rng.random((9, 3)) < 0.4
    step_weights = rng.uniform(0.5, 2, 8)
    level_root, step_root = rng.standard_normal((2, 3, 6))
    level_precision = level_root @ level_root.T
    step_precision = step_root @ step_root.T

    differences = np.diff(np.eye(9), axis=0)
    laplacian = differences.T * step_weights @ differences
    precision = np.kron(np.eye(9), level_precision) + np.kron(laplacian, step_precision)
    is_missing = missing_mask.ravel()
    missing_rows = precision[is_missing]
    expected = -np.linalg.solve(
        missing_rows[:, is_missing], missing_rows[:, ~is_missing] @ series[~missing_mask]
    )

    estimate = solve_conditional_mean(series, missing_mask, level_precision, step_precision, step_weights)
    assert_allclose(estimate[missing_mask], expected, atol=1e-2)
