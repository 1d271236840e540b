"""Complex data in `observe` and in the solvers that support it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import coo_array

from rankfill import UndeterminedWarning, als, gauss_newton, observe, soft_impute
from tests.support import compute_missing_entry_error

COMPLEX_SOLVERS = pytest.mark.parametrize("solver", [als, gauss_newton])


def make_complex_problem(noise=0.0):
    """Return a complex 50 x 40 matrix of rank 3, and a noisy copy with half of its entries missing."""
    rng = np.random.default_rng(0)

    def draw_complex_normal(row_count, column_count):
        return rng.standard_normal((row_count, column_count, 2)) @ [1, 1j]

    truth = draw_complex_normal(50, 3) @ draw_complex_normal(3, 40)
    noisy = truth + noise * draw_complex_normal(50, 40)
    return truth, np.where(rng.random(truth.shape) < 0.5, noisy, np.nan)


def make_reversed_coo(data):
    """Return the observed entries of `data` as a sparse array, in reverse row-major order."""
    indices = tuple(index[::-1] for index in np.nonzero(~np.isnan(data)))
    return coo_array((data[indices], indices))


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, make_reversed_coo, np.ma.masked_invalid])
def test_observe_preserves_complex_values_in_every_input_format(convert):
    _, data = make_complex_problem()
    data = 1e9 * data
    assert_array_equal(observe(convert(data)).get_original_values(), data[~np.isnan(data)])


def test_observe_reports_index_and_value_of_infinite_imaginary_part():
    _, data = make_complex_problem()
    data[1, 2] = complex(1, np.inf)
    with pytest.raises(ValueError, match=r"\(1\+infj\)") as error:
        observe(data)
    assert "(1, 2)" in str(error.value)


@COMPLEX_SOLVERS
def test_solver_recovers_complex_matrix(solver):
    truth, data = make_complex_problem()
    result = solver(data[:45], 3)
    assert result.converged
    assert result.model.rank == 3
    assert compute_missing_entry_error(result, truth[:45], data[:45]) < 1e-5
    assert_allclose(result.predict([1, 2], [3, 4]), truth[[1, 2], [3, 4]], atol=1e-4)


@COMPLEX_SOLVERS
def test_fold_in_recovers_new_complex_rows(solver):
    truth, data = make_complex_problem()
    assert_allclose(solver(data[:45], 3).fold_in(data[45:]), truth[45:], atol=1e-4)


@COMPLEX_SOLVERS
def test_complex_warm_start_halves_iteration_count(solver):
    _, data = make_complex_problem()
    result = solver(data[:45], 3)
    assert solver(data[:45], 3, start=result).n_iter < result.n_iter / 2


def test_weighted_complex_als_reaches_stationary_point():
    _, data = make_complex_problem(noise=0.3)
    weights = np.random.default_rng(1).uniform(0.5, 2, data.shape)
    model = als(data, 3, ridge=2, weights=weights, tol=1e-12).model
    weighted_residuals = weights * np.where(np.isnan(data), 0, data - model.to_dense())
    assert_allclose(weighted_residuals @ model.right.conj(), 2 * model.left, atol=1e-3)


def test_complex_soft_impute_is_fixed_point_of_thresholded_svd():
    _, data = make_complex_problem(noise=0.5)
    result = soft_impute(data, 5, tol=1e-7)
    u, s, vh = np.linalg.svd(result.filled(), full_matrices=False)
    assert_allclose(u * (s - 5).clip(0) @ vh, result.to_dense(), atol=1e-4)


def test_empty_complex_row_is_filled_with_mean_row():
    _, data = make_complex_problem()
    data[0] = np.nan
    with pytest.warns(UndeterminedWarning):
        estimate = als(data, 3).to_dense()
    assert_allclose(estimate[0], estimate[1:].mean(axis=0), atol=1e-9)
