"""The sums over the entries of one row that form its least-squares problem.

Each entry in ``range(start, stop)`` has a value, a weight, and the row ``y = factor[cols[entry]]`` of the
fixed factor, whose width is a multiple of `HALF_LANES`.
"""

from typing import Any

import numpy as np

from kernels.data.compressed_rows import CSRMatrix
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.simd import (
    FULL_VECTOR,
    HALF_VECTOR,
    LANES,
    QUAD_VECTOR,
    Constant,
    add_outer,
    fma,
    load,
    load_scalar,
    make_tile,
    prefetch,
    splat,
    store,
    sum_lanes_of_four,
)

HALF_LANES = len(HALF_VECTOR)

# Callers process this many entries at a time, so that their factor rows stay in the L1 cache. Empirical.
ENTRY_CHUNK_SIZE = 96

# The number of rows in the smallest tile of a Gram matrix.
_MIN_GRAM_TILE_HEIGHT = len(QUAD_VECTOR)


@inlined
def get_weight(weights: Any, entry: int) -> Any:
    """Return the weight of `entry`, which is 1 if `weights` is None."""
    return np.float32(1) if weights is None else load_scalar(weights, entry)


@inlined
def prefetch_rows(rows: CSRMatrix, start: int, stop: int, factor: Array) -> None:
    """Prefetch the entries' rows of `factor`. `stop` may exceed the number of entries."""
    for entry in range(start, min(stop, rows.cols.size)):
        for k in range(0, factor.shape[1], LANES):
            prefetch(factor, load_scalar(rows.cols, entry) * factor.shape[1] + k)


@inlined
def compute_weighted_residuals(
    rows: CSRMatrix, start: int, stop: int, factor: Array, x: Array, use_values: bool, out: Array
) -> float:
    """Set `out` to ``weight * (value - x·y)`` for each entry, and return the weighted sum of squares.

    If `use_values` is False, the values are treated as zero. The length of `out` must be at least
    ``stop - start`` rounded up to a multiple of 4.
    """
    cols = rows.cols
    width = factor.shape[1]
    last_entry = stop - 1
    # Four inner products at a time. An incomplete group repeats the last entry.
    for entry in range(start, stop, 4):
        offset0 = load_scalar(cols, entry) * width
        offset1 = load_scalar(cols, min(entry + 1, last_entry)) * width
        offset2 = load_scalar(cols, min(entry + 2, last_entry)) * width
        offset3 = load_scalar(cols, min(entry + 3, last_entry)) * width
        sum0 = sum1 = sum2 = sum3 = splat(0, factor, HALF_VECTOR)
        for k in range(0, width, HALF_LANES):
            x_vector = load(x, k, HALF_VECTOR)
            sum0 = sum0 + x_vector * load(factor, offset0 + k, HALF_VECTOR)
            sum1 = sum1 + x_vector * load(factor, offset1 + k, HALF_VECTOR)
            sum2 = sum2 + x_vector * load(factor, offset2 + k, HALF_VECTOR)
            sum3 = sum3 + x_vector * load(factor, offset3 + k, HALF_VECTOR)
        store(out, entry - start, sum_lanes_of_four(sum0, sum1, sum2, sum3))
    value_coefficient = np.float32(1) if use_values else np.float32(0)
    sum_of_squares = out.dtype.type(0)
    for i in range(stop - start):
        residual = value_coefficient * load_scalar(rows.values, start + i) - out[i]
        out[i] = get_weight(rows.weights, start + i) * residual
        sum_of_squares += out[i] * residual
    return sum_of_squares


@inlined
def add_combination(
    cols: Array, start: int, stop: int, factor: Array, coefficients: Array, offset: int, out: Array
) -> None:
    """Add to `out` the linear combination of the entries' rows of `factor` with ``coefficients[offset:]``."""
    width = factor.shape[1]
    shift = offset - start
    for column in range(0, width - HALF_LANES, LANES):
        combine_lanes(cols, start, stop, factor, coefficients, shift, out, column, FULL_VECTOR)
    if width % LANES != 0:
        combine_lanes(cols, start, stop, factor, coefficients, shift, out, width - HALF_LANES, HALF_VECTOR)


