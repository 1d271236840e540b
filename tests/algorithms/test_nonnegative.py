import numpy as np
import pytest

from rankfill import nonnegative
from tests.support import compute_missing_entry_error


@pytest.fixture(scope="module")
def solved_problem():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((60, 4)).clip(0) @ rng.standard_normal((4, 50)).clip(0)
    data = np.where(rng.random(truth.shape) < 0.7, truth + 0.05 * rng.standard_normal(truth.shape), np.nan)
    return truth, data, nonnegative(data, 4, ridge=0)


def test_nonnegative_recovers_missing_entries(solved_problem):
    truth, data, fit = solved_problem
    assert compute_missing_entry_error(fit, truth, data) < 0.05


def test_nonnegative_factors_satisfy_kkt_conditions(solved_problem):
    _, data, fit = solved_problem
    u = fit.model.left
    v = fit.model.right
    errors = np.nan_to_num(fit.to_dense() - data)
    for factor, gradient in (u, errors @ v), (v, errors.T @ u):
        assert factor.min() >= 0
        assert np.abs(np.minimum(factor, gradient)).max() < 2e-3


def test_folded_in_row_is_nonnegative(solved_problem):
    _, _, fit = solved_problem
    assert fit.fold_in(np.r_[5.0, np.zeros(9), np.full(40, np.nan)]).min() >= 0
