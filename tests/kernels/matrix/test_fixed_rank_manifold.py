"""The geometry of the fixed-rank manifold, against dense formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose

from kernels.linalg.masked_overloads import MaskedMatrix
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import orthonormalize_columns
from kernels.matrix.fixed_rank_manifold import (
    compute_negative_gradient,
    compute_tangent_dot,
    initialize_cg_state,
    project_to_tangent_space,
    retract_to_manifold,
    take_cg_step,
    transport_tangent,
)
from kernels.matrix.rank_one_updates import run_rank_sweep
from kernels.runtime.jit import kernel
from rankfill import observe
from tests.support import make_low_rank_problem


def make_random_point(seed):
    """Return 12 x 9 data, a random point of rank 3, and a random tangent vector at that point."""
    rng = np.random.default_rng(seed)
    _, data = make_low_rank_problem(12, 9, seed=seed)
    observed = observe(data)
    point = initialize_cg_state(observed, rng.standard_normal((12, 3)), rng.standard_normal((9, 3))).x
    matrix = rng.standard_normal((12, 9))
    return observed, point, project_to_tangent_space(point, matrix @ point.v, matrix.T @ point.u)


def densify_tangent(point, tangent):
    return tangent.a @ point.v.T + point.u @ tangent.b.T


@given(st.integers(0, 1000))
def test_gradient_matches_finite_differences(seed):
    observed, point, tangent = make_random_point(seed)
    forward_cost = norm(retract_to_manifold(observed, point, 1e-6, tangent).residuals) ** 2 / 2
    backward_cost = norm(retract_to_manifold(observed, point, -1e-6, tangent).residuals) ** 2 / 2
    derivative = -compute_tangent_dot(compute_negative_gradient(observed, point), tangent)
    assert derivative == pytest.approx((forward_cost - backward_cost) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("step_size", [1e-2, 1e-3])
def test_retraction_matches_truncated_svd_to_second_order(step_size):
    observed, point, tangent = make_random_point(0)
    u, s, vt = np.linalg.svd(point.left @ point.v.T + step_size * densify_tangent(point, tangent))
    expected = (u[:, :3] * s[:3]) @ vt[:3]
    retracted = retract_to_manifold(observed, point, step_size, tangent)
    assert norm(retracted.left @ retracted.v.T - expected) < 10 * step_size**3


def test_transport_matches_dense_projection():
    _, origin, tangent = make_random_point(0)
    _, target, _ = make_random_point(1)
    matrix = densify_tangent(origin, tangent)
    u_projector = target.u @ target.u.T
    v_projector = target.v @ target.v.T
    expected = u_projector @ matrix + matrix @ v_projector - u_projector @ matrix @ v_projector
    assert_allclose(densify_tangent(target, transport_tangent(tangent, origin, target)), expected, atol=1e-12)


@given(st.integers(0, 20), st.integers(1, 8))
def test_basis_is_orthonormal_and_spans_columns_at_any_condition_number(log_condition_number, width):
    rng = np.random.default_rng(log_condition_number)
    scaled_columns = rng.standard_normal((30, width)) * np.logspace(0, -log_condition_number, width)
    matrix = scaled_columns @ rng.standard_normal((width, width))
    basis = orthonormalize_columns(matrix)
    assert_allclose(basis.T @ basis, np.eye(width), atol=1e-12)
    assert_allclose(basis @ (basis.T @ matrix), matrix, atol=1e-11)


def run_sweep_and_cg_steps(observed, left, right):
    """Return the factors after one rank sweep and three conjugate gradient steps."""
    left, right = run_rank_sweep(observed, left, right, compute_residual(observed, left, right), 0.01, 0.0)
    state = initialize_cg_state(observed, left, right)
    for _ in range(3):
        state = take_cg_step(observed, state)
    return state.x.left, state.x.v


run_compiled_sweep_and_cg_steps = kernel(run_sweep_and_cg_steps)


@given(st.integers(6, 70), st.integers(6, 70), st.integers(2, 5))
def test_compiled_float32_steps_match_python_steps(row_count, column_count, rank):
    _, data = make_low_rank_problem(row_count, column_count, 6, 0.8)
    observed = observe(data)
    values = np.zeros(data.shape, np.float32, order="F")
    values[observed.indices] = observed.values
    mask = np.asfortranarray(~np.isnan(data), np.float32)
    u, s, vt = np.linalg.svd(values)
    left = np.asfortranarray(u[:, :rank] * s[:rank])
    right = np.asfortranarray(vt[:rank].T)

    actual_left, actual_right = run_compiled_sweep_and_cg_steps(MaskedMatrix(values, mask), left, right)
    expected_left, expected_right = run_sweep_and_cg_steps(observed, left.astype(float), right.astype(float))
    assert_allclose(actual_left @ actual_right.T, expected_left @ expected_right.T, atol=2e-3)
