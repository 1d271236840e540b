"""The arithmetic of offset reduction on low-rank matrices."""

from math import prod, sqrt

import numpy as np

from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.solver.offsets import OffsetOperations, RankOneTerm


def compute_accurate_svd(left: Array, right: Array) -> tuple[Array, Array, Array]:
    """Return u, s and v of ``left @ right.T``. Unlike a Gram matrix, QR resolves terms below 1e-8 s[0]."""
    left_basis, left_triangle = np.linalg.qr(left)
    right_basis, right_triangle = np.linalg.qr(right)
    u, s, vt = np.linalg.svd(left_triangle @ right_triangle.T, full_matrices=False)
    return left_basis @ u, s, right_basis @ vt.T


def _decompose_sum(model: LowRank, term: RankOneTerm) -> tuple[LowRank, Array]:
    """Return the sum of `model` and `term` as the factors U √s and V √s, and its singular values s."""
    u, s, v = compute_accurate_svd(np.c_[term[0], model.left], np.c_[term[1], model.right])
    return type(model)(u * np.sqrt(s), v * np.sqrt(s)), s


def _keep_leading_terms(model: LowRank, rank: int) -> LowRank:
    """Return the first `rank` terms of `model`."""
    return type(model)(model.left[:, :rank].copy(), model.right[:, :rank].copy())


def add_term_at_fixed_rank(model: LowRank, term: RankOneTerm, tolerance: float) -> LowRank:
    """Return the best approximation of ``model + term`` at the rank of `model`."""
    total, _ = _decompose_sum(model, term)
    return _keep_leading_terms(total, max(model.rank, 1))


def add_term_at_free_rank(model: LowRank, term: RankOneTerm, tolerance: float) -> LowRank:
    """Return ``model + term`` without the trailing terms whose sum has a root mean square in `tolerance`."""
    total, singular_values = _decompose_sum(model, term)
    tail_norms = np.hypot.accumulate(singular_values[::-1])
    rank = np.count_nonzero(tail_norms > tolerance * sqrt(prod(model.shape)))
    return _keep_leading_terms(total, int(rank))


def find_leading_matrix_term(model: LowRank) -> RankOneTerm:
    """Return the term of the largest singular value."""
    u, s, v = compute_accurate_svd(model.left, model.right)
    return u[:, 0] * s[0], v[:, 0]


# For the solvers that take a rank, and for those that select it.
FIXED_RANK_OFFSETS = OffsetOperations(LowRank, add_term_at_fixed_rank, find_leading_matrix_term, ndim=2)
FREE_RANK_OFFSETS = OffsetOperations(LowRank, add_term_at_free_rank, ndim=2)
