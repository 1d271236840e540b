import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from _matrices import make_random_problem
from rankfill import als, soft_impute
from tests.support import compute_missing_entry_error, make_low_rank_problem


@pytest.mark.parametrize("rank", [1, 4, 9, 16, 21, 33, 70])
def test_als_recovers_matrix_of_given_rank(rank):
    truth, data = make_low_rank_problem(260, 240, rank, rate=0.8)
    assert compute_missing_entry_error(als(data, rank), truth, data) < 2e-6


def test_als_exceeds_float32_accuracy_with_small_tol():
    truth, data = make_low_rank_problem()
    assert compute_missing_entry_error(als(data, 2, tol=1e-12), truth, data) < 1e-11


def test_als_recovers_matrix_from_very_sparse_data():
    problem = make_random_problem((50_000, 50_000), 2, 1_000_000)
    assert problem.compute_error(als(problem.to_observed(), 2, max_iter=100).model) < 1e-5


@pytest.mark.filterwarnings("ignore::rankfill.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(4))
def test_als_residual_stays_small_on_coherent_matrix(seed):
    fit = als(make_random_problem((200, 200), 3, 4800, seed, spikiness=1.5).to_observed(), 3, max_iter=500)
    assert fit.history.residual[50:].max() < 0.1


def test_als_result_is_stationary_for_weighted_ridge_objective():
    _, data = make_low_rank_problem(noise=0.2)
    weights = 50 * np.random.default_rng(1).random(data.shape)
    model = als(7 * data, 2, ridge=30, weights=weights, tol=1e-10).model
    weighted_residuals = weights * np.nan_to_num(7 * data - model.to_dense())
    assert_allclose(weighted_residuals @ model.right, 30 * model.left, atol=0.1)
    assert_allclose(weighted_residuals.T @ model.left, 30 * model.right, atol=0.1)


def test_als_ignores_entries_with_zero_weight():
    truth, data = make_low_rank_problem()
    is_outlier = np.random.default_rng(1).random(data.shape) < 0.1
    assert (
        compute_missing_entry_error(als(data + 1e3 * is_outlier, 2, weights=~is_outlier), truth, data) < 1e-4
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(3), "weights has shape"),
        (np.array([[1, -1], [1, 1]]), r"\(0, 1\) is missing or negative"),
        (csr_array(np.eye(2)), r"\(0, 1\) is missing or negative"),
        (np.zeros((2, 2)), "are zero"),
    ],
)
def test_als_rejects_invalid_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        als([[1, 2], [3, None]], 1, weights=weights)


def test_als_with_ridge_matches_soft_impute():
    _, data = make_low_rank_problem(noise=0.2)
    assert_allclose(als(data, 6, ridge=4).to_dense(), soft_impute(data, 4).to_dense(), atol=2e-3)
