"""Offset reduction, through the solvers that use it."""

from functools import reduce
from inspect import unwrap

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

import rankfill
from tests.support import make_low_rank_problem


@pytest.mark.parametrize("name", ["als", "svp", "nonnegative", "cp_wopt", "tt_als"])
def test_product_with_dominant_mean_is_recovered_at_its_own_rank(name):
    rng = np.random.default_rng(0)
    truth = np.outer(100 + rng.standard_normal(40), 100 + rng.standard_normal(30))
    result = getattr(rankfill, name)(np.where(rng.random(truth.shape) < 0.6, truth, np.nan), 1)
    assert result.converged
    assert_allclose(result.to_dense(), truth, rtol=0, atol=1e-4 * truth.std())


def test_offsets_of_tensor_slices_are_harmless():
    rng = np.random.default_rng(0)
    signal = reduce(np.multiply.outer, (rng.standard_normal(length) for length in (12, 10, 8)))
    truth = signal + 1e8 * rng.random((10, 1))
    result = rankfill.tt_als(np.where(rng.random(truth.shape) < 0.6, truth, np.nan), 2)
    assert_allclose(result.to_dense(), truth, rtol=0, atol=1e-3)


def test_complex_offset_is_harmless():
    truth, data = make_low_rank_problem()
    assert_allclose(rankfill.als(1j * data + 1e9, 3).to_dense() - 1e9, 1j * truth, atol=1e-3)


def test_requested_and_estimated_ranks_include_offset():
    _, data = make_low_rank_problem()
    assert rankfill.als(data + 1e9, 3).model.rank == 3
    assert rankfill.estimate_rank(data + 1e9) == 3


def test_nonnegative_factors_stay_nonnegative():
    _, data = make_low_rank_problem()
    model = rankfill.nonnegative(data + 1e9, 3).model
    assert min(model.left.min(), model.right.min()) >= 0


@pytest.mark.parametrize("penalty", [2, 3000])
def test_soft_impute_is_optimal_for_data_with_offset(penalty):
    _, data = make_low_rank_problem(noise=0.1)
    data += 273
    estimate = rankfill.soft_impute(data, penalty).to_dense()
    residuals = np.nan_to_num(data - estimate)
    primal = norm(residuals) ** 2 / 2 + penalty * norm(estimate, "nuc")
    dual_point = residuals * min(1, penalty / norm(residuals, 2))
    dual = np.nansum(dual_point * data) - norm(dual_point) ** 2 / 2
    assert primal - dual < 5e-3 * primal


def test_explicit_ridge_is_stationary_for_data_with_offset():
    _, data = make_low_rank_problem(noise=0.1)
    model = rankfill.als(data + 273, 3, ridge=2.0).model
    residuals = np.nan_to_num(data + 273 - model.to_dense())
    assert norm(residuals @ model.right - 2.0 * model.left) < 0.1 * norm(2.0 * model.left)


@pytest.mark.parametrize(("offset", "plain"), [(10, False), (273, True)])
@pytest.mark.filterwarnings("ignore::rankfill.ConvergenceWarning")
def test_small_offset_and_plain_option_leave_data_unchanged(offset, plain):
    _, data = make_low_rank_problem()
    expected = unwrap(rankfill.svp)(data + offset, 3, plain=plain, max_iter=20).to_dense()
    assert_array_equal(rankfill.svp(data + offset, 3, plain=plain, max_iter=20).to_dense(), expected)


def test_callback_and_history_are_in_units_of_input():
    _, data = make_low_rank_problem(noise=0.1)
    data += 1e6
    iterates = []
    result = rankfill.riemannian_cg(data, 3, callback=iterates.append)
    residual = norm(np.nan_to_num(data - result.to_dense())) / norm(np.nan_to_num(data))
    assert result.history.residual[-1] == pytest.approx(residual, rel=0.01)
    assert [iterate.n_iter for iterate in iterates] == list(range(1, result.n_iter + 1))
    assert iterates[0].to_dense().mean() == pytest.approx(1e6, abs=10)


def test_warm_start_with_offset_saves_iterations():
    truth, data = make_low_rank_problem()
    initial_result = rankfill.als(data + 1e9, 3)
    result = rankfill.als(data + 1e9, 3, start=initial_result)
    assert result.n_iter < initial_result.n_iter / 2
    assert_allclose(result.to_dense() - 1e9, truth, atol=1e-3)


def test_warning_is_issued_once_at_caller():
    _, data = make_low_rank_problem()
    with pytest.warns(rankfill.ConvergenceWarning, match="after 2 iterations") as caught:
        rankfill.men_sp(data + 1e9, max_iter=2)
    assert [warning.filename for warning in caught] == [__file__]
