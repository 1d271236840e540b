from math import ceil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernels.linalg.kronecker import compute_kronecker_rows


@pytest.mark.parametrize(("left_rank", "right_rank"), [(1, 1), (8, 1), (3, 5), (2, 4), (5, 3)])
def test_kronecker_row_does_not_overwrite_next_row(left_rank, right_rank):
    left = np.ones((1, 8))
    right = np.zeros((1, 8))
    right[0, :right_rank] = np.arange(1, right_rank + 1)
    size = left_rank * right_rank
    out = np.full((2, ceil(size / 8) * 8), -1.0)
    indices = np.zeros(1, np.int32)
    compute_kronecker_rows(np.arange(2), left, indices, right, indices, left_rank, right_rank, out)
    assert_allclose(out[0, :size], np.kron(left[0, :left_rank], right[0, :right_rank]))
    assert (out[1] == -1).all()
