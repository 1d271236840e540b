"""The iterates of ``plain=True``, against dense transcriptions of the textbook methods."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

from rankfill import als, gradient_descent, optspace
from tests.support import compute_missing_entry_error, make_low_rank_problem

RANK = 2
ITERATION_COUNT = 5


@pytest.fixture(scope="module")
def data():
    return make_low_rank_problem(30, 25, RANK, 0.7, noise=0.1)[1]


def collect_plain_iterates(solver, data, **options):
    iterates = []

    def record_iterate(result):
        iterates.append(result.to_dense())
        return result.n_iter == ITERATION_COUNT

    solver(data, RANK, plain=True, tol=0, callback=record_iterate, **options)
    assert len(iterates) == ITERATION_COUNT
    return iterates


def compute_spectral_start(data):
    u, s, vt = np.linalg.svd(np.nan_to_num(data) / np.isfinite(data).mean())
    return u[:, :RANK], s[:RANK], vt[:RANK].T


@pytest.mark.parametrize("ridge", [None, 0.5])
def test_plain_als_matches_exact_alternating_least_squares(data, ridge):
    def solve_factor(matrix, fixed_factor):
        penalty = 0 if ridge is None else ridge * np.eye(RANK)
        rows = []
        for row in matrix:
            design = fixed_factor[np.isfinite(row)]
            rows.append(np.linalg.solve(design.T @ design + penalty, design.T @ row[np.isfinite(row)]))
        return np.array(rows)

    _, s, v = compute_spectral_start(data)
    v = v * np.sqrt(s)
    for actual in collect_plain_iterates(als, data, ridge=ridge):
        u = solve_factor(data, v)
        v = solve_factor(data.T, u)
        assert_allclose(actual, u @ v.T, atol=1e-5)


def test_plain_gradient_descent_matches_unscaled_gradient_steps(data):
    u, s, v = compute_spectral_start(data)
    u = u * np.sqrt(s)
    v = v * np.sqrt(s)
    step_size = 1 / (2 * np.isfinite(data).mean() * s[0])
    for actual in collect_plain_iterates(gradient_descent, data):
        residuals = np.nan_to_num(data - u @ v.T)
        u_step = step_size * residuals @ v
        v_step = step_size * residuals.T @ u
        u = u + u_step
        v = v + v_step
        assert_allclose(actual, u @ v.T, atol=1e-5)


def test_plain_optspace_matches_grassmann_descent_with_exact_core(data):
    is_observed = np.isfinite(data)

    def fit_core(u, v):
        design = np.kron(u, v)[is_observed.ravel()]
        core = np.linalg.lstsq(design, data[is_observed])[0].reshape(RANK, RANK)
        return core, np.nan_to_num(data - u @ core @ v.T)

    u, _, v = compute_spectral_start(data)  # At this density, trimming removes nothing.
    core, residuals = fit_core(u, v)
    for actual in collect_plain_iterates(optspace, data):
        u_direction = residuals @ v @ core.T
        v_direction = residuals.T @ u @ core
        decrease_rate = norm(u_direction) ** 2 + norm(v_direction) ** 2
        for step_size in 2 / (is_observed.mean() * norm(core, 2) ** 2) * 0.5 ** np.arange(20):
            trial_u = np.linalg.qr(u + step_size * u_direction)[0]
            trial_v = np.linalg.qr(v + step_size * v_direction)[0]
            if norm(residuals) ** 2 - norm(fit_core(trial_u, trial_v)[1]) ** 2 >= step_size * decrease_rate:
                break
        u = trial_u
        v = trial_v
        core, residuals = fit_core(u, v)
        assert_allclose(actual, u @ core @ v.T, atol=1e-5)


@pytest.mark.parametrize("solver", [als, gradient_descent, optspace])
def test_plain_method_recovers_well_conditioned_matrix(solver):
    truth, data = make_low_rank_problem()
    assert compute_missing_entry_error(solver(data, RANK, plain=True), truth, data) < 1e-5


@pytest.mark.parametrize("solver", [als, gradient_descent, optspace])
def test_plain_method_returns_zeros_for_zero_data(solver):
    assert_allclose(solver([[0, 0, 0], [0, 0, None], [0, 0, 0]], RANK, plain=True).to_dense(), 0, atol=1e-9)
