"""Products on the observed pattern Ω: sample a factored matrix on Ω, and multiply by a matrix supported on Ω.

Each costs O(|Ω| r) for factors with r columns. `entries` always has one value for each entry of `observed`.
"""

from math import log2

import numpy as np

from kernels.data.observed import Observed
from kernels.linalg.row_accumulation import HALF_LANES, add_combination, combine_lanes
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.parallel import MIN_COST_PER_THREAD, parallel_kernel, partition_by_cost, partition_evenly
from kernels.runtime.simd import (
    HALF_VECTOR,
    QUAD_VECTOR,
    Constant,
    allocate_aligned,
    fma,
    load,
    load_scalar,
    pad_columns,
    store,
    sum_lanes,
)

# The maximum number of partial sums in `multiply_sparse_transposed`. Empirical.
_MAX_PARTIAL_SUMS = 16

# A partial sum must be zeroed and added. That is amortized by this many entries per column, plus one for
# each column of the padded factor. Empirical.
_PARTIAL_SUM_OVERHEAD_ENTRIES = 32

# With more entries per column than this, two partial sums are used regardless of that overhead. Empirical.
_TWO_PARTIAL_SUMS_THRESHOLD = 6


def _pad_factor(factor: Array) -> Array:
    """Return a copy of `factor` whose width is that of `QUAD_VECTOR`, or else a multiple of `HALF_LANES`."""
    lane_count = len(QUAD_VECTOR) if factor.shape[1] <= len(QUAD_VECTOR) else HALF_LANES
    return pad_columns(factor, lane_count)


@inlined
def compute_row_residual(
    cols: Array, start: int, stop: int, x: Array, factor: Array, target: Array, out: Array, lanes: Constant
) -> None:
    """Set ``out[entry] = target[entry] - x @ factor[cols[entry]]`` for each entry in ``range(start, stop)``.

    A `target` of size 1 is broadcast.
    """
    width = x.size
    lane_count = len(lanes)
    leading_vector = load(x, 0, lanes)
    target_stride = 1 if target.size > 1 else 0
    for entry in range(start, stop):
        offset = load_scalar(cols, entry) * width
        total = leading_vector * load(factor, offset, lanes)
        for k in range(lane_count, width, lane_count):
            total = total + load(x, k, lanes) * load(factor, offset + k, lanes)
        out[np.uint64(entry)] = load_scalar(target, entry * target_stride) - sum_lanes(total)


@parallel_kernel
def _compute_residual_rows(
    start: int, stop: int, indptr: Array, cols: Array, left: Array, right: Array, target: Array, out: Array
) -> None:
    """Apply `compute_row_residual` to the rows in ``range(start, stop)``, for padded factors."""
    for i in range(start, stop):
        if left.shape[1] % HALF_LANES != 0:
            compute_row_residual(cols, indptr[i], indptr[i + 1], left[i], right, target, out, QUAD_VECTOR)
        else:
            compute_row_residual(cols, indptr[i], indptr[i + 1], left[i], right, target, out, HALF_VECTOR)


def subtract_sampled_product(target: Array, observed: Observed, left: Array, right: Array) -> Array:
    """Return `target`, of size 1 or ``observed.size``, minus the entries of ``left @ right.T`` on Ω."""
    if left.shape[1] == 0:
        return np.broadcast_to(target, observed.size).astype(float)
    out = np.empty(observed.size)
    left = _pad_factor(left)
    right = _pad_factor(right)
    block_bounds = partition_by_cost(observed.indptr, observed.size * left.shape[1])
    _compute_residual_rows(block_bounds, observed.indptr, observed.cols, left, right, target, out)
    return out


def sample_product(observed: Observed, left: Array, right: Array) -> Array:
    """Return the entries of ``left @ right.T`` on Ω."""
    return subtract_sampled_product(np.zeros(1), observed, -left, right)


def compute_residual(observed: Observed, left: Array, right: Array) -> Array:
    """Return the observed values minus the entries of ``left @ right.T`` on Ω."""
    return subtract_sampled_product(observed.values, observed, left, right)


@parallel_kernel
def gather_rows(
    start: int, stop: int, indptr: Array, cols: Array, entries: Array, factor: Array, out: Array
) -> None:
    """Add the product of the CSR matrix of `entries` and the padded `factor` to ``out[start:stop]``."""
    for i in range(start, stop):
        if factor.shape[1] % HALF_LANES != 0:
            combine_lanes(cols, indptr[i], indptr[i + 1], factor, entries, 0, out[i], 0, QUAD_VECTOR)
        else:
            add_combination(cols, indptr[i], indptr[i + 1], factor, entries, indptr[i], out[i])


def multiply_sparse(observed: Observed, entries: Array, factor: Array) -> Array:
    """Return ``S @ factor``, where S equals `entries` on Ω and zero elsewhere."""
    padded = _pad_factor(factor)
    out = allocate_aligned((observed.shape[0], padded.shape[1]), np.float64)
    block_bounds = partition_by_cost(observed.indptr, observed.size * padded.shape[1])
    gather_rows(block_bounds, observed.indptr, observed.cols, np.asarray(entries, float), padded, out)
    return out[:, : factor.shape[1]]


