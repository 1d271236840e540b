"""`soft_impute` and `soft_impute_path`, against the optimality conditions of their convex problem."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

from rankfill import soft_impute, soft_impute_path
from tests.support import make_low_rank_problem


def compute_duality_gap(data, estimate, penalty):
    """Return the relative duality gap of `estimate`, from dense SVDs."""
    residuals = np.nan_to_num(data - estimate)
    dual_point = residuals * min(1, penalty / norm(residuals, 2))
    dual_objective = np.nansum(dual_point * data) - norm(dual_point) ** 2 / 2
    primal_objective = norm(residuals) ** 2 / 2 + penalty * norm(estimate, "nuc")
    return 1 - dual_objective / primal_objective


def test_soft_impute_matches_convex_solver():
    _, data = make_low_rank_problem(14, 11, noise=0.3)
    variable = cp.Variable(data.shape)
    residuals = cp.multiply(~np.isnan(data), variable - np.nan_to_num(data))
    cp.Problem(cp.Minimize(cp.sum_squares(residuals) / 2 + 0.5 * cp.normNuc(variable))).solve(cp.CLARABEL)
    assert_allclose(soft_impute(data, 0.5, tol=1e-7).to_dense(), variable.value, atol=1e-3)


@pytest.mark.parametrize("penalty", [0.1, 5, 100])
def test_soft_impute_returns_thresholded_svd_of_fully_observed_data(penalty):
    data = np.random.default_rng(0).standard_normal((30, 12))
    u, s, vt = np.linalg.svd(data, full_matrices=False)
    assert_allclose(soft_impute(data, penalty).to_dense(), u * (s - penalty).clip(0) @ vt, atol=1e-3)


@pytest.mark.parametrize("penalty", [4, 10])
def test_soft_impute_closes_duality_gap_at_high_rank(penalty):
    _, data = make_low_rank_problem(300, 250, 10, 0.3, noise=0.35)
    result = soft_impute(data, penalty)
    assert result.converged
    assert result.model.rank >= 50
    assert compute_duality_gap(data, result.to_dense(), penalty) < 1e-3


def test_path_returns_optimal_results_in_order_of_penalties():
    _, data = make_low_rank_problem(noise=0.3)
    penalties = [2, 100, 0.5, 8]
    for result, penalty in zip(soft_impute_path(data, penalties), penalties, strict=True):
        assert compute_duality_gap(data, result.to_dense(), penalty) < 1e-3


def test_large_penalty_gives_zero_model_that_folds_in_zeros():
    _, data = make_low_rank_problem(noise=0.3)
    (result,) = soft_impute_path(data, [100])
    assert result.model.rank == 0
    assert not result.fold_in(np.full(30, np.nan)).any()


@pytest.mark.parametrize(
    ("penalty", "error_type"), [(0, ValueError), (-1, ValueError), (np.nan, ValueError), ("1", TypeError)]
)
def test_soft_impute_rejects_invalid_penalty(penalty, error_type):
    with pytest.raises(error_type, match="penalty must be"):
        soft_impute([[1.0]], penalty)


@pytest.mark.parametrize(("solver", "penalty"), [(soft_impute, 1), (soft_impute_path, [1, 2])])
def test_unknown_keyword_is_reported_against_solver_name(solver, penalty):
    with pytest.raises(TypeError, match=rf"^{solver.__name__}\(\) got an unexpected keyword argument 'tols'"):
        solver([[1.0]], penalty, tols=1)
