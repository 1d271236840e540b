"""One preconditioned gradient step on each row's ridge regression: for high ranks and low accuracy.

The objective is that of `kernels.factorization.row_least_squares`. The row width is a compile-time constant,
so that a row's gradient stays in registers and needs one read of the fixed factor per entry. Each multiple of
8 is compiled separately, in about two seconds.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels.data.compressed_rows import CSRMatrix, partition_rows
from kernels.factorization.row_least_squares import (
    ROW_PRECONDITIONER_SHIFT,
    ROW_SQUARED_RESIDUAL,
    ROW_SQUARED_STEP,
)
from kernels.linalg.row_accumulation import HALF_LANES, get_weight
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import (
    HALF_VECTOR,
    LANES,
    Constant,
    add_scaled_to_tile,
    fma,
    load,
    load_scalar,
    make_constant,
    make_tile,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# A step is this multiple of the line minimum, whose length is at most the inverse of the minimum curvature.
# Empirical.
_ROW_STEP_RELAXATION = 1.1
_ROW_STEP_MIN_CURVATURE = 0.01

# The number of entries by which prefetching leads. Empirical.
_PREFETCH_DISTANCE = 8

# The approximate numbers of entries from which a long row's curvature and the preconditioner are estimated.
# Empirical.
_CURVATURE_SAMPLE_SIZE = 256
_ROW_STEP_PRECONDITIONER_SAMPLE_SIZE = 4000

# For partitioning rows among threads: the fixed cost of a row in entries, and the cost of an entry per
# column. Empirical.
_ROW_STEP_ROW_COST = 4
_ROW_STEP_ENTRY_COST = 3

# The rows of the kernel's `column_table`, which has one column for each column of the factor.
_COLUMN_TABLE_RIDGE = 0  # The diagonal of the ridge matrix.
_COLUMN_TABLE_MEAN_SQUARES = 1  # The mean squares of the fixed factor.
_COLUMN_TABLE_MASK = 2  # 1 for a column that is fitted, and 0 for one that is fixed.
_COLUMN_TABLE_OFF_DIAGONAL = (
    3  # From here on, the ridge matrix without its diagonal, if it has other elements.
)


class RowStepResult(NamedTuple):
    """The statistics of one call of `step_rows`."""

    squared_residual: float  # Before the step.
    squared_step: float  # In the norm that the objective's curvature defines.
    mean_squares: Array  # Of the columns of the fixed factor, over a sample of the entries.


def step_rows(rows: CSRMatrix, factor: Array, fixed_factor: Array, ridge: Array) -> RowStepResult:
    """Update the first ``len(ridge)`` columns of `factor` in place. `ridge` is a matrix, or its diagonal."""
    rank = len(ridge)
    width = factor.shape[1]
    if ridge.ndim == 1:
        column_table = np.zeros((_COLUMN_TABLE_OFF_DIAGONAL, width), factor.dtype)
        column_table[_COLUMN_TABLE_RIDGE, :rank] = ridge
    else:
        column_table = np.zeros((_COLUMN_TABLE_OFF_DIAGONAL + rank, width), factor.dtype)
        column_table[_COLUMN_TABLE_RIDGE, :rank] = ridge.diagonal()
        column_table[_COLUMN_TABLE_OFF_DIAGONAL:, :rank] = ridge - np.diag(ridge.diagonal())
    odd_stride = (rows.cols.size // _ROW_STEP_PRECONDITIONER_SAMPLE_SIZE) | 1
    column_table[_COLUMN_TABLE_MEAN_SQUARES] = np.mean(fixed_factor[rows.cols[::odd_stride]] ** 2, axis=0)
    column_table[_COLUMN_TABLE_MASK, :rank] = 1

    row_statistics = np.empty((len(factor), 2))
    block_bounds = partition_rows(rows, _ROW_STEP_ROW_COST, _ROW_STEP_ENTRY_COST * width)
    vector_count = make_constant(width // HALF_LANES)
    _step_rows_kernel(block_bounds, rows, factor, fixed_factor, column_table, row_statistics, vector_count)
    return RowStepResult(
        squared_residual=float(row_statistics[:, ROW_SQUARED_RESIDUAL].sum()),
        squared_step=float(row_statistics[:, ROW_SQUARED_STEP].sum()),
        mean_squares=column_table[_COLUMN_TABLE_MEAN_SQUARES, :rank],
    )


@inlined
def _dot_fixed_width(a: Array, a_offset: int, b: Array, b_offset: int, vector_count: Constant) -> Any:
    """Return the inner product of ``len(vector_count)`` SIMD vectors at the flat offsets of `a` and `b`."""
    # Two accumulators alternate, so that consecutive additions are independent.
    recent_sum = load(a, a_offset, HALF_VECTOR) * load(b, b_offset, HALF_VECTOR)
    older_sum = splat(0, a, HALF_VECTOR)
    for k in range(HALF_LANES, len(vector_count) * HALF_LANES, HALF_LANES):
        updated_sum = older_sum + load(a, a_offset + k, HALF_VECTOR) * load(b, b_offset + k, HALF_VECTOR)
        older_sum = recent_sum
        recent_sum = updated_sum
    return sum_lanes(recent_sum + older_sum)


@parallel_kernel
def _step_rows_kernel(
    row_start: int,
    row_stop: int,
    rows: CSRMatrix,
    factor: Array,
    fixed_factor: Array,
    column_table: Array,
    row_statistics: Array,
    vector_count: Constant,
) -> None:
    """Take one step on each row of `factor`, which is ``len(vector_count)`` SIMD vectors wide."""
    width = len(vector_count) * HALF_LANES
    cols = rows.cols
    zero = splat(0, factor, HALF_VECTOR)
    direction = np.empty(factor.shape[1], factor.dtype)
    off_diagonal_count = len(column_table) - _COLUMN_TABLE_OFF_DIAGONAL
    for i in range(row_start, row_stop):
        start = rows.indptr[i]
        stop = rows.indptr[i + 1]

        # Accumulate the negative gradient, except for the diagonal of the ridge matrix.
        partial_descent = make_tile(zero, vector_count)
        squared_residual = np.float32(0)
        total_weight = np.float32(0)
        for entry in range(start, stop):
            prefetch_offset = load_scalar(cols, min(entry + _PREFETCH_DISTANCE, cols.size - 1)) * width
            offset = load_scalar(cols, entry) * width
            for k in range(0, width + width % LANES, LANES):
                prefetch(fixed_factor, prefetch_offset + k)
            value = load_scalar(rows.values, entry)
            residual = value - _dot_fixed_width(factor, i * width, fixed_factor, offset, vector_count)
            weight = get_weight(rows.weights, entry)
            partial_descent = add_scaled_to_tile(partial_descent, weight * residual, fixed_factor, offset)
            squared_residual = squared_residual + weight * residual * residual
            total_weight = total_weight + weight
        for k in range(off_diagonal_count):
            ridge_offset = (_COLUMN_TABLE_OFF_DIAGONAL + k) * width
            partial_descent = add_scaled_to_tile(partial_descent, -factor[i, k], column_table, ridge_offset)

        # Divide it by the approximate diagonal of the Hessian.
        lane_slopes = zero
        lane_ridge_curvatures = zero
        for k in range(0, width, HALF_LANES):
            ridge = load(column_table, _COLUMN_TABLE_RIDGE * width + k, HALF_VECTOR)
            mean_squares = load(column_table, _COLUMN_TABLE_MEAN_SQUARES * width + k, HALF_VECTOR)
            descent = partial_descent[k // HALF_LANES] - ridge * load(factor, i * width + k, HALF_VECTOR)
            masked_descent = load(column_table, _COLUMN_TABLE_MASK * width + k, HALF_VECTOR) * descent
            shifted_ridge = ridge + splat(ROW_PRECONDITIONER_SHIFT, factor, HALF_VECTOR)
            preconditioned = masked_descent / fma(total_weight, mean_squares, shifted_ridge)
            store(direction, k, preconditioned)
            lane_slopes = lane_slopes + preconditioned * descent
            lane_ridge_curvatures = lane_ridge_curvatures + ridge * preconditioned * preconditioned

        # Estimate the curvature along the direction from a sample of the entries.
        curvature = np.float32(0)
        sampled_weight = np.float32(FLOAT32_MIN_DENOMINATOR)
        slope = sum_lanes(lane_slopes)
        for entry in range(start, stop, max((stop - start) // _CURVATURE_SAMPLE_SIZE, 1)):
            offset = load_scalar(cols, entry) * width
            projection = _dot_fixed_width(direction, 0, fixed_factor, offset, vector_count)
            weight = get_weight(rows.weights, entry)
            curvature = curvature + weight * projection * projection
            sampled_weight = sampled_weight + weight
        curvature = curvature / sampled_weight * total_weight + sum_lanes(lane_ridge_curvatures)
        for k in range(off_diagonal_count):
            ridge_offset = (_COLUMN_TABLE_OFF_DIAGONAL + k) * width
            curvature += direction[k] * _dot_fixed_width(
                direction, 0, column_table, ridge_offset, vector_count
            )

        step_length = (
            _ROW_STEP_RELAXATION
            * slope
            / max(curvature, _ROW_STEP_MIN_CURVATURE * slope, FLOAT32_MIN_DENOMINATOR)
        )
        for k in range(0, width, HALF_LANES):
            updated = fma(
                step_length, load(direction, k, HALF_VECTOR), load(factor, i * width + k, HALF_VECTOR)
            )
            store(factor, i * width + k, updated)
        row_statistics[i, ROW_SQUARED_RESIDUAL] = squared_residual
        row_statistics[i, ROW_SQUARED_STEP] = _ROW_STEP_RELAXATION * step_length * slope