@inlined
def _scatter_row(
    cols: Array, start: int, stop: int, entries: Array, x: Array, out: Array, lanes: Constant
) -> None:
    """Add ``entries[entry] * x`` to ``out[cols[entry]]`` for each entry in ``range(start, stop)``."""
    width = x.size
    unrolled_stop = stop - (stop - start) % 4
    for k in range(0, width, len(lanes)):
        x_vector = load(x, k, lanes)
        # Four loads precede four stores: some processors do not move a load before a store to an unresolved
        # address. The columns of a row are distinct, so the four updates are independent.
        for entry in range(start, unrolled_stop, 4):
            offset0 = load_scalar(cols, entry) * width + k
            offset1 = load_scalar(cols, entry + 1) * width + k
            offset2 = load_scalar(cols, entry + 2) * width + k
            offset3 = load_scalar(cols, entry + 3) * width + k
            sum0 = fma(load_scalar(entries, entry), x_vector, load(out, offset0, lanes))
            sum1 = fma(load_scalar(entries, entry + 1), x_vector, load(out, offset1, lanes))
            sum2 = fma(load_scalar(entries, entry + 2), x_vector, load(out, offset2, lanes))
            sum3 = fma(load_scalar(entries, entry + 3), x_vector, load(out, offset3, lanes))
            store(out, offset0, sum0)
            store(out, offset1, sum1)
            store(out, offset2, sum2)
            store(out, offset3, sum3)
        for entry in range(unrolled_stop, stop):
            offset = load_scalar(cols, entry) * width + k
            store(out, offset, fma(load_scalar(entries, entry), x_vector, load(out, offset, lanes)))


@parallel_kernel
def _scatter_chunks(
    chunk_start: int,
    chunk_stop: int,
    chunk_bounds: Array,
    indptr: Array,
    cols: Array,
    entries: Array,
    factor: Array,
    partial_sums: Array,
) -> None:
    """Add the contribution of each chunk of rows to ``S.T @ factor`` to ``partial_sums[chunk]``."""
    for chunk in range(chunk_start, chunk_stop):
        for i in range(chunk_bounds[chunk], chunk_bounds[chunk + 1]):
            start = indptr[i]
            stop = indptr[i + 1]
            if factor.shape[1] % HALF_LANES != 0:
                _scatter_row(cols, start, stop, entries, factor[i], partial_sums[chunk], QUAD_VECTOR)
            else:
                _scatter_row(cols, start, stop, entries, factor[i], partial_sums[chunk], HALF_VECTOR)


def _choose_partial_sum_count(observed: Observed, width: int) -> int:
    """Return the number of partial sums, a power of two, for a padded factor with `width` columns.

    It is independent of the thread count, so the summation order and the result are too.
    """
    entries_per_column = observed.size / observed.shape[1]
    min_count = 2 if entries_per_column > _TWO_PARTIAL_SUMS_THRESHOLD else 1
    overhead_limit = max(entries_per_column / (_PARTIAL_SUM_OVERHEAD_ENTRIES + width), min_count)
    cost_limit = observed.size * width / (2 * MIN_COST_PER_THREAD)
    max_count = min(overhead_limit, cost_limit, _MAX_PARTIAL_SUMS)
    return 2 ** int(log2(max(max_count, 1)))


def multiply_sparse_transposed(observed: Observed, entries: Array, factor: Array) -> Array:
    """Return ``S.T @ factor``, where S equals `entries` on Ω and zero elsewhere.

    S is never transposed. Instead, each chunk of rows accumulates its own partial sum.
    """
    padded = _pad_factor(factor)
    width = padded.shape[1]
    chunk_count = _choose_partial_sum_count(observed, width)
    chunk_bounds = observed.indptr.searchsorted(np.arange(chunk_count + 1) * observed.size // chunk_count)
    partial_sums = allocate_aligned((chunk_count, observed.shape[1], width), np.float64)
    block_bounds = partition_evenly(chunk_count, observed.size * width)
    entries = np.asarray(entries, float)
    _scatter_chunks(block_bounds, chunk_bounds, observed.indptr, observed.cols, entries, padded, partial_sums)
    total = partial_sums[0]
    for chunk in range(1, chunk_count):
        total += partial_sums[chunk]
    return total[:, : factor.shape[1]]


@parallel_kernel
def _sample_pairs(
    start: int, stop: int, rows: Array, cols: Array, left: Array, right: Array, out: Array
) -> None:
    """Set ``out[entry] = left[rows[entry]] @ right[cols[entry]]`` for the entries in the range."""
    for entry in range(start, stop):
        row = rows[entry]
        column = cols[entry]
        total = 0.0
        for k in range(left.shape[1]):
            total += left[row, k] * right[column, k]
        out[entry] = total


def sample_product_at(rows: Array, cols: Array, left: Array, right: Array) -> Array:
    """Return ``(left @ right.T)[rows, cols]`` for 1-D indices in any order. Bounds are not checked."""
    out = np.empty(rows.size)
    # Fixed dtypes and flags avoid compiling further specializations.
    rows = np.require(rows, np.int32, ["C", "W"])
    cols = np.require(cols, np.int32, ["C", "W"])
    left = np.require(left, np.float64, ["C", "W"])
    right = np.require(right, np.float64, ["C", "W"])
    _sample_pairs(partition_evenly(out.size, out.size * left.shape[1]), rows, cols, left, right, out)
    return out
