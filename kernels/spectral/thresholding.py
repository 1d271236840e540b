"""Weighted singular value shrinkage, by a warm-started partial SVD or a dense SVD, whichever is cheaper."""

from collections.abc import Callable
from math import inf, prod

import numpy as np
from numpy.random import Generator

from kernels.linalg.tall_matrices import compute_gram_eigenvectors
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import Operand, SingularTriplets, refine_triplets, resize_basis
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR

# Maps the leading singular values to their weights.
type WeightFunction = Callable[[Array], Array]

# The basis has this many vectors beyond the rank, plus the rank over the divisor. They accelerate
# convergence, and detect an increase of the rank. Empirical.
_SHRINKAGE_OVERSAMPLING = 6
_SHRINKAGE_OVERSAMPLING_DIVISOR = 8
# The limit of subspace iterations at one basis width. Empirical.
_SHRINKAGE_MAX_SUBSPACE_ITERATIONS = 12
# The number of entries in the largest matrix that is made dense, which takes 800 MB. Empirical.
_SHRINKAGE_MAX_DENSE_SIZE = 10**8

# The coefficients of the cost model in `_is_dense_cheaper`, measured relative to a matrix product.
_DENSE_SVD_PRODUCT_COST = 3
_DENSE_SVD_EIGENSOLVER_COST = 8
_PARTIAL_SVD_PRODUCT_COST = 16
_PARTIAL_SVD_ORTHOGONALIZATION_COST = 24
_PARTIAL_SVD_CORE_COST = 50
_PARTIAL_SVD_FIXED_COST = 5e6


class Shrinkage:
    """Singular value shrinkage of a sequence of similar matrices, warm-started from the previous subspace."""

    def __init__(self, start: LowRank, rng: Generator) -> None:
        self._rng = rng
        self._basis = start.right
        self._rank = start.rank

    def __call__(
        self,
        matrix: Operand,
        threshold: float,
        compute_weights: WeightFunction | None = None,
        *,
        accuracy: float,
        max_rank: float = inf,
    ) -> LowRank:
        r"""Return the minimizer of :math:`\|X - A\|^2 / 2 + \tau \sum_i w_i \sigma_i(X)`.

        Each singular value :math:`s_i` of :math:`A` becomes :math:`\max(s_i - \tau w_i, 0)`.

        Parameters
        ----------
        matrix : Operand
            The matrix :math:`A`.
        threshold : float
            The threshold :math:`\tau`.
        compute_weights : callable, optional
            Returns the weights :math:`w_i`, which must be nondecreasing. By default they are 1.
        accuracy : float
            The error of the result, in the Frobenius norm, at which the partial SVD stops.
        max_rank : float, default inf
            The partial SVD also stops once it has at least this many terms.

        Returns
        -------
        LowRank
            The minimizer, with orthogonal columns in ``left`` and orthonormal columns in ``right``.
        """
        triplets = self._compute_partial_svd(matrix, threshold, compute_weights, accuracy, max_rank)
        if triplets is None:
            triplets = _compute_svd_from_gram(matrix.to_dense())
        shrunk_values = _shrink_singular_values(triplets.s, threshold, compute_weights)
        self._basis = triplets.v
        self._rank = shrunk_values.size
        return SingularTriplets(triplets.u, shrunk_values, triplets.v).to_low_rank(self._rank)

    def _compute_partial_svd(
        self,
        matrix: Operand,
        threshold: float,
        compute_weights: WeightFunction | None,
        accuracy: float,
        max_rank: float,
    ) -> SingularTriplets | None:
        """Run subspace iteration. Return None if the rank is so high that the dense SVD is cheaper."""
        basis = self._basis
        width = self._rank + _SHRINKAGE_OVERSAMPLING + self._rank // _SHRINKAGE_OVERSAMPLING_DIVISOR
        while not _is_dense_cheaper(matrix, width):
            image = matrix.matmat(resize_basis(basis, width, matrix.shape, self._rng))
            for _ in range(_SHRINKAGE_MAX_SUBSPACE_ITERATIONS):
                triplets = refine_triplets(matrix, image)
                basis = triplets.v
                rank = _shrink_singular_values(triplets.s, threshold, compute_weights).size
                is_basis_too_narrow = rank == triplets.s.size and rank < min(matrix.shape)
                if is_basis_too_narrow:
                    break
                image = matrix.matmat(basis)
                if _estimate_shrinkage_error(triplets, image, threshold, compute_weights) <= accuracy:
                    break
            # The basis of a large matrix grows only between calls, so that one call cannot exhaust memory.
            can_widen = rank < max_rank and prod(matrix.shape) <= _SHRINKAGE_MAX_DENSE_SIZE
            if not (is_basis_too_narrow and can_widen):
                return triplets
            width *= 2
        return None


