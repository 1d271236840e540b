import pytest

from _matrices import make_ill_conditioned_problem
from rankfill import gauss_newton, observe


@pytest.mark.parametrize("seed", range(3))
def test_gauss_newton_recovers_ill_conditioned_matrix_from_few_entries(seed):
    problem = make_ill_conditioned_problem(500, 1e5, 1.5, seed)
    fit = gauss_newton(observe(problem.values, at=(problem.rows, problem.cols), shape=(500, 500)), 5)
    assert problem.compute_error(fit.model) < 1e-6
