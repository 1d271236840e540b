"""The regularization path solvers `men`, `men_sp` and `tnnr`."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.linalg import norm, svd
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator

from rankfill import men, men_sp, tnnr
from schatten_measurements import make_dct_operator, make_gaussian_operator
from tests.support import compute_missing_entry_error, make_low_rank_problem

BOTH_ALGORITHMS = pytest.mark.parametrize("algorithm", ["majorize", "alternating"])


def collect_plain_iterates(data, iteration_count, **options):
    """Return the first dense iterates of the paper's iteration, at a fixed penalty."""
    iterates = []

    def record_iterate(result):
        iterates.append(result.to_dense())
        return result.n_iter == iteration_count

    men_sp(data, plain=True, decay=0, tol=0, callback=record_iterate, **options)
    assert iterates
    return iterates


def solve_elastic_net(operator, measurements, shape, penalty, epsilon):
    """Return the minimizer of the objective of `men`, from a general convex solver."""
    variable = cp.Variable(shape)
    loss = cp.sum_squares(operator @ variable.flatten("C") - measurements) / 2
    regularizer = cp.normNuc(variable) + epsilon * cp.sum_squares(variable)
    cp.Problem(cp.Minimize(loss + penalty * regularizer)).solve(cp.CLARABEL)
    return variable.value


@BOTH_ALGORITHMS
def test_plain_iterates_match_dense_implementation_of_paper(algorithm):
    data = 10 * make_low_rank_problem(20, 15)[1]
    penalty = 30.0
    p = 0.6
    epsilon = 1e-3
    threshold = (penalty * p) ** (1 / (2 - p))
    expected = np.zeros(data.shape)
    shrunk_values = np.zeros(15)
    for actual in collect_plain_iterates(
        data, 30, penalty=penalty, p=p, epsilon=epsilon, algorithm=algorithm
    ):
        u, s, vt = svd(np.where(np.isnan(data), expected, data), full_matrices=False)
        weights = s ** (p - 1) if algorithm == "majorize" else (shrunk_values + threshold) ** (p - 1)
        shrunk_values = np.maximum(s - penalty * p * weights, 0) / (1 + 2 * penalty * epsilon)
        expected = (u * shrunk_values) @ vt
        assert_allclose(actual, expected, atol=1e-8)


@BOTH_ALGORITHMS
def test_one_step_per_stage_matches_dense_implementation_of_listing(algorithm):
    data = make_low_rank_problem(20, 15)[1]
    p = 0.5
    decay = 0.8
    iterates = []

    def record_iterate(result):
        iterates.append(result.to_dense())
        return result.n_iter == 30

    options = {"p": p, "decay": decay, "algorithm": algorithm}
    men_sp(data, plain=True, noise=0, stage_max_iter=1, callback=record_iterate, **options)
    # The initial threshold is a randomized estimate, so it is inferred from the first iterate.
    leading_value = norm(np.nan_to_num(data), 2)
    shrink_amount = leading_value - norm(iterates[0], 2)
    if algorithm == "majorize":
        penalty = shrink_amount / p / leading_value ** (p - 1)
    else:
        penalty = shrink_amount ** (2 - p) / p
    expected = np.zeros(data.shape)
    shrunk_values = np.zeros(15)
    assert len(iterates) == 30
    for actual in iterates:
        u, s, vt = svd(np.where(np.isnan(data), expected, data), full_matrices=False)
        threshold = (penalty * p) ** (1 / (2 - p))
        weights = s ** (p - 1) if algorithm == "majorize" else (shrunk_values + threshold) ** (p - 1)
        shrunk_values = np.maximum(s - penalty * p * weights, 0)
        expected = (u * shrunk_values) @ vt
        assert_allclose(actual, expected, atol=1e-8)
        penalty *= decay


@BOTH_ALGORITHMS
@pytest.mark.parametrize("size", [30, 200], ids=["full SVD", "partial SVD"])
def test_plain_objective_is_nonincreasing_at_fixed_penalty(algorithm, size):
    _, data = make_low_rank_problem(size, size, 3, 0.3, noise=0.1)
    penalty = 20.0
    smoothing = (penalty / 2) ** (2 / 3) if algorithm == "alternating" else 0.0
    objectives = []
    for estimate in collect_plain_iterates(data, 50, penalty=penalty, algorithm=algorithm):
        singular_values = svd(estimate, compute_uv=False).round(9)
        loss = np.nansum((data - estimate) ** 2) / 2
        objectives.append(loss + penalty * np.sqrt(singular_values + smoothing).sum())
    assert objectives[-1] < 0.99 * objectives[0]
    assert np.diff(objectives).max() <= 1e-9 * objectives[0]


