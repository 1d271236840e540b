"""Properties that the fixed-rank least-squares solvers share."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rankfill import als, gauss_newton, gradient_descent, optspace, riemannian_cg, svp
from tests.support import compute_missing_entry_error, make_low_rank_problem

# als has an annealed ridge penalty, and gradient_descent a nonmonotone line search.
MONOTONE_SOLVERS = [svp, optspace, riemannian_cg, gauss_newton]
ALL_SOLVERS = pytest.mark.parametrize("solver", [*MONOTONE_SOLVERS, als, gradient_descent])


@ALL_SOLVERS
@pytest.mark.parametrize("shape", [(120, 100), (600, 25), (25, 600)])
@pytest.mark.parametrize(("offset", "rank"), [(0, 3), (1000, 4)])
def test_solver_recovers_exact_data(solver, shape, offset, rank):
    truth, data = make_low_rank_problem(*shape, 3)
    result = solver(data + offset, rank)
    assert result.converged
    assert compute_missing_entry_error(result, truth + offset, data) < 1e-5


@ALL_SOLVERS
def test_solver_recovers_exact_data_with_overestimated_rank(solver):
    truth, data = make_low_rank_problem(100, 100, 3, 0.4)
    result = solver(data, 6)
    assert result.model.left.shape == (100, 6)
    assert compute_missing_entry_error(result, truth, data) < 1e-5


@ALL_SOLVERS
def test_solver_returns_truncated_svd_of_fully_observed_data(solver):
    _, data = make_low_rank_problem(40, 30, 3, 1, noise=0.3)
    u, s, vt = np.linalg.svd(data)
    assert_allclose(solver(data, 3, ridge=0, tol=1e-13).to_dense(), (u[:, :3] * s[:3]) @ vt[:3], atol=1e-5)


@ALL_SOLVERS
def test_solver_reaches_stationary_point_on_noisy_data(solver):
    _, data = make_low_rank_problem(rank=3, noise=0.1)
    estimate = solver(data, 3, ridge=0, tol=1e-13).to_dense()
    residuals = np.nan_to_num(data - estimate)
    u, _, vt = np.linalg.svd(estimate)
    assert np.abs(residuals @ vt[:3].T).max() < 1e-4
    assert np.abs(u[:, :3].T @ residuals).max() < 1e-4


@pytest.mark.parametrize("solver", MONOTONE_SOLVERS)
def test_residual_is_nonincreasing_on_noisy_data(solver):
    _, data = make_low_rank_problem(rank=3, noise=0.1)
    assert (np.diff(solver(data, 3, ridge=0, tol=1e-13).history.residual) <= 1e-12).all()
