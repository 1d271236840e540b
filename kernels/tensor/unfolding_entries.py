"""The observed entries as one sparse unfolding for each axis, for the ALS sweeps of CP and Tucker models."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.observed import Observed
from kernels.data.sorting import sort_by_key
from kernels.factorization.row_least_squares import (
    ROW_SQUARED_RESIDUAL,
    ROW_SQUARED_STEP,
    RowProblem,
    refit_rows,
)
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.sparse_products import multiply_sparse, multiply_sparse_transposed
from kernels.linalg.tall_matrices import orthonormalize_columns
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns
from kernels.tensor.index_tree import build_index_tree

# Number of subspace iterations of the spectral initialization. Empirical.
_UNFOLDING_SUBSPACE_ITERATIONS = 3
# The initialization clips the values at this multiple of their root mean square. Empirical.
_UNFOLDING_CLIP_RATIO = 1.0
# Norm of the random perturbation of each unit basis vector. Without it, a vector can be zero on a connected
# component of the observed pattern, and ALS would keep it so. Empirical.
_UNFOLDING_BASIS_NOISE = 0.05


class FactorRefit(NamedTuple):
    """A refitted factor, and the squared norms of the residual after the step and of the step."""

    factor: Array
    squared_residual: float
    squared_step: float


class SparseUnfolding:
    """The entries as a matrix with one row for each index of `axis`.

    Attributes
    ----------
    other_axes : list of int
        The remaining axes, shortest first, which minimizes the node count of their index tree.
    levels : list of TreeLevel
        The index tree of `other_axes`.
    matrix : Observed
        The unfolding. Its columns are the leaves of the tree.
    """

    def __init__(self, observed: Observed, axis: int) -> None:
        shape = observed.shape
        self.other_axes = sorted(set(range(len(shape))) - {axis}, key=lambda other: (shape[other], other))
        indptr = observed.indptr
        values = np.asarray(observed.values, float)
        indices = tuple(observed.indices[other] for other in self.other_axes)
        if axis > 0:
            offsets = np.arange(observed.size, dtype=np.int32)
            indptr, offsets, values = sort_by_key(observed.indices[axis], shape[axis], offsets, values)
            indices = tuple(index.take(offsets) for index in indices)
        other_lengths = tuple(shape[other] for other in self.other_axes)
        self.levels, nodes = build_index_tree(indices, other_lengths, observed.size)
        self.matrix = Observed.from_csr(
            shape=(shape[axis], self.levels[-1].index.size),
            indptr=indptr,
            trailing_indices=(nodes[-1],),
            values=values,
        )
        self._indices = indices
        self._density = observed.density
        self._float32_values = values.astype(np.float32)

    def refit_factor(self, factor: Array, design: Array, ridges: Array, relaxation: float) -> FactorRefit:
        """Refit each row of `factor` to its entries, in the precision of `design`.

        `design` has one row for each leaf, and orthonormal or unit-norm columns over all index combinations,
        padded to a multiple of `HALF_LANES`. The penalties `ridges` are relative to the density.
        """
        matrix = self.matrix
        values = self._float32_values if design.dtype == np.float32 else matrix.values
        rank = factor.shape[1]
        padded = pad_columns(factor, HALF_LANES, design.dtype)
        padded_ridges = pad_columns(self._density * ridges[None], HALF_LANES, design.dtype)[0]
        statistics = refit_rows(
            CSRMatrix(matrix.indptr, matrix.cols, values, None),
            padded,
            design,
            RowProblem(rank, padded_ridges, relaxation, False),
            column_mean_squares=np.full(design.shape[1], self._density * len(factor) / matrix.size),
        )
        totals = np.abs(statistics.sum(axis=0))
        return FactorRefit(
            padded[:, :rank].astype(float), totals[ROW_SQUARED_RESIDUAL], totals[ROW_SQUARED_STEP]
        )

    def estimate_basis(self, rank: int, rng: Generator, *, is_spectral: bool) -> Array:
        """Return `rank` approximate left singular vectors of the complete unfolding, leading ones first.

        Sampling scales the diagonal of the Gram matrix by the density and the rest by its square, so the
        subspace iteration corrects the diagonal. Columns beyond the axis length are random, and all are
        unless `is_spectral` is True.
        """
        length = self.matrix.shape[0]
        vectors = rng.standard_normal((length, rank)) / np.sqrt(length)
        if not is_spectral:
            return vectors
        matrix = self._merge_fibers()
        # The largest entries would give singular vectors that are concentrated on them.
        limit = _UNFOLDING_CLIP_RATIO * self.matrix.root_mean_square
        values = matrix.values.clip(-limit, limit)
        excess_diagonal = (1 - self._density) * np.bincount(matrix.indices[0], values**2, length)[:, None]
        basis = vectors[:, :length]
        for _ in range(_UNFOLDING_SUBSPACE_ITERATIONS):
            coefficients = multiply_sparse_transposed(matrix, values, basis)
            product = multiply_sparse(matrix, values, coefficients) - excess_diagonal * basis
            basis = orthonormalize_columns(product)
        vectors[:, :length] = basis + _UNFOLDING_BASIS_NOISE * vectors[:, :length]
        return vectors

    def _merge_fibers(self) -> Observed:
        """Return `matrix` with one column for each fiber, where the tree has one leaf for each entry."""
        matrix = self.matrix
        if matrix.shape[1] < matrix.size:
            return matrix
        fibers = np.zeros(matrix.size, np.int64)
        for index, level in zip(self._indices, self.levels, strict=True):
            fibers = np.unique(fibers * level.axis_length + index, return_inverse=True)[1]
        return Observed.from_csr(
            shape=matrix.shape,
            indptr=matrix.indptr,
            trailing_indices=(fibers.astype(np.int32),),
            values=matrix.values,
        )
