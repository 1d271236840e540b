"""Condition one Gaussian on the known entries of every row of a table: the E-step of `gaussian_em`.

With precision matrix P, the missing entries m of a row have the covariance P[m, m]⁻¹. The cost of a row is
therefore cubic in its number of missing entries.
"""

from typing import NamedTuple

import numpy as np

from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.tall_matrices import compute_tall_gram
from kernels.linalg.vector_operations import add_multiple, dot_padded
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.parallel import map_chunks, parallel_kernel, partition_evenly
from kernels.runtime.simd import (
    QUAD_VECTOR,
    allocate_aligned,
    fma,
    load,
    load_scalar,
    pad_columns,
    splat,
    store,
)
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR

# The chunks of rows are independent of the thread count, so the summation order and the result are too.
# This is their maximum number. Empirical.
_MAX_CONDITIONING_CHUNK_COUNT = 16
# The minimum number of multiply-adds in a chunk is a constant, plus a term for each element of the chunk's
# matrix of partial sums. Empirical.
_MIN_CONDITIONING_CHUNK_COST = 100_000
_MIN_CONDITIONING_COST_PER_MOMENT = 50


class ConditionalMoments(NamedTuple):
    """The result of conditioning every row of a table.

    Attributes
    ----------
    means, variances : ndarray
        The conditional mean and variance of each missing entry, in row-major order.
    second_moments : ndarray of shape (d + 1, d + 1)
        The expected sum of x xᵀ over the rows x, each extended by a 1.
    """

    means: Array
    variances: Array
    second_moments: Array


class _MissingEntries(NamedTuple):
    """The missing entries of a table in CSR format, with an output mean and variance for each."""

    indptr: Array
    cols: Array
    means: Array
    variances: Array