@BOTH_ALGORITHMS
def test_factored_sweeps_reach_fixed_point_of_plain_iteration(algorithm):
    _, data = make_low_rank_problem(noise=0.1)
    options = {"penalty": 8, "epsilon": 1e-3, "algorithm": algorithm}
    result = men_sp(data, tol=1e-10, **options)
    plain_iterates = collect_plain_iterates(data, 20, start=result, **options)
    assert_allclose(plain_iterates[-1], result.to_dense(), atol=1e-4)


def test_men_matches_convex_solver_on_observed_entries():
    _, data = make_low_rank_problem(12, 10, noise=0.3)
    is_observed = ~np.isnan(data)
    operator = np.eye(data.size)[is_observed.ravel()]
    expected = solve_elastic_net(operator, data[is_observed], data.shape, penalty=1, epsilon=0.05)
    assert_allclose(men(data, penalty=1, epsilon=0.05).to_dense(), expected, atol=3e-3)


def test_men_matches_convex_solver_on_operator_measurements():
    truth, _ = make_low_rank_problem(12, 10)
    operator = 3 * np.random.default_rng(0).standard_normal((70, truth.size))
    measurements = operator @ truth.ravel()
    expected = solve_elastic_net(operator, measurements, truth.shape, penalty=50, epsilon=0.05)
    result = men(measurements, operator=operator, shape=truth.shape, penalty=50, epsilon=0.05)
    assert_allclose(result.to_dense(), expected, atol=3e-3)


def test_tnnr_does_not_shrink_leading_singular_values():
    _, data = make_low_rank_problem(40, 30, 5, 1)
    expected = svd(data, compute_uv=False)[:5] - [0, 0, 4, 4, 4]
    _, singular_values, _ = tnnr(data, 2, penalty=4).model.svd()
    assert_allclose(singular_values, expected, atol=0.01)


def test_men_sp_recovers_matrix_at_density_where_men_fails():
    truth, data = make_low_rank_problem(80, 80, 4, 0.22)
    assert compute_missing_entry_error(men_sp(data), truth, data) < 1e-5
    assert compute_missing_entry_error(men(data), truth, data) > 0.05


@pytest.mark.parametrize("make_operator", [make_gaussian_operator, make_dct_operator])
@pytest.mark.parametrize("operator_scale", [1, 1e-30])
def test_men_sp_recovers_matrix_from_operator_of_any_scale(make_operator, operator_scale):
    truth = 1e5 * make_low_rank_problem(20, 20)[0]
    operator = operator_scale * make_operator(200, 20, np.random.default_rng(1))
    result = men_sp(operator @ truth.ravel(), operator=operator, shape=truth.shape)
    assert result.converged
    assert norm(result.filled() - truth) < 1e-5 * norm(truth)


def test_men_sp_interpolates_noise_only_when_noise_is_zero():
    truth, data = make_low_rank_problem(100, 80, 3, 0.4, noise=0.2)
    interpolating_result = men_sp(data, noise=0)
    assert interpolating_result.history.residual[-1] < 1e-6
    max_error = 0.55 * compute_missing_entry_error(interpolating_result, truth, data)
    assert compute_missing_entry_error(men_sp(data), truth, data) < max_error
    assert compute_missing_entry_error(men_sp(data, noise=0.2 * truth.std()), truth, data) < max_error


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"shape": None}, TypeError, "must be passed together, got shape=None"),
        ({"operator": None}, TypeError, "must be passed together, got operator=None"),
        ({"shape": (2, 3)}, ValueError, "must map the 6 entries"),
        ({"data": [1, 2, np.nan, 4]}, ValueError, "got nan at index 2"),
        ({"operator": 1j * np.eye(4)}, TypeError, "must be real"),
        ({"operator": np.zeros((4, 4))}, ValueError, "not all zero"),
        ({"operator": LinearOperator((4, 4), lambda x: x, lambda x: 2 * x)}, ValueError, "not the transpose"),
        ({"noise": 1, "penalty": 1}, TypeError, "only one of"),
        ({"decay": 0}, ValueError, "decay must be"),
        ({"stage_max_iter": 0}, ValueError, "stage_max_iter must be"),
        ({"p": 1.5}, ValueError, "p must be"),
    ],
)
def test_men_sp_reports_cause_of_invalid_argument(arguments, error_type, message):
    valid_arguments = {"data": np.ones(4), "operator": np.eye(4), "shape": (2, 2)}
    with pytest.raises(error_type, match=message):
        men_sp(**valid_arguments | arguments)


@pytest.mark.parametrize(("solver", "arguments"), [(men, ()), (men_sp, ()), (tnnr, (1,))])
def test_unknown_keyword_is_reported_against_solver_name(solver, arguments):
    with pytest.raises(TypeError, match=rf"^{solver.__name__}\(\) got an unexpected keyword argument 'nois'"):
        solver([[1.0]], *arguments, nois=1)
