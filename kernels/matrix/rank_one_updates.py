"""One sweep of rank estimation by rank-one updates (Shi, Lu and Cheung, 2018; Liu et al., 2019).

Like `fixed_rank_manifold`, the sweep runs as Python on an `Observed` matrix, and compiled on the
`MaskedMatrix` of a patch group. Equation numbers are those of Liu et al.
"""

from math import sqrt
from typing import Any

import numpy as np

from kernels.linalg.sparse_products import multiply_sparse, multiply_sparse_transposed
from kernels.linalg.tall_matrices import add_scaled_array, multiply_matrices, multiply_transposed
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable, kernel

# The lower limit of a norm in a denominator. Its square is still a normal float32 number.
_RANK_SWEEP_MIN_NORM = 1e-18


@jitable
def _dot_rows(matrix: Array, row: int, other: Array, other_row: int) -> float:
    """Return ``matrix[row] @ other[other_row]``, in the dtype of `matrix`."""
    inner_product = matrix.dtype.type(0)
    for i in range(matrix.shape[1]):
        inner_product += matrix[row, i] * other[other_row, i]
    return inner_product


@jitable
def _update_row(target: Array, row: int, scale: float, weight: float, source: Array, source_row: int) -> None:
    """Set ``target[row]`` to ``scale * target[row] + weight * source[source_row]``, in the target's dtype."""
    typed_scale = target.dtype.type(scale)
    typed_weight = target.dtype.type(weight)
    for i in range(target.shape[1]):
        target[row, i] = typed_scale * target[row, i] + typed_weight * source[source_row, i]


@kernel
def _update_terms(u: Array, at_u: Array, v: Array, mu: float, alpha: float) -> int:
    """Update the terms w_r u_r v_rᵀ of a matrix A sequentially, in place, and return the new rank.

    Each term is a row of the arrays. On entry, `u` is A v and `at_u` is Aᵀ A v. Every new u_r is a linear
    combination of the rows of `u`, so Aᵀ u_r needs no further product with A. On exit, `u` contains w_r u_r.
    Below, R is A minus the terms before r.
    """
    rank = v.shape[0]
    w = np.zeros(rank)
    for r in range(v.shape[0]):
        # Equation (8): u_r = R v_r / ‖R v_r‖.
        for s in range(r):
            weight = -w[s] * _dot_rows(v, s, v, r)
            _update_row(u, r, 1.0, weight, u, s)
            _update_row(at_u, r, 1.0, weight, at_u, s)
        inverse_u_norm = 1 / max(sqrt(_dot_rows(u, r, u, r)), _RANK_SWEEP_MIN_NORM)
        _update_row(u, r, inverse_u_norm, 0.0, u, r)
        _update_row(at_u, r, inverse_u_norm, 0.0, at_u, r)

        # Equation (9): v_r = Rᵀ u_r / ‖Rᵀ u_r‖.
        _update_row(v, r, 0.0, 1.0, at_u, r)
        for s in range(r):
            _update_row(v, r, 1.0, -w[s] * _dot_rows(u, s, u, r), v, s)
        v_norm = sqrt(_dot_rows(v, r, v, r))
        _update_row(v, r, 1 / max(v_norm, _RANK_SWEEP_MIN_NORM), 0.0, v, r)

        # Equation (11): soft thresholding. The term then changes the objective by alpha - w_r² / 2.
        w[r] = max(v_norm - mu, 0.0)
        if r > 0 and w[r] ** 2 <= 2 * alpha:
            rank = r
            break
    for r in range(rank):
        _update_row(u, r, w[r], 0.0, u, r)
    return rank


@jitable
def run_rank_sweep(
    observed: Any, left: Array, v: Array, residuals: Array, mu: float, alpha: float
) -> tuple[Array, Array]:
    """Update each term of A = left vᵀ + P_Ω(residuals) once, and return the new `left` and `v`.

    The columns of `v` have unit norm. The weight of each term is reduced by `mu`. The first term whose weight
    is at most √(2 `alpha`) is removed, with all later ones, but the leading term is always kept.
    """
    a_v = add_scaled_array(
        multiply_sparse(observed, residuals, v), 1.0, multiply_matrices(left, multiply_transposed(v, v))
    )
    at_a_v = add_scaled_array(
        multiply_sparse_transposed(observed, residuals, a_v),
        1.0,
        multiply_matrices(v, multiply_transposed(left, a_v)),
    )
    left_rows = np.ascontiguousarray(a_v.T)
    v_rows = v.T.copy()
    rank = _update_terms(left_rows, np.ascontiguousarray(at_a_v.T), v_rows, mu, alpha)
    return left_rows[:rank].T, v_rows[:rank].T
