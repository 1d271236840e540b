"""The nuclear norm solvers `ialm` and `svt`."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rankfill import ConvergenceWarning, ialm, svt
from tests.support import compute_missing_entry_error, make_low_rank_problem


@pytest.mark.parametrize(("density", "noise"), [(0.45, 0), (0.7, 0.3)])
def test_ialm_matches_semidefinite_program(density, noise):
    # With too few entries, or with noise, the optimum differs from the true matrix.
    _, data = make_low_rank_problem(12, 10, 3, density, noise=noise)
    rows, cols = np.nonzero(~np.isnan(data))
    block = cp.Variable((22, 22), PSD=True)
    problem = cp.Problem(cp.Minimize(cp.trace(block) / 2), [block[rows, 12 + cols] == data[rows, cols]])
    min_nuclear_norm = problem.solve(cp.CLARABEL)

    estimate = ialm(data).to_dense()
    assert np.linalg.norm(estimate, "nuc") == pytest.approx(min_nuclear_norm, rel=1e-5)
    assert_allclose(estimate, block.value[:12, 12:], atol=5e-3)


@pytest.mark.parametrize("step", [None, 1.5])
def test_svt_matches_convex_solver(step):
    _, data = make_low_rank_problem(12, 10, 3, noise=0.1)
    is_observed = ~np.isnan(data)
    variable = cp.Variable(data.shape)
    objective = 20 * cp.normNuc(variable) + cp.sum_squares(variable) / 2
    cp.Problem(cp.Minimize(objective), [variable[is_observed] == data[is_observed]]).solve(cp.CLARABEL)
    assert_allclose(svt(data, threshold=20, step=step).to_dense(), variable.value, atol=2e-3)


@pytest.mark.parametrize("solver", [ialm, svt])
def test_solver_recovers_sparsely_observed_matrix(solver):
    truth, data = make_low_rank_problem(500, 400, 4, 0.2)
    assert compute_missing_entry_error(solver(data), truth, data) < 1e-5


def test_svt_warns_when_step_size_diverges():
    _, data = make_low_rank_problem()
    with pytest.warns(ConvergenceWarning):
        result = svt(data, step=20, max_iter=30)
    assert not result.converged


def test_ialm_limits_oscillation_at_low_density():
    truth, data = make_low_rank_problem(600, 600, 2, 0.06)
    assert compute_missing_entry_error(ialm(data, max_iter=200), truth, data) < 1e-5