class IncompleteTable:
    """A standardized table and the pattern of its missing entries.

    Attributes
    ----------
    standardized : ndarray
        ``(values - mean) / scale`` where `known` is true, and 0 elsewhere.
    """

    def __init__(self, values: Array, known: Array, mean: Array, scale: Array) -> None:
        row_count, column_count = values.shape
        padded_width = (column_count // HALF_LANES + 1) * HALF_LANES
        self._padded_rows = allocate_aligned((row_count, padded_width), float)
        self.standardized = self._padded_rows[:, :column_count]
        missing_counts = np.empty(row_count, np.int64)

        def convert_chunk(rows: slice) -> Array:
            """Standardize `rows`, and return the column of each of their missing entries."""
            self.standardized[rows] = np.where(known[rows], (values[rows] - mean) / scale, 0)
            self._padded_rows[rows, column_count] = 1  # With a column of ones, x xᵀ includes x.
            missing_counts[rows] = column_count - np.count_nonzero(known[rows], axis=1)
            return (np.flatnonzero(~known[rows]) % column_count).astype(np.int32)

        self._missing_cols = np.concatenate(map_chunks(convert_chunk, row_count, width=column_count))
        self._indptr = np.r_[0, missing_counts.cumsum()]
        self._known_moments = compute_tall_gram(self._padded_rows)

        row_costs = missing_counts * (missing_counts**2 + 2.0 * column_count) + 1
        cumulative_costs = np.r_[0, np.cumsum(row_costs)]
        self._cost = cumulative_costs[-1]
        min_chunk_cost = _MIN_CONDITIONING_CHUNK_COST + _MIN_CONDITIONING_COST_PER_MOMENT * column_count**2
        chunk_count = int(np.clip(self._cost // min_chunk_cost, 1, _MAX_CONDITIONING_CHUNK_COUNT))
        self._chunk_bounds = cumulative_costs.searchsorted(np.linspace(0, self._cost, chunk_count + 1))
        self._workspace = np.empty((chunk_count, (missing_counts.max() + len(QUAD_VECTOR)) ** 2))

    def compute_conditional_moments(self, mean: Array, precision: Array) -> ConditionalMoments:
        """Condition the Gaussian with this standardized `mean` and `precision` on each row."""
        chunk_count = len(self._workspace)
        means, variances = np.empty((2, self._missing_cols.size))
        missing = _MissingEntries(self._indptr, self._missing_cols, means, variances)
        chunk_sums = np.zeros((chunk_count, *self._known_moments.shape))
        # The product of this matrix and a row x that is extended by a 1 is P (x - mean).
        augmented_precision = pad_columns(np.column_stack([precision, -precision @ mean]), HALF_LANES)
        _condition_chunks(
            partition_evenly(chunk_count, self._cost),
            self._chunk_bounds,
            self._padded_rows,
            augmented_precision,
            missing,
            chunk_sums,
            self._workspace,
        )
        half_moments = chunk_sums.sum(axis=0)
        second_moments = self._known_moments + half_moments + half_moments.T
        size = self.standardized.shape[1] + 1
        return ConditionalMoments(means, variances, second_moments[:size, :size])


@parallel_kernel
def _condition_chunks(
    chunk_start: int,
    chunk_stop: int,
    chunk_bounds: Array,
    rows: Array,
    augmented_precision: Array,
    missing: _MissingEntries,
    chunk_sums: Array,
    workspace: Array,
) -> None:
    """Write the means and variances of `missing`, and add a matrix H to each chunk's sum.

    H + Hᵀ is the contribution of the chunk's missing entries to the expected second moments.
    """
    lanes = len(QUAD_VECTOR)
    for chunk in range(chunk_start, chunk_stop):
        half_moments = chunk_sums[chunk]
        system = workspace[chunk]
        for i in range(chunk_bounds[chunk], chunk_bounds[chunk + 1]):
            row = rows[i]
            start = missing.indptr[i]
            size = missing.indptr[i + 1] - start
            pitch = size // lanes * lanes + lanes

            # Assemble P[m, m], followed by the column -P[m] (x - mean) and by zero padding.
            for j in range(size):
                precision_row = augmented_precision[load_scalar(missing.cols, start + j)]
                store(system, (j + 1) * pitch - lanes, splat(0, system, QUAD_VECTOR))
                system[np.uint64(j * pitch + size)] = -dot_padded(precision_row, row)
                for k in range(size):
                    col = load_scalar(missing.cols, start + k)
                    system[np.uint64(j * pitch + k)] = load_scalar(precision_row, col)

            # The system becomes the conditional covariance, followed by the conditional mean.
            _invert_block(system, size, pitch)
            for j in range(size):
                moment_row = half_moments[load_scalar(missing.cols, start + j)]
                mean = load_scalar(system, j * pitch + size)
                missing.means[start + j] = mean
                missing.variances[start + j] = load_scalar(system, j * pitch + j)
                add_multiple(moment_row, mean, row)
                for k in range(size):
                    moment = load_scalar(system, j * pitch + k) + mean * load_scalar(system, k * pitch + size)
                    moment_row[np.uint64(load_scalar(missing.cols, start + k))] += 0.5 * moment


@inlined
def _invert_block(system: Array, size: int, pitch: int) -> None:
    """Replace [A, B] with [A⁻¹, A⁻¹ B] by Gauss–Jordan elimination, for a positive definite A.

    `system` is flat, and has `size` rows of `pitch` elements.
    """
    for k in range(size):
        inverse_pivot = 1 / max(load_scalar(system, k * pitch + k), FLOAT64_MIN_DENOMINATOR)
        system[np.uint64(k * pitch + k)] = 1
        for t in range(k * pitch, (k + 1) * pitch, len(QUAD_VECTOR)):
            store(system, t, load(system, t, QUAD_VECTOR) * splat(inverse_pivot, system, QUAD_VECTOR))
        for i in range(size):
            if i != k:
                multiplier = -load_scalar(system, i * pitch + k)
                for t in range(0, pitch, len(QUAD_VECTOR)):
                    pivot_row = load(system, k * pitch + t, QUAD_VECTOR)
                    target_row = load(system, i * pitch + t, QUAD_VECTOR)
                    store(system, i * pitch + t, fma(multiplier, pivot_row, target_row))
                system[np.uint64(i * pitch + k)] = multiplier * inverse_pivot
