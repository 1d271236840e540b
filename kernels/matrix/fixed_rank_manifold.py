"""Conjugate gradients on the manifold of rank-k matrices (Vandereycken, 2013).

The cost is ‖P_Ω(M - X)‖² / 2. The functions run as Python on an `Observed` matrix, and compiled on the
`MaskedMatrix` of a patch group. They use the functions of `tall_matrices` in place of NumPy's operators,
because each of those has a compiled overload.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.linalg.sparse_products import (
    compute_residual,
    multiply_sparse,
    multiply_sparse_transposed,
    sample_product,
)
from kernels.linalg.tall_matrices import (
    add_scaled_array,
    concatenate_columns,
    dot,
    multiply_matrices,
    multiply_transposed,
    orthonormalize_columns,
    scale_array,
)
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.solver.steps import Step, make_descent_step

# The fraction of the predicted decrease that a step must achieve. From Algorithm 2 of Liu et al. (2019).
_MANIFOLD_ARMIJO_FRACTION = 1e-4
# The number of step sizes that the line search tries, each half the previous one. Empirical.
_MANIFOLD_MAX_LINE_SEARCH_TRIALS = 20


class ManifoldPoint(NamedTuple):
    """The matrix X = left vᵀ.

    `u` and `v` are orthonormal bases of its column and row spaces, and `residuals` is M - X on Ω.
    """

    left: Array
    u: Array
    v: Array
    residuals: Array


class TangentVector(NamedTuple):
    """The tangent vector a vᵀ + u bᵀ at a `ManifoldPoint`, with vᵀ b = 0."""

    a: Array
    b: Array


class CGState(NamedTuple):
    """The iterate `x` and the `previous` one.

    `descent` is the negative gradient at `previous`, and `direction` the search direction there.
    """

    x: ManifoldPoint
    previous: ManifoldPoint
    descent: TangentVector
    direction: TangentVector


@jitable
def make_manifold_point(observed: Any, u: Array, right: Array) -> ManifoldPoint:
    """Return the point u rightᵀ, where `u` is orthonormal."""
    v = orthonormalize_columns(right)
    left = multiply_matrices(u, multiply_transposed(right, v))
    return ManifoldPoint(left, u, v, compute_residual(observed, left, v))


@jitable
def initialize_cg_state(observed: Any, left: Array, right: Array) -> CGState:
    """Return the state at left rightᵀ, with a zero previous gradient and direction."""
    u = orthonormalize_columns(left)
    point = make_manifold_point(observed, u, multiply_matrices(right, multiply_transposed(left, u)))
    zero_tangent = TangentVector(scale_array(0.0, point.u), scale_array(0.0, point.v))
    return CGState(point, point, zero_tangent, zero_tangent)


@jitable
def project_to_tangent_space(point: ManifoldPoint, y_v: Array, yt_u: Array) -> TangentVector:
    """Project a matrix Y on the tangent space at `point`, given ``y_v`` = Y v and ``yt_u`` = Yᵀ u."""
    row_space_component = multiply_matrices(point.v, multiply_transposed(point.v, yt_u))
    return TangentVector(y_v, add_scaled_array(yt_u, -1.0, row_space_component))


@jitable
def transport_tangent(tangent: TangentVector, origin: ManifoldPoint, target: ManifoldPoint) -> TangentVector:
    """Project `tangent`, a tangent vector at `origin`, on the tangent space at `target`."""
    left = concatenate_columns(tangent.a, origin.u)
    right = concatenate_columns(origin.v, tangent.b)
    return project_to_tangent_space(
        target,
        multiply_matrices(left, multiply_transposed(right, target.v)),
        multiply_matrices(right, multiply_transposed(left, target.u)),
    )


@jitable
def compute_tangent_dot(tangent: TangentVector, other: TangentVector) -> float:
    """Return the Frobenius inner product of two tangent vectors at the same point."""
    return dot(tangent.a, other.a) + dot(tangent.b, other.b)


@jitable
def retract_to_manifold(observed: Any, x: ManifoldPoint, t: float, y: TangentVector) -> ManifoldPoint:
    """Return X + t Y, projected on the span of (X + t Y) v.

    This is the projector-splitting retraction (Absil and Oseledets, 2015). It agrees with the best rank-k
    approximation of X + t Y to second order in t, and needs no SVD.
    """
    updated_left = add_scaled_array(x.left, t, y.a)
    u = orthonormalize_columns(updated_left)
    right = add_scaled_array(
        multiply_matrices(x.v, multiply_transposed(updated_left, u)),
        t,
        multiply_matrices(y.b, multiply_transposed(x.u, u)),
    )
    return make_manifold_point(observed, u, right)


@jitable
def compute_negative_gradient(observed: Any, point: ManifoldPoint) -> TangentVector:
    """Return the negative Riemannian gradient of the cost at `point`."""
    return project_to_tangent_space(
        point,
        multiply_sparse(observed, point.residuals, point.v),
        multiply_sparse_transposed(observed, point.residuals, point.u),
    )


@jitable
def take_cg_step(observed: Any, state: CGState) -> CGState:
    """Take steps 2 to 6 of Algorithm 2 in Liu et al. (2019).

    The iterate is unchanged if the line search finds no sufficient decrease.
    """
    point = state.x
    descent = compute_negative_gradient(observed, point)

    # Use the Polak-Ribière direction if it is a descent direction, and otherwise the negative gradient.
    direction = descent
    decrease_rate = compute_tangent_dot(descent, descent)
    previous_squared_norm = compute_tangent_dot(state.descent, state.descent)
    if previous_squared_norm > 0:
        previous_descent = transport_tangent(state.descent, state.previous, point)
        beta = (decrease_rate - compute_tangent_dot(descent, previous_descent)) / previous_squared_norm
        previous_direction = transport_tangent(state.direction, state.previous, point)
        conjugate_decrease_rate = decrease_rate + beta * compute_tangent_dot(descent, previous_direction)
        if beta > 0 and conjugate_decrease_rate > 0:
            direction = TangentVector(
                add_scaled_array(descent.a, beta, previous_direction.a),
                add_scaled_array(descent.b, beta, previous_direction.b),
            )
            decrease_rate = conjugate_decrease_rate

    # Start from the exact minimizer on the tangent space, and backtrack until the Armijo condition holds.
    sampled_direction = sample_product(
        observed, concatenate_columns(direction.a, point.u), concatenate_columns(point.v, direction.b)
    )
    curvature = dot(sampled_direction, sampled_direction)
    if curvature > 0:
        step_size = decrease_rate / curvature
        cost = dot(point.residuals, point.residuals) / 2
        for _ in range(_MANIFOLD_MAX_LINE_SEARCH_TRIALS):
            trial = retract_to_manifold(observed, point, step_size, direction)
            decrease = cost - dot(trial.residuals, trial.residuals) / 2
            if decrease >= _MANIFOLD_ARMIJO_FRACTION * step_size * decrease_rate:
                return CGState(trial, point, descent, direction)
            step_size /= 2
    return CGState(point, point, descent, direction)


def iterate_riemannian_cg(observed: Observed, start: LowRank, rng: Generator) -> Iterator[Step[LowRank]]:
    """Yield the conjugate gradient iterates from `start`, at its rank."""
    state = initialize_cg_state(observed, start.left, start.right)
    while True:
        state = take_cg_step(observed, state)
        model = LowRank(state.x.left, state.x.v)
        yield make_descent_step(model, observed, state.x.residuals, state.previous.residuals)
