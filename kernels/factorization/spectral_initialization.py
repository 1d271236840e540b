"""Starting points for two factors: approximate singular vectors of the data, by subspace iteration."""

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix, partition_rows
from kernels.data.observed import Observed
from kernels.factorization.balancing import balance_factors
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.sparse_products import gather_rows
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import LowRankPlusSparse, compute_leading_triplets
from kernels.runtime.array_types import Array
from kernels.runtime.simd import allocate_aligned
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# The number of products with the data and with its transpose. Empirical.
_SPECTRAL_INIT_ITERATIONS = 3

# This fraction of the largest eigenvalue is added to all, so that whitening amplifies no float32 rounding
# error. Empirical.
_SPECTRAL_INIT_EIGENVALUE_SHIFT = 1e-6

# This fraction of the mean entry count is added to that of each row, to shrink rows with few. Empirical.
_SPECTRAL_INIT_COUNT_SHIFT = 0.1

# The fixed cost of a row, in entries, for partitioning rows among threads. Empirical.
_SPECTRAL_INIT_ROW_COST = 2

# The number of basis vectors beyond the rank, and of subspace iterations, for the textbook start. Empirical.
_ZERO_FILLED_SVD_OVERSAMPLING = 4
_ZERO_FILLED_SVD_PASSES = 10


def compute_zero_filled_svd(observed: Observed, values: Array, rank: int, rng: Generator) -> LowRank:
    """Return the leading `rank` terms of P_Ω(`values`) / p at sampling density p: the textbook start."""
    zero_filled = LowRankPlusSparse.from_sparse(observed, values / observed.density)
    width = rank + _ZERO_FILLED_SVD_OVERSAMPLING
    return compute_leading_triplets(zero_filled, width, _ZERO_FILLED_SVD_PASSES, rng).to_low_rank(rank)


def compute_spectral_factors(csr: CSRMatrix, csc: CSRMatrix, rank: int, rng: Generator) -> LowRank:
    """Return leading singular vectors of the zero-filled data, with rows and columns divided by their counts.

    `csr` and `csc` hold the observed entries by rows and by columns.
    """
    csr = _multiply_values_by_weights(csr)
    csc = _multiply_values_by_weights(csc)
    padded_rank = -(-rank // HALF_LANES) * HALF_LANES
    u = allocate_aligned((csr.indptr.size - 1, padded_rank), np.float32)
    v = allocate_aligned((csc.indptr.size - 1, padded_rank), np.float32)
    v[:] = rng.random(v.shape, np.float32) - 0.5
    for _ in range(_SPECTRAL_INIT_ITERATIONS):
        _whiten_factor(v)
        _compute_normalized_product(csr, v, out=u)
        _whiten_factor(u)
        _compute_normalized_product(csc, u, out=v)
    balance_factors(u, v, padded_rank)
    return LowRank(u[:, :rank], v[:, :rank])


def _multiply_values_by_weights(rows: CSRMatrix) -> CSRMatrix:
    if rows.weights is None:
        return rows
    return CSRMatrix(rows.indptr, rows.cols, rows.values * rows.weights, None)


def _whiten_factor(factor: Array) -> None:
    """Make the columns of `factor` orthogonal with a mean square of 1, in place, the dominant one first."""
    eigenvalues, eigenvectors = np.linalg.eigh((factor.T @ factor).astype(float))
    shift = _SPECTRAL_INIT_EIGENVALUE_SHIFT * eigenvalues[-1]
    whitening = eigenvectors * np.sqrt(len(factor) / (eigenvalues.clip(0) + shift + FLOAT32_MIN_DENOMINATOR))
    factor[:] = factor @ whitening[:, ::-1].astype(factor.dtype)


def _compute_normalized_product(rows: CSRMatrix, factor: Array, out: Array) -> None:
    """Set `out` to ``rows @ factor``, with each row divided by its shifted entry count."""
    out[:] = 0
    block_bounds = partition_rows(rows, _SPECTRAL_INIT_ROW_COST, factor.shape[1])
    gather_rows(block_bounds, rows.indptr, rows.cols, rows.values, factor, out)
    entry_counts = np.diff(rows.indptr)
    out /= (entry_counts + _SPECTRAL_INIT_COUNT_SHIFT * entry_counts.mean()).astype(out.dtype)[:, None]
