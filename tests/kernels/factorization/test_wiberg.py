import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from kernels.data.compressed_rows import build_csr_and_csc
from kernels.factorization.wiberg import build_wiberg_system, project_columns
from rankfill import observe
from tests.support import make_low_rank_problem


@pytest.mark.parametrize("free_count", [3, 2])
def test_wiberg_system_matches_normal_equations_with_v_eliminated(free_count):
    observed = observe(make_low_rank_problem(9, 12, 5, 0.7)[1])
    _, columns = build_csr_and_csc(observed, None, float)
    u = np.linalg.qr(np.random.default_rng(0).random((9, 3))).Q.copy("C")
    v = np.ones((12, 3))
    bases = np.empty((free_count + 1, observed.size))
    residuals = np.empty(observed.size)
    matrix = np.zeros((27, 27))
    rhs = np.empty((9, 3))
    project_columns(columns, u, free_count, v, bases, residuals)
    build_wiberg_system(columns, u, free_count, v, bases, residuals, matrix, rhs)

    rows = columns.cols
    cols = np.repeat(np.arange(12), np.diff(columns.indptr))
    v_jacobian = block_diag(*(u[rows[cols == j], :free_count] for j in range(12)))
    projector = np.eye(observed.size) - v_jacobian @ np.linalg.pinv(v_jacobian)
    u_jacobian = projector @ (np.eye(9)[rows, :, None] * v[cols, None]).reshape(observed.size, -1)
    assert_allclose(residuals, columns.values - np.vecdot(u[rows], v[cols]), atol=1e-10)
    assert_allclose(projector @ residuals, residuals, atol=1e-10)
    assert_allclose(rhs.ravel(), u_jacobian.T @ residuals, atol=1e-9)
    penalty = (
        np.kron(u[:, :free_count] @ u[:, :free_count].T, np.eye(3)) * (u_jacobian[:, ::3] ** 2).sum() / 9
    )
    assert_allclose(np.tril(matrix), np.tril(u_jacobian.T @ u_jacobian + penalty), atol=1e-8)
