from functools import partial

import numpy as np
from numpy.testing import assert_allclose

from kernels.gaussian.conditional_mean import minimize_over_missing
from tests.gaussian_reference import compute_conditional_gaussian

DIM = 8
MISSING = np.array([1, 4, 5])


def make_problem():
    """Return a precision matrix, a vector with zeros at `MISSING`, and its conditional mean."""
    rng = np.random.default_rng(0)
    factor = rng.standard_normal((DIM, DIM))
    covariance = factor @ factor.T + np.eye(DIM)
    incomplete = rng.standard_normal(DIM)
    incomplete[MISSING] = np.nan
    expected = incomplete.copy()
    expected[MISSING] = compute_conditional_gaussian(incomplete, np.zeros(DIM), covariance)[0]
    return np.linalg.inv(covariance), np.nan_to_num(incomplete), expected


def test_minimize_over_missing_returns_conditional_mean():
    precision, values, expected = make_problem()
    result = minimize_over_missing(values, MISSING, partial(np.matmul, precision), 20)
    assert_allclose(result, expected, atol=1e-2)


def test_minimize_over_missing_needs_one_iteration_with_exact_preconditioner():
    precision, values, expected = make_problem()
    solve_block = partial(np.linalg.solve, precision[np.ix_(MISSING, MISSING)])
    result = minimize_over_missing(values, MISSING, partial(np.matmul, precision), 1, solve_block)
    assert_allclose(result, expected, atol=1e-10)
