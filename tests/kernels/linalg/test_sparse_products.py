"""The products on the observed pattern, compared with dense products."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from kernels.linalg.sparse_products import (
    compute_residual,
    multiply_sparse,
    multiply_sparse_transposed,
    sample_product,
    sample_product_at,
)
from rankfill import observe
from tests.support import draw_incomplete_array, make_low_rank_problem


def assert_products_match_dense(data, rank, rng):
    observed = observe(data)
    mask = ~np.isnan(data)
    left = rng.standard_normal((data.shape[0], rank))
    right = rng.standard_normal((data.shape[1], rank))
    expected = (left @ right.T)[mask]
    assert_allclose(sample_product(observed, left, right), expected, atol=1e-11)
    assert_allclose(compute_residual(observed, left, right), observed.values - expected, atol=1e-11)
    assert_allclose(sample_product_at(*np.nonzero(mask), left, right), expected, atol=1e-11)
    zero_filled = np.nan_to_num(data)
    assert_allclose(multiply_sparse(observed, data[mask], right), zero_filled @ right, atol=1e-10)
    assert_allclose(multiply_sparse_transposed(observed, data[mask], left), zero_filled.T @ left, atol=1e-10)


@given(draw_incomplete_array(), st.integers(1, 40))
def test_serial_products_match_dense_products(case, rank):
    data, rng = case
    assert_products_match_dense(data, rank, rng)


@pytest.mark.parametrize("rank", [3, 21])
def test_parallel_products_with_empty_slices_match_dense_products(rank):
    _, data = make_low_rank_problem(700, 501, rate=0.3)
    data[:9] = data[-9:] = data[:, 245:255] = np.nan
    assert_products_match_dense(data, rank, np.random.default_rng(0))
