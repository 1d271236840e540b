"""The chunked reductions, compared with NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernels.linalg.reductions import MIN_PARALLEL_SIZE, compute_pair_sums


@pytest.mark.parametrize("size", [0, 5, MIN_PARALLEL_SIZE, MIN_PARALLEL_SIZE + 8193])
def test_pair_sums_match_numpy(size):
    a, b = np.random.default_rng(size).standard_normal((2, size))
    assert_allclose(compute_pair_sums(a, b), [np.sum(a * a), np.sum(a * b), np.sum((a - b) ** 2)])
