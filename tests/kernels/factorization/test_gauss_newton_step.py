import numpy as np
import pytest

from kernels.factorization.gauss_newton_step import build_entry_index, compute_newton_step
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.runtime.simd import pad_columns
from rankfill import observe
from tests.support import make_low_rank_problem


@pytest.mark.parametrize("rank", [1, 5, 11])
def test_newton_step_approximates_dense_solution(rank):
    observed = observe(make_low_rank_problem(25, 20)[1])
    rng = np.random.default_rng(0)
    u = rng.standard_normal((25, rank))
    v = rng.standard_normal((20, rank))
    damping = 2.0
    jacobian = np.zeros((observed.size, 45, rank))
    for entry, (i, j) in enumerate(zip(*observed.indices, strict=True)):
        jacobian[entry, i] = v[j]
        jacobian[entry, 25 + j] = u[i]
    jacobian = jacobian.reshape(observed.size, -1)
    hessian = jacobian.T @ jacobian + damping * np.eye(45 * rank)
    expected = np.linalg.solve(hessian, jacobian.T @ observed.values)
    padded_factors = (pad_columns(u, HALF_LANES), pad_columns(v, HALF_LANES))
    steps = compute_newton_step(*build_entry_index(observed), *padded_factors, rank, observed.values, damping)
    error = np.vstack(steps)[:, :rank].ravel() - expected
    assert error @ hessian @ error < 0.02 * expected @ hessian @ expected
