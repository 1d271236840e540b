import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import nnls

from kernels.data.compressed_rows import build_csr_and_csc
from kernels.factorization.row_least_squares import (
    ROW_SQUARED_RESIDUAL,
    RowProblem,
    solve_rows_cg,
    solve_rows_direct,
)
from kernels.linalg.row_accumulation import HALF_LANES, get_gram_shape
from kernels.runtime.simd import pad_columns
from rankfill import observe
from tests.support import draw_incomplete_array


@pytest.mark.parametrize(("method", "call_count"), [("direct", 2), ("cg", 40), ("nonnegative", 150)])
@given(draw_incomplete_array(220), st.integers(1, 37))
def test_row_solver_matches_dense_weighted_ridge_regression(method, call_count, case, rank):
    data, rng = case
    observed = observe(data[:4] if np.isfinite(data[:4]).any() else data)
    row_count, column_count = observed.shape
    ridge = 3
    weights = rng.uniform(0.5, 2, observed.size).astype(np.float32)
    rows, _ = build_csr_and_csc(observed, weights, np.float32)
    problem = RowProblem(rank, np.full(40, ridge, np.float32), 1.0, method == "nonnegative")
    factor = pad_columns(rng.random((row_count, rank)), HALF_LANES, np.float32)
    fixed_factor = pad_columns(rng.standard_normal((column_count, rank)), HALF_LANES, np.float32)
    statistics = np.empty((row_count, 2))
    grams = np.zeros((row_count, *get_gram_shape(rank)), np.float32)
    arguments = (np.array([0, row_count]), rows, factor, fixed_factor, problem)

    for call_index in range(call_count):
        if method == "cg":
            solve_rows_cg(*arguments, np.mean(fixed_factor**2, axis=0), statistics)
        elif method == "direct":
            solve_rows_direct(*arguments, grams, call_index > 0, statistics, None)
        else:
            solve_rows_direct(*arguments, grams, False, statistics, True)

    assert not factor[:, rank:].any()
    solve_dense = nnls if method == "nonnegative" else np.linalg.lstsq
    for i, entries in enumerate(np.split(np.arange(observed.size), observed.indptr[1:-1])):
        weight_roots = np.sqrt(weights[entries], dtype=float)
        design = weight_roots[:, None] * fixed_factor[observed.cols[entries], :rank]
        targets = weight_roots * observed.values[entries]
        expected = solve_dense(
            np.vstack([design, np.sqrt(ridge) * np.eye(rank)]), np.r_[targets, np.zeros(rank)]
        )[0]
        assert_allclose(factor[i, :rank], expected, atol=2e-4)
        expected_squared_residual = np.sum((design @ expected - targets) ** 2)
        assert statistics[i, ROW_SQUARED_RESIDUAL] == pytest.approx(expected_squared_residual, abs=1e-3)
