import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose

from kernels.gaussian.precision_conditioning import IncompleteTable
from tests.gaussian_reference import compute_conditional_gaussian
from tests.support import draw_incomplete_array


@given(draw_incomplete_array(21))
def test_conditional_moments_match_closed_form(case):
    incomplete, rng = case
    row_count, dim = incomplete.shape
    mean = rng.standard_normal(dim)
    factor = rng.standard_normal((dim, dim + 3))
    covariance = factor @ factor.T
    table = IncompleteTable(incomplete, ~np.isnan(incomplete), np.zeros(dim), np.ones(dim))

    moments = table.compute_conditional_moments(mean, np.linalg.inv(covariance))

    filled = np.column_stack([incomplete, np.ones(row_count)])
    expected_variances = []
    covariance_sum = np.zeros((dim + 1, dim + 1))
    for row in filled:
        missing = np.flatnonzero(np.isnan(row))
        row_mean, row_covariance = compute_conditional_gaussian(row[:dim], mean, covariance)
        row[missing] = row_mean
        covariance_sum[np.ix_(missing, missing)] += row_covariance
        expected_variances.append(row_covariance.diagonal())
    assert_allclose(moments.means, filled[:, :dim][np.isnan(incomplete)], atol=1e-8)
    assert_allclose(moments.variances, np.concatenate(expected_variances), atol=1e-8)
    assert_allclose(moments.second_moments, covariance_sum + filled.T @ filled, atol=1e-7)
