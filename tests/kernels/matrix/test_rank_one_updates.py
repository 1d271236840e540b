"""The rank sweep, against a dense implementation of Algorithm 1 of Liu et al. (2019)."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

from kernels.matrix.fixed_rank_manifold import initialize_cg_state
from kernels.matrix.rank_one_updates import run_rank_sweep
from rankfill import observe
from tests.support import make_low_rank_problem


def run_dense_sweep(matrix, right, mu, alpha):
    """Return the rank-one terms of one sweep over `matrix`, starting from the columns of `right`."""
    terms = []
    remainder = matrix
    for initial_v in right.T:
        u = remainder @ initial_v / norm(remainder @ initial_v)
        v = remainder.T @ u / norm(remainder.T @ u)
        weight = max(u @ remainder @ v - mu, 0)
        if terms and weight**2 <= 2 * alpha:
            break
        terms.append(weight * np.outer(u, v))
        remainder = remainder - terms[-1]
    return terms


@pytest.mark.parametrize(("mu", "alpha"), [(0.0, 0.0), (0.4, 0.0), (0.4, 8.0)])
def test_rank_sweep_matches_dense_implementation(mu, alpha):
    rng = np.random.default_rng(2)
    _, data = make_low_rank_problem(12, 9, seed=2)
    observed = observe(data)
    point = initialize_cg_state(observed, rng.standard_normal((12, 5)), rng.standard_normal((9, 5))).x
    filled = point.left @ point.v.T
    filled[observed.indices] = observed.values
    expected_terms = run_dense_sweep(filled, point.v, mu, alpha)

    left, right = run_rank_sweep(observed, point.left, point.v, point.residuals, mu, alpha)
    assert left.shape[1] == len(expected_terms)
    assert (len(expected_terms) < 5) == (alpha > 0)
    assert_allclose(left @ right.T, sum(expected_terms), atol=1e-12)
