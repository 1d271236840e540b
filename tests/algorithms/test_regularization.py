"""The default regularization of the fixed-rank solvers. experiments/regularization.py has the full sweep."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

from rankfill import als, gauss_newton, gradient_descent, nonnegative, optspace, riemannian_cg, svp
from tests.support import compute_missing_entry_error, make_low_rank_problem

pytestmark = pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")

SOLVERS_WITHOUT_FIXED_RIDGE = [svp, optspace, gradient_descent, riemannian_cg, gauss_newton]
ALL_SOLVERS = pytest.mark.parametrize("solver", [als, nonnegative, *SOLVERS_WITHOUT_FIXED_RIDGE])
# Each case has a true rank of 2, and the offset adds one.
NOISY_CASES = pytest.mark.parametrize(
    ("shape", "rank", "density", "noise", "offset"),
    [
        ((80, 50), 3, 0.2, 0.3, 100),
        ((80, 50), 6, 0.4, 0.5, 0),
        ((200, 20), 3, 0.3, 0.5, 10),
        ((60, 60), 8, 0.2, 0.2, 100),  # Fewer entries than degrees of freedom.
    ],
)


def compute_error(estimate, truth, data):
    return norm((estimate - truth)[np.isnan(data)])


@ALL_SOLVERS
@NOISY_CASES
def test_default_is_more_accurate_than_column_means(solver, shape, rank, density, noise, offset):
    truth, data = make_low_rank_problem(*shape, 2, density, noise=noise, positive=solver is nonnegative)
    fit = solver(data + offset, rank)
    assert fit.converged
    assert compute_error(fit.to_dense() - offset, truth, data) < compute_error(
        np.nanmean(data, axis=0), truth, data
    )


@pytest.mark.filterwarnings("ignore::rankfill.ConvergenceWarning")
@NOISY_CASES
def test_als_default_is_within_five_percent_of_best_ridge(shape, rank, density, noise, offset):
    truth, data = make_low_rank_problem(*shape, 2, density, noise=noise)
    errors = {
        ridge: compute_missing_entry_error(
            als(data + offset, rank, ridge=ridge, max_iter=200), truth + offset, data
        )
        for ridge in [None, *np.geomspace(0.1, 10, 7)]
    }
    assert errors[None] <= 1.05 * min(errors.values())


@ALL_SOLVERS
def test_exact_data_gives_unregularized_fit(solver):
    _, data = make_low_rank_problem(positive=True)
    assert_array_equal(solver(data, 2).to_dense(), solver(data, 2, ridge=0).to_dense())


@ALL_SOLVERS
def test_exact_data_is_recovered_at_rank_with_more_parameters_than_entries(solver):
    truth, data = make_low_rank_problem(60, 50, 2, 0.4, positive=solver is nonnegative)
    assert compute_missing_entry_error(solver(data, 14), truth, data) < 1e-3


@ALL_SOLVERS
def test_underdetermined_tiny_matrix_is_not_shrunk_to_zero(solver):
    filled = solver([[3, 4, None], [None, 5, None], [4, None, 3]], 2).filled()
    assert filled.min() > 2
    assert filled.max() < 7


def test_negligible_noise_gives_unregularized_fit():
    _, data = make_low_rank_problem(noise=0.01)
    assert_array_equal(svp(data, 2).to_dense(), svp(data, 2, ridge=0).to_dense())


def test_fully_observed_data_gets_optimal_singular_value_shrinkage():
    """The oracle is the shrinkage that minimizes the Frobenius error (Gavish and Donoho, 2017)."""
    rng = np.random.default_rng(0)
    left = np.linalg.qr(rng.standard_normal((200, 2)))[0]
    right = np.linalg.qr(rng.standard_normal((200, 2)))[0]
    data = left * [100, 50] @ right.T + rng.standard_normal((200, 200))
    expected = np.sqrt(np.linalg.svdvals(data)[:2] ** 2 - 4 * 200)
    assert_allclose(np.linalg.svdvals(als(data, 2).to_dense())[:2], expected, rtol=0.02)


@ALL_SOLVERS
def test_warm_start_from_regularized_fit_stays_near_it(solver):
    _, data = make_low_rank_problem(80, 50, 2, 0.3, noise=0.3, positive=solver is nonnegative)
    fit = solver(data, 4)
    estimates = []
    solver(data, 4, start=fit, callback=lambda result: estimates.append(result.to_dense()))
    assert max(norm(estimate - fit.to_dense()) for estimate in estimates) < 0.05 * norm(fit.to_dense())


def test_zero_weights_are_equivalent_to_missing_entries():
    _, data = make_low_rank_problem(80, 50, 2, 0.6, noise=0.5)
    is_kept = np.random.default_rng(1).random(data.shape) < 0.4
    expected = als(np.where(is_kept, data, np.nan), 3).to_dense()
    actual = als(np.where(is_kept, data, data + 5), 3, weights=7 * is_kept).to_dense()
    assert norm(actual - expected) < 0.03 * norm(expected)


@pytest.mark.parametrize("solver", [als, gauss_newton])
def test_complex_data_is_regularized(solver):
    rng = np.random.default_rng(0)

    def draw_complex(*shape):
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)

    truth = 5 + 5j + draw_complex(50, 2) @ draw_complex(2, 40)
    data = np.where(rng.random(truth.shape) < 0.35, truth + draw_complex(50, 40), np.nan)
    error = compute_error(solver(data, 5).to_dense(), truth, data)
    assert error < 0.5 * compute_error(np.nanmean(data, axis=0), truth, data)


@pytest.mark.parametrize("solver", SOLVERS_WITHOUT_FIXED_RIDGE)
def test_positive_ridge_raises_value_error(solver):
    with pytest.raises(ValueError, match="ridge must be None or 0, got 2"):
        solver([[1, 2], [2, None]], 1, ridge=2)
