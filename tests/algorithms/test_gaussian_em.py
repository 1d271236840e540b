import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from rankfill import gaussian_em
from tests.support import compute_missing_entry_error, make_low_rank_problem


def maximize_likelihood(incomplete):
    """Return the maximum likelihood mean and covariance, from a generic optimizer."""
    dim = incomplete.shape[1]
    known = ~np.isnan(incomplete)

    def unpack_parameters(parameters):
        factor = parameters[dim:].reshape(dim, dim)
        return parameters[:dim], factor @ factor.T

    def compute_negative_log_likelihood(parameters):
        mean, covariance = unpack_parameters(parameters)
        log_likelihood = 0.0
        for pattern in np.unique(known, axis=0):
            marginal = multivariate_normal(mean[pattern], covariance[np.ix_(pattern, pattern)])
            rows = incomplete[(known == pattern).all(axis=1)]
            log_likelihood += np.sum(marginal.logpdf(rows[:, pattern]))
        return -log_likelihood

    initial_parameters = np.r_[np.nanmean(incomplete, axis=0), np.eye(dim).ravel()]
    return unpack_parameters(minimize(compute_negative_log_likelihood, initial_parameters).x)


def make_mixed_scale_problem():
    """Return a noisy low-rank table with column scales from 1e-4 to 1e4, and a mask of missing entries."""
    _, noisy = make_low_rank_problem(1500, 10, 3, 1, noise=0.3)
    truth = noisy * np.geomspace(1e-4, 1e4, 10)
    return truth, np.random.default_rng(1).random(truth.shape) < 0.2


def test_gaussian_em_without_shrinkage_maximizes_likelihood():
    _, incomplete = make_low_rank_problem(60, 3, 3, 0.75, noise=0.5)
    incomplete += [1, -2, 5]
    incomplete = incomplete[~np.isnan(incomplete).all(axis=1)]
    expected_mean, expected_covariance = maximize_likelihood(incomplete)
    model = gaussian_em(incomplete, shrinkage=0, tol=1e-8).model
    assert_allclose(model.mean, expected_mean, atol=1e-4)
    assert_allclose(model.covariance, expected_covariance, atol=1e-4)


@pytest.mark.parametrize("neighbor_count", [0, 40])
def test_prediction_intervals_have_nominal_coverage_with_mixed_column_scales(neighbor_count):
    truth, missing = make_mixed_scale_problem()
    result = gaussian_em(np.where(missing, np.nan, truth), neighbours=neighbor_count)
    errors = np.abs(result.filled() - truth)[missing]
    is_covered = errors < 1.645 * result.std(*missing.nonzero())
    assert is_covered.mean() == pytest.approx(0.9, abs=0.035)


@pytest.mark.parametrize("neighbor_count", [0, 40])
def test_std_is_zero_at_observed_entries(neighbor_count):
    truth, missing = make_mixed_scale_problem()
    result = gaussian_em(np.where(missing, np.nan, truth), neighbours=neighbor_count)
    assert not result.std(*(~missing).nonzero()).any()


def test_local_model_reduces_error_on_nonlinear_data():
    rng = np.random.default_rng(0)
    truth = np.sin(np.outer(rng.uniform(-2, 2, 800), np.arange(1, 7)) + np.arange(6))
    incomplete = np.where(rng.random(truth.shape) < 0.1, np.nan, truth)
    local_error = compute_missing_entry_error(gaussian_em(incomplete, neighbours=40), truth, incomplete)
    global_error = compute_missing_entry_error(gaussian_em(incomplete), truth, incomplete)
    assert local_error < 0.6 * global_error


def test_gaussian_em_converges_on_collinear_columns_with_long_missing_runs():
    rng = np.random.default_rng(0)
    random_walks = rng.standard_normal((300, 3)).cumsum(axis=0)
    truth = random_walks @ rng.standard_normal((3, 40)) + np.arange(300)[:, None]
    incomplete = rng.normal(truth, 1e-3)
    for col, start in enumerate(rng.integers(200, size=40)):
        run_length = 200 if col < 3 else 90
        incomplete[start : start + run_length, col] = np.nan
    result = gaussian_em(incomplete, max_iter=400)
    assert result.converged
    assert compute_missing_entry_error(result, truth, incomplete) < 1e-4
