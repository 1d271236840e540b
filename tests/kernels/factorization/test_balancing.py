import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from kernels.factorization.balancing import balance_factors
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.runtime.simd import pad_columns


@given(st.integers(1, 12), st.integers(0, 3))
def test_balance_factors_gives_scaled_svd_of_same_product(rank, zero_column_count):
    rng = np.random.default_rng(rank)
    u = pad_columns(100 * rng.random((30, rank)), HALF_LANES)
    v = pad_columns(rng.random((20, rank)), HALF_LANES)
    u[:, 1 : 1 + zero_column_count] = 0
    product = u @ v.T
    singular_values = balance_factors(u, v, rank)
    assert_allclose(u @ v.T, product, atol=1e-6)
    assert_allclose(singular_values, np.linalg.svd(product, compute_uv=False)[:rank], atol=1e-3)
    assert_allclose((u.T @ u)[:rank, :rank], np.diag(singular_values), atol=1e-3)