@inlined
def combine_lanes(
    cols: Array,
    start: int,
    stop: int,
    factor: Array,
    coefficients: Array,
    shift: int,
    out: Array,
    column: int,
    lanes: Constant,
) -> None:
    """Apply `add_combination` to the SIMD vector at `column`, with ``coefficients[entry + shift]``."""
    width = factor.shape[1]
    # Two independent accumulators hide the latency of the multiply-add.
    even_sum = load(out, column, lanes)
    odd_sum = splat(0, factor, lanes)
    for entry in range(start, stop - 1, 2):
        coefficient = load_scalar(coefficients, entry + shift)
        y_vector = load(factor, load_scalar(cols, entry) * width + column, lanes)
        even_sum = fma(coefficient, y_vector, even_sum)
        coefficient = load_scalar(coefficients, entry + 1 + shift)
        y_vector = load(factor, load_scalar(cols, entry + 1) * width + column, lanes)
        odd_sum = fma(coefficient, y_vector, odd_sum)
    if (stop - start) % 2 != 0:
        coefficient = load_scalar(coefficients, stop - 1 + shift)
        y_vector = load(factor, load_scalar(cols, stop - 1) * width + column, lanes)
        even_sum = fma(coefficient, y_vector, even_sum)
    store(out, column, even_sum + odd_sum)


@inlined
def get_gram_shape(rank: int) -> tuple[int, int]:
    """Return the shape that `add_gram` requires: ``(rank, rank)`` rounded up to whole tiles."""
    row_count = (rank + _MIN_GRAM_TILE_HEIGHT - 1) // _MIN_GRAM_TILE_HEIGHT * _MIN_GRAM_TILE_HEIGHT
    column_count = (rank + HALF_LANES - 1) // HALF_LANES * HALF_LANES
    return row_count, column_count


@inlined
def add_gram(rows: CSRMatrix, start: int, stop: int, factor: Array, rank: int, gram: Array) -> None:
    """Add ``weight * y yᵀ`` to the lower triangle of `gram`, in tiles that fill eight vector registers."""
    for i in range(0, rank, HALF_LANES):
        if rank - i > _MIN_GRAM_TILE_HEIGHT:
            for j in range(0, i + 1, HALF_LANES):
                _add_tile(rows, start, stop, factor, gram, i, j, HALF_VECTOR, HALF_VECTOR)
        else:
            # The remaining rows fit in tiles of half the height and twice the width.
            for j in range(0, i, LANES):
                _add_tile(rows, start, stop, factor, gram, i, j, QUAD_VECTOR, FULL_VECTOR)
            if i % LANES == 0:
                _add_tile(rows, start, stop, factor, gram, i, i, QUAD_VECTOR, QUAD_VECTOR)


@inlined
def _add_tile(
    rows: CSRMatrix,
    start: int,
    stop: int,
    factor: Array,
    gram: Array,
    row: int,
    column: int,
    height: Constant,
    lanes: Constant,
) -> None:
    """Apply `add_gram` to the ``len(height)`` x ``len(lanes)`` tile that starts at ``gram[row, column]``."""
    width = factor.shape[1]
    tile = make_tile(splat(0, factor, lanes), height)
    for entry in range(start, stop):
        offset = load_scalar(rows.cols, entry) * width
        weight_vector = splat(get_weight(rows.weights, entry), factor, lanes)
        tile = add_outer(tile, factor, offset + row, weight_vector * load(factor, offset + column, lanes))
    for k in range(len(height)):
        gram_offset = (row + k) * width + column
        store(gram, gram_offset, load(gram, gram_offset, lanes) + tile[k])
