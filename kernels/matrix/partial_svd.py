"""Leading singular triplets of a matrix that is accessed only through products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.linalg.sparse_products import multiply_sparse, multiply_sparse_transposed
from kernels.linalg.tall_matrices import (
    compute_thin_svd,
    concatenate_columns,
    orthogonalize_against_basis,
    orthonormalize_columns,
)
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR

# The memory check assumes this many simultaneous copies of the left and right bases. Empirical.
_SUBSPACE_WORKING_COPIES = 8
# The block width and the number of subspace iterations of a spectral norm estimate. Empirical.
_SPECTRAL_NORM_BLOCK_WIDTH = 4
_SPECTRAL_NORM_PASSES = 8


@dataclass(frozen=True, eq=False)
class LowRankPlusSparse:
    """The sum of `low_rank` and the sparse matrix with `entries` on the pattern of `observed`."""

    low_rank: LowRank
    observed: Observed
    entries: Array

    @classmethod
    def from_sparse(cls, observed: Observed, entries: Array) -> LowRankPlusSparse:
        """Return the matrix with `entries` on the pattern of `observed`, and zeros elsewhere."""
        return cls(LowRank.zeros(observed.shape), observed, entries)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.observed.shape

    def matmat(self, block: Array) -> Array:
        """Return the matrix times `block`."""
        sparse_product = multiply_sparse(self.observed, self.entries, block)
        if self.low_rank.rank == 0:
            return sparse_product
        return self.low_rank.left @ (self.low_rank.right.T @ block) + sparse_product

    def rmatmat(self, block: Array) -> Array:
        """Return the transpose of the matrix times `block`."""
        sparse_product = multiply_sparse_transposed(self.observed, self.entries, block)
        if self.low_rank.rank == 0:
            return sparse_product
        return self.low_rank.right @ (self.low_rank.left.T @ block) + sparse_product

    def to_dense(self) -> Array:
        """Return all entries."""
        dense = self.low_rank.to_dense()
        rows, cols = self.observed.indices
        offsets = rows * np.int64(dense.shape[1]) + cols
        dense.reshape(-1)[offsets] += self.entries
        return dense


@dataclass(frozen=True, eq=False)
class DenseMatrix:
    """A dense matrix with the interface of `LowRankPlusSparse`."""

    entries: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    def matmat(self, block: Array) -> Array:
        """Return the matrix times `block`."""
        return self.entries @ block

    def rmatmat(self, block: Array) -> Array:
        """Return the transpose of the matrix times `block`."""
        return self.entries.T @ block

    def to_dense(self) -> Array:
        """Return all entries, without a copy."""
        return self.entries


type Operand = LowRankPlusSparse | DenseMatrix


class SingularTriplets(NamedTuple):
    """Orthonormal singular vectors `u` and `v`, and the singular values `s` in descending order."""

    u: Array
    s: Array
    v: Array

    def to_low_rank(self, rank: int) -> LowRank:
        """Return the sum of the leading `rank` terms, with an orthonormal right factor."""
        return LowRank(self.u[:, :rank] * self.s[:rank], self.v[:, :rank])


class KrylovEstimate(NamedTuple):
    """The result of `compute_krylov_triplets` for a matrix A."""

    spectral_norm: float  # A lower bound on that of A.
    deflated_diagonal: Array  # The diagonal of Uᵀ A V, for the deflated U and V.
    triplets: SingularTriplets  # The leading triplets in the orthogonal complement of U and V.


def resize_basis(basis: Array, width: int, shape: tuple[int, ...], rng: Generator) -> Array:
    """Return `basis`, truncated or extended with random columns to ``min(width, *shape)`` columns."""
    width = min(width, *shape)
    if width <= basis.shape[1]:
        return basis[:, :width]
    require_memory(
        (sum(shape), _SUBSPACE_WORKING_COPIES * width), "use a fixed-rank solver such as riemannian_cg"
    )
    return np.hstack([basis, rng.standard_normal((len(basis), width - basis.shape[1]))])


def refine_triplets(matrix: Operand, image: Array) -> SingularTriplets:
    """Complete one subspace iteration, given ``image = matrix.matmat(basis)``.

    The result is the SVD of `matrix` projected on the span of `image`. With the previous right singular
    vectors as the basis, one iteration is enough to track a slowly changing matrix.
    """
    left_basis = orthonormalize_columns(image)
    v, s, rotation = compute_thin_svd(matrix.rmatmat(left_basis))
    return SingularTriplets(left_basis @ rotation, s, v)


def compute_leading_triplets(matrix: Operand, width: int, passes: int, rng: Generator) -> SingularTriplets:
    """Estimate the leading `width` triplets by `passes` subspace iterations from a random basis."""
    basis = resize_basis(np.zeros((matrix.shape[1], 0)), width, matrix.shape, rng)
    for _ in range(passes - 1):
        basis = orthonormalize_columns(matrix.rmatmat(matrix.matmat(basis)))
    return refine_triplets(matrix, matrix.matmat(basis))


def estimate_spectral_norm(matrix: Operand, rng: Generator) -> float:
    """Return a lower bound that approximates the largest singular value of `matrix`."""
    triplets = compute_leading_triplets(matrix, _SPECTRAL_NORM_BLOCK_WIDTH, _SPECTRAL_NORM_PASSES, rng)
    return float(triplets.s[0])


def compute_krylov_triplets(
    matrix: Operand, deflated: SingularTriplets, block: Array, should_stop: Callable[[list[float]], bool]
) -> KrylovEstimate:
    """Run block Lanczos from `block`, in the orthogonal complement of the singular vectors of `deflated`.

    After each step, `should_stop` receives all estimates so far of the largest singular value in that
    complement. The result has at most as many triplets as `block` has columns.
    """
    deflated_rank = deflated.s.size
    width = block.shape[1]
    basis = deflated.v
    images = matrix.matmat(deflated.v) if deflated_rank > 0 else deflated.u
    projected_images = deflated.u[:, :0]
    gram = np.zeros((0, 0))
    estimates = []
    block = _truncate_to_complement(block, basis)
    while block.size > 0:
        block = orthogonalize_against_basis(block, basis)
        image = matrix.matmat(block)
        projected_image = image - deflated.u @ (deflated.u.T @ image)
        basis = concatenate_columns(basis, block)
        images = concatenate_columns(images, image)
        projected_images = concatenate_columns(projected_images, projected_image)
        gram = projected_images.T @ projected_images
        estimates.append(_compute_largest_singular_value(gram))
        if should_stop(estimates):
            break
        block = _truncate_to_complement(matrix.rmatmat(projected_image), basis)

    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    s = np.sqrt(eigenvalues[::-1][:width].clip(FLOAT64_MIN_DENOMINATOR))
    rotation = eigenvectors[:, ::-1][:, :width]
    triplets = SingularTriplets(projected_images @ (rotation / s), s, basis[:, deflated_rank:] @ rotation)
    spectral_norm = _compute_largest_singular_value(images.T @ images) if deflated_rank > 0 else estimates[-1]
    deflated_diagonal = np.einsum("ik,ik->k", deflated.u, images[:, :deflated_rank])
    return KrylovEstimate(spectral_norm, deflated_diagonal, triplets)


def _truncate_to_complement(block: Array, basis: Array) -> Array:
    """Return at most as many columns of `block` as the orthogonal complement of `basis` has dimensions."""
    return block[:, : len(basis) - basis.shape[1]]


def _compute_largest_singular_value(gram: Array) -> float:
    """Return the spectral norm of a matrix, given its `gram` matrix."""
    return float(np.sqrt(np.linalg.eigvalsh(gram).max(initial=0)))
