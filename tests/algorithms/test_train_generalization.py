"""The tensor-train solvers on few entries, on noisy entries, and at too high a rank."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

from algorithms.tt_wopt import _PenalizedTTObjective
from rankfill import ConvergenceWarning, TensorTrain, observe, tt_als, tt_core_nuclear, tt_sgd, tt_wopt

train_solvers = pytest.mark.parametrize("solve", [tt_als, tt_core_nuclear, tt_sgd, tt_wopt])


def make_problem(shape, rank, entry_count, noise=0.0, seed=0):
    """Return the data with NaN at the missing entries, and the noise-free tensor of unit variance."""
    rng = np.random.default_rng(seed)
    truth = TensorTrain.make_random(shape, (1, *[rank] * (len(shape) - 1), 1), rng).to_dense()
    truth /= truth.std()
    entries = rng.choice(truth.size, entry_count, replace=False)
    data = np.full(shape, np.nan)
    data.flat[entries] = rng.normal(truth.flat[entries], noise)
    return data, truth


def compute_error_relative_to_mean(result, data, truth):
    missing_mask = np.isnan(data)
    return norm((result.to_dense() - truth)[missing_mask]) / norm(np.nanmean(data) - truth[missing_mask])


@train_solvers
@pytest.mark.parametrize(("shape", "rank", "entry_count"), [((30,) * 3, 3, 1080), ((10,) * 5, 2, 1200)])
def test_exact_train_is_recovered_from_few_entries(solve, shape, rank, entry_count):
    data, truth = make_problem(shape, rank, entry_count, seed=1)
    result = solve(data, rank)
    assert result.converged
    assert compute_error_relative_to_mean(result, data, truth) < 1e-3


def test_rank_search_recovers_sparse_four_way_train():
    data, truth = make_problem((30,) * 4, 3, 4000)
    result = tt_als(data)
    assert result.model.ranks == (1, 3, 3, 3, 1)
    assert compute_error_relative_to_mean(result, data, truth) < 1e-4


@train_solvers
def test_noisy_fit_at_too_high_rank_is_accurate_and_keeps_requested_ranks(solve):
    data, truth = make_problem((20,) * 3, 2, 1200, noise=0.5)
    result = solve(data, 5)
    assert result.converged
    assert result.model.ranks == (1, 5, 5, 1)
    assert compute_error_relative_to_mean(result, data, truth) < 0.45


@pytest.mark.parametrize(
    ("solve", "rank"), [(tt_als, None), (tt_als, 2), (tt_core_nuclear, 2), (tt_sgd, 2), (tt_wopt, 2)]
)
def test_pure_noise_gives_mean_and_warning(solve, rank):
    data, _ = make_problem((12,) * 3, 1, 600, noise=1000)
    with pytest.warns(ConvergenceWarning, match="does not generalize") as caught:
        result = solve(data, rank)
    assert len(caught) == 1
    assert not result.converged
    assert_allclose(result.to_dense(), np.nanmean(data))


def test_pure_noise_with_many_entries_per_parameter_gives_warning():
    data, _ = make_problem((20,) * 3, 1, 4000, noise=1000)
    with pytest.warns(ConvergenceWarning, match="does not generalize"):
        assert not tt_als(data, 1).converged


@train_solvers
def test_fewer_entries_than_parameters_give_warning(solve):
    data, _ = make_problem((4,) * 3, 3, 36)
    with pytest.warns(ConvergenceWarning, match="42 parameters, but only 36 entries"):
        assert not solve(data, 3, tol=1e-2).converged


@train_solvers
def test_tol_none_selects_default(solve):
    data, _ = make_problem((6,) * 3, 1, 150)
    assert_array_equal(solve(data, 1, tol=None).to_dense(), solve(data, 1).to_dense())


def test_plain_tt_wopt_reaches_least_squares_stationary_point():
    data, _ = make_problem((7, 8, 9), 2, 400, noise=0.3)
    result = tt_wopt(data, 2, plain=True, tol=1e-14)
    first_core, _, last_core = result.model.cores
    gradient = np.einsum("ijk,aib,ckd->bjc", np.nan_to_num(data - result.to_dense()), first_core, last_core)
    assert norm(gradient) < 1e-5 * norm(first_core) * norm(last_core)


def test_tt_sgd_and_tt_wopt_minimize_same_penalized_objective():
    data, _ = make_problem((6,) * 3, 1, 180, noise=0.7)
    expected = tt_wopt(data, 1).to_dense()
    distance = norm(tt_sgd(data, 1).to_dense() - expected)
    assert distance < 0.3 * norm(tt_sgd(data, 1, plain=True).to_dense() - expected)


def test_penalized_gradient_matches_finite_differences():
    data, _ = make_problem((4, 5, 6), 2, 80)
    objective = _PenalizedTTObjective(observe(data), weight=0.01)
    rng = np.random.default_rng(1)
    cores = TensorTrain.make_random(data.shape, (1, 2, 2, 1), rng).cores
    directions = [rng.standard_normal(core.shape) for core in cores]

    def compute_cost(step_size):
        shifted = [core + step_size * direction for core, direction in zip(cores, directions, strict=True)]
        return norm(objective.compute_residuals(shifted)) ** 2 / 2

    gradients = objective.compute_negative_gradients(cores, objective.compute_residuals(cores))
    expected = (compute_cost(-1e-6) - compute_cost(1e-6)) / 2e-6
    assert sum(map(np.vdot, gradients, directions, strict=True)) == pytest.approx(expected, rel=1e-6)