def _shrink_singular_values(
    singular_values: Array, threshold: float, compute_weights: WeightFunction | None
) -> Array:
    """Subtract the weighted `threshold` from `singular_values`, and return the positive results."""
    if compute_weights is None:
        shrunk_values = singular_values - threshold
    else:
        shrunk_values = singular_values - threshold * compute_weights(singular_values)
    return shrunk_values[shrunk_values > 0]


def _estimate_shrinkage_error(
    triplets: SingularTriplets, image: Array, threshold: float, compute_weights: WeightFunction | None
) -> float:
    """Estimate the Frobenius error of shrinking the approximate `triplets` of A, given ``image = A @ v``.

    The residual of a triplet bounds the further increase of its value, and the rotation of its vectors.
    """
    residual_norms = np.linalg.norm(image - triplets.u * triplets.s, axis=0)
    upper_bounds = np.hypot(triplets.s, residual_norms)
    shrunk_bounds = _shrink_singular_values(upper_bounds, threshold, compute_weights)
    rank = shrunk_bounds.size
    sensitivities = np.sqrt(shrunk_bounds / (triplets.s[:rank] + shrunk_bounds))
    return float(np.linalg.norm(residual_norms[:rank] * sensitivities))


def _is_dense_cheaper(matrix: Operand, width: int) -> bool:
    """Return whether the dense SVD of `matrix` is feasible, and cheaper than a partial SVD of `width`."""
    short_side, long_side = sorted(matrix.shape)
    dense_cost = (
        _DENSE_SVD_PRODUCT_COST * long_side * short_side**2 + _DENSE_SVD_EIGENSOLVER_COST * short_side**3
    )
    partial_cost = (
        _PARTIAL_SVD_PRODUCT_COST * matrix.entries.size * width
        + _PARTIAL_SVD_ORTHOGONALIZATION_COST * (long_side + short_side) * width**2
        + _PARTIAL_SVD_CORE_COST * width**3
        + _PARTIAL_SVD_FIXED_COST
    )
    return short_side * long_side <= _SHRINKAGE_MAX_DENSE_SIZE and dense_cost < partial_cost


def _compute_svd_from_gram(matrix: Array) -> SingularTriplets:
    """Return the SVD from the eigenvectors of the smaller Gram matrix, three times as fast as LAPACK's SVD.

    The singular values are the norms of the products with those vectors. The square roots of the eigenvalues
    would have only half the significant digits.
    """
    is_tall = matrix.shape[0] >= matrix.shape[1]
    tall_matrix = matrix if is_tall else matrix.T
    v = compute_gram_eigenvectors(tall_matrix)[1]
    u = tall_matrix @ v
    s = np.sqrt(np.einsum("ij,ij->j", u, u))
    u /= np.maximum(s, FLOAT64_MIN_DENOMINATOR)
    s = np.minimum.accumulate(s)  # Rounding can violate the descending order.
    if is_tall:
        return SingularTriplets(u, s, v)
    return SingularTriplets(v, s, u)
