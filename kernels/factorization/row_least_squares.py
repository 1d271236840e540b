"""Half a sweep of alternating least squares: each row of one factor is refitted to its observed entries.

A row x minimizes Σ weight (value - x·y)² + Σ ridge x², where y is the row of the fixed factor Y that belongs
to an entry. The kernels solve (Gram + ridge) step = descent, where the descent direction is computed from the
current residuals. Rounding error in the Gram matrix thus slows convergence but does not limit accuracy.

Rows are padded with zeros to a multiple of `HALF_LANES` elements.
"""

from typing import NamedTuple

import numpy as np

from kernels.data.compressed_rows import CSRMatrix, partition_rows
from kernels.linalg.row_accumulation import (
    ENTRY_CHUNK_SIZE,
    HALF_LANES,
    add_combination,
    add_gram,
    compute_weighted_residuals,
    get_gram_shape,
    prefetch_rows,
)
from kernels.linalg.vector_operations import add_multiple, dot_padded, fill_zeros, symmetrize_gram
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import HALF_VECTOR, QUAD_VECTOR, fma, load, load_scalar, store
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# The columns of a row statistics array: the squared norms of a row's residual and of its step.
ROW_SQUARED_RESIDUAL = 0
ROW_SQUARED_STEP = 1

# Residuals are stored in groups of four, so the last group can extend beyond a chunk.
ROW_RESIDUAL_BUFFER_SIZE = ENTRY_CHUNK_SIZE + len(QUAD_VECTOR)

# Above this rank, conjugate gradients cost less than Gram matrices. Empirical.
MAX_GRAM_RANK = 20

# Callers limit a ridge penalty to this value, which zeros a row and is far from float32 overflow.
MAX_ROW_RIDGE = 1e20

# Added to the diagonal of a preconditioner, which is zero for a padding column. Empirical.
ROW_PRECONDITIONER_SHIFT = 1e-20

# Represents zero in a non-negative factor, where a column of exact zeros could never grow again. Empirical.
NONNEGATIVE_FLOOR = 1e-9

# The number of coordinate descent sweeps after a projected Newton step. Empirical.
_COORDINATE_SWEEPS = 3

# Rows of a fixed factor with more elements are prefetched, since it exceeds the CPU cache. Empirical.
_PREFETCH_THRESHOLD = 2**19

# The relative shift of a Gram matrix's diagonal: 100 machine epsilons. It stabilizes a row with too few
# entries, and adds no bias because it applies to the step.
_ROW_FLOAT32_DIAGONAL_SHIFT = 1.2e-5
_ROW_FLOAT64_DIAGONAL_SHIFT = 2.2e-14

# A row reuses its Gram matrix only if it has at least this many entries per unit of rank. Empirical.
_GRAM_REUSE_MIN_OVERSAMPLING = 8

# Conjugate gradients stop after this many steps, or when the squared preconditioned residual has decreased by
# the given factor. The step length is at most the inverse of the minimum curvature. Empirical.
_ROW_CG_MAX_STEPS = 4
_ROW_CG_REDUCTION = 0.01
_ROW_CG_MIN_CURVATURE = 1e-4

# The cost model for partitioning rows among threads: the fixed cost of a row in entries, the fixed cost of an
# entry in the direct solver, and the cost of an entry per unit of rank in conjugate gradients. Empirical.
_ROW_SOLVE_ROW_COST = 8
_ROW_DIRECT_ENTRY_COST = 20
_ROW_CG_ENTRY_COST = 8


class RowProblem(NamedTuple):
    """The settings of the regression of each row."""

    rank: int  # The number of leading columns that are fitted.
    ridge: Array  # The penalty of each column, including the padding.
    relaxation: float  # The factor by which the step to the solution is multiplied.
    nonnegative: bool


def refit_rows(
    rows: CSRMatrix,
    factor: Array,
    fixed_factor: Array,
    problem: RowProblem,
    *,
    cached_grams: Array | None = None,
    reuse_grams: bool = False,
    sizes: Array | None = None,
    largest_gram: int = MAX_GRAM_RANK,
) -> Array:
    """Refit `factor` in place: by `solve_rows_direct` up to rank `largest_gram`, else by `solve_rows_cg`.

    `sizes` are the mean squares of the columns of `fixed_factor`, which are computed by default. Return the
    row statistics: an array with the columns `ROW_SQUARED_RESIDUAL`, after the step, and `ROW_SQUARED_STEP`.
    """
    rank = problem.rank
    row_statistics = np.empty((len(factor), 2))
    if rank <= largest_gram or problem.nonnegative:
        if cached_grams is None:
            cached_grams = np.empty((0, 1, 1), factor.dtype)
        block_bounds = partition_rows(rows, _ROW_SOLVE_ROW_COST + rank, _ROW_DIRECT_ENTRY_COST + rank**2 / 2)
        nonnegative = True if problem.nonnegative else None
        solve_rows_direct(
            block_bounds,
            rows,
            factor,
            fixed_factor,
            problem,
            cached_grams,
            reuse_grams,
            row_statistics,
            nonnegative,
        )
    else:
        if sizes is None:
            mean_squares = np.einsum("ij,ij->j", fixed_factor, fixed_factor) / len(fixed_factor)
        else:
            mean_squares = sizes.astype(factor.dtype)
        block_bounds = partition_rows(rows, _ROW_SOLVE_ROW_COST, _ROW_CG_ENTRY_COST * rank)
        solve_rows_cg(block_bounds, rows, factor, fixed_factor, problem, mean_squares, row_statistics)
    return row_statistics


@parallel_kernel
def solve_rows_direct(
    row_start: int,
    row_stop: int,
    rows: CSRMatrix,
    factor: Array,
    fixed_factor: Array,
    problem: RowProblem,
    cached_grams: Array,
    reuse_grams: bool,
    row_statistics: Array,
    nonnegative: bool | None,
) -> None:
    """Refit each row by factorizing its Gram matrix, at a cost of O(rank²) per entry.

    `cached_grams` is empty, or receives each row's factorized matrix. With `reuse_grams`, rows with enough
    entries use the stored one. `nonnegative` is True or None; with None, Numba omits the constrained branch.
    """
    rank = problem.rank
    width = factor.shape[1]
    # All allocations have two axes, since each further array type would add compilation time.
    local_gram = np.empty(get_gram_shape(rank), factor.dtype)
    gram_workspace = np.empty(get_gram_shape(rank), factor.dtype)
    vectors = np.empty((3, width), factor.dtype)
    residuals = np.empty((1, ROW_RESIDUAL_BUFFER_SIZE), factor.dtype)[0]
    fill_zeros(vectors)
    descent = vectors[0]
    step = vectors[1]
    remaining_descent = vectors[2]  # The descent direction after the step: zero without constraints.
    diagonal_scale = 1 + (
        _ROW_FLOAT32_DIAGONAL_SHIFT if factor.itemsize == 4 else _ROW_FLOAT64_DIAGONAL_SHIFT
    )
    for i in range(row_start, row_stop):
        row = factor[i]
        gram = cached_grams[i] if cached_grams.size else local_gram
        entry_count = rows.indptr[i + 1] - rows.indptr[i]
        if reuse_grams and cached_grams.size > 0 and entry_count >= _GRAM_REUSE_MIN_OVERSAMPLING * rank:
            gram_rank = 0  # No row of the Gram matrix is accumulated or factorized below.
        else:
            gram_rank = rank
            fill_zeros(gram)
        squared_residual = compute_row_descent(
            rows, i, fixed_factor, row, residuals, descent, gram_rank, gram
        )
        _subtract_ridge(descent, problem.ridge, row)
        for k in range(gram_rank):
            gram[k, k] = diagonal_scale * gram[k, k] + problem.ridge[k]
        if nonnegative is not None:
            _compute_nonnegative_step(gram, rank, row, descent, step, remaining_descent, gram_workspace)
        else:
            factorize_gram(gram, gram_rank)
            solve_factorized_gram(gram, rank, descent, step)
        curvature = dot_padded(step, descent) - dot_padded(step, remaining_descent)
        _take_step(row, step, descent, curvature, squared_residual, problem, row_statistics[i])


@parallel_kernel
def solve_rows_cg(
    row_start: int,
    row_stop: int,
    rows: CSRMatrix,
    factor: Array,
    fixed_factor: Array,
    problem: RowProblem,
    mean_squares: Array,
    row_statistics: Array,
) -> None:
    """Improve each row by a few conjugate gradient (CG) steps, at a cost of O(rank) per entry.

    `mean_squares`, those of the columns of `fixed_factor`, give a diagonal preconditioner.
    """
    width = factor.shape[1]
    vectors = np.empty((7, width), factor.dtype)
    descent = vectors[0]
    step = vectors[1]
    cg_residual = vectors[2]
    preconditioned = vectors[3]
    direction = vectors[4]
    negative_product = vectors[5]  # -(Gram + ridge) direction
    preconditioner = vectors[6]
    residuals = np.empty((1, ROW_RESIDUAL_BUFFER_SIZE), factor.dtype)[0]
    for i in range(row_start, row_stop):
        row = factor[i]
        entry_count = rows.indptr[i + 1] - rows.indptr[i]
        fill_zeros(vectors)
        squared_residual = compute_row_descent(rows, i, fixed_factor, row, residuals, descent, 0, vectors)
        _subtract_ridge(descent, problem.ridge, row)
        _copy_vector(cg_residual, descent)
        for k in range(problem.rank):
            preconditioner[k] = 1 / (
                entry_count * mean_squares[k] + problem.ridge[k] + ROW_PRECONDITIONER_SHIFT
            )
        previous_squared_norm = 1.0
        tolerance = 0.0  # Set in the first iteration.
        for iteration in range(_ROW_CG_MAX_STEPS):
            for k in range(width):
                preconditioned[k] = preconditioner[k] * cg_residual[k]
            squared_norm = dot_padded(cg_residual, preconditioned)
            if tolerance == 0:
                tolerance = max(_ROW_CG_REDUCTION * squared_norm, FLOAT32_MIN_DENOMINATOR)
            if squared_norm <= tolerance:
                break
            for k in range(0, width, HALF_LANES):
                reduction = squared_norm / previous_squared_norm
                previous_direction = load(direction, k, HALF_VECTOR)
                store(direction, k, fma(reduction, previous_direction, load(preconditioned, k, HALF_VECTOR)))
            fill_zeros(negative_product)
            # The last step needs only the curvature, and no product. The previous reduction predicts whether
            # this step will reach the tolerance.
            curvature = 0.0
            is_last = iteration == _ROW_CG_MAX_STEPS - 1 or (
                iteration > 0 and squared_norm * squared_norm <= tolerance * previous_squared_norm
            )
            for start in range(rows.indptr[i], rows.indptr[i + 1], ENTRY_CHUNK_SIZE):
                stop = min(start + ENTRY_CHUNK_SIZE, rows.indptr[i + 1])
                curvature += compute_weighted_residuals(
                    rows, start, stop, fixed_factor, direction, False, residuals
                )
                if not is_last:
                    add_combination(rows.cols, start, stop, fixed_factor, residuals, 0, negative_product)
            for k in range(width):
                curvature += problem.ridge[k] * direction[k] * direction[k]
            _subtract_ridge(negative_product, problem.ridge, direction)
            step_length = squared_norm / max(curvature, _ROW_CG_MIN_CURVATURE * squared_norm)
            previous_squared_norm = squared_norm
            add_multiple(step, step_length, direction)
            add_multiple(cg_residual, step_length, negative_product)
            if is_last:
                break
        _take_step(
            row, step, descent, dot_padded(step, descent), squared_residual, problem, row_statistics[i]
        )


@inlined
def compute_row_descent(
    rows: CSRMatrix,
    i: int,
    fixed_factor: Array,
    row: Array,
    residuals: Array,
    descent: Array,
    gram_rank: int,
    gram: Array,
) -> float:
    """Set `descent` to Yᵀ times the weighted residuals of row `i`, and return their weighted sum of squares.

    The first `gram_rank` rows of the Gram matrix are added to `gram`. `residuals` is a workspace of
    `ROW_RESIDUAL_BUFFER_SIZE` elements.
    """
    squared_residual = 0.0
    fill_zeros(descent)
    for start in range(rows.indptr[i], rows.indptr[i + 1], ENTRY_CHUNK_SIZE):
        stop = min(start + ENTRY_CHUNK_SIZE, rows.indptr[i + 1])
        squared_residual += compute_weighted_residuals(rows, start, stop, fixed_factor, row, True, residuals)
        if fixed_factor.size > _PREFETCH_THRESHOLD:
            prefetch_rows(rows, stop, 2 * stop - start, fixed_factor)
        add_combination(rows.cols, start, stop, fixed_factor, residuals, 0, descent)
        add_gram(rows, start, stop, fixed_factor, gram_rank, gram)
    return squared_residual


@inlined
def _copy_vector(destination: Array, source: Array) -> None:
    for k in range(0, destination.size, HALF_LANES):
        store(destination, k, load(source, k, HALF_VECTOR))


@inlined
def _subtract_ridge(descent: Array, ridge: Array, row: Array) -> None:
    """Subtract ``ridge * row`` from `descent`."""
    for k in range(0, descent.size, HALF_LANES):
        unpenalized = load(descent, k, HALF_VECTOR)
        store(descent, k, unpenalized - load(ridge, k, HALF_VECTOR) * load(row, k, HALF_VECTOR))


@inlined
def _take_step(
    row: Array,
    step: Array,
    descent: Array,
    curvature: float,
    squared_residual: float,
    problem: RowProblem,
    statistics: Array,
) -> None:
    """Add the relaxed `step` to `row`, and write the row's `statistics`.

    `descent` and `squared_residual` are those before the step, and `curvature` is stepᵀ (Gram + ridge) step.
    """
    relaxation = problem.relaxation
    # Without the ridge terms, these two give the squared residual as a quadratic in the step length.
    # Their order determines how LLVM associates that sum, and thus its last bit.
    data_curvature = curvature
    data_slope = dot_padded(step, descent)
    for k in range(problem.rank):
        penalized_step = problem.ridge[k] * step[k]
        updated_slope = data_slope + penalized_step * row[k]
        data_curvature = data_curvature - penalized_step * step[k]
        data_slope = updated_slope
    statistics[ROW_SQUARED_RESIDUAL] = (
        squared_residual - 2 * relaxation * data_slope + relaxation * relaxation * data_curvature
    )
    statistics[ROW_SQUARED_STEP] = relaxation * relaxation * curvature
    add_multiple(row, relaxation, step)


@inlined
def factorize_gram(gram: Array, rank: int) -> None:
    """Factorize the lower triangle of `gram` in place, by Gaussian elimination from the last row up.

    The diagonal receives the inverse pivots, with 0 for a pivot that is not positive.
    """
    width = gram.shape[1]
    for k in range(rank - 1, -1, -1):
        pivot = load_scalar(gram, k * width + k)
        numerator = np.float32(1) if pivot > FLOAT32_MIN_DENOMINATOR else np.float32(0)
        inverse_pivot = numerator / max(pivot, np.float32(FLOAT32_MIN_DENOMINATOR))
        gram[k, k] = inverse_pivot
        for i in range(k - 1, -1, -1):
            multiplier = -inverse_pivot * load_scalar(gram, k * width + i)
            for j in range(0, i + 1, HALF_LANES):
                pivot_row = load(gram, k * width + j, HALF_VECTOR)
                updated_row = fma(multiplier, pivot_row, load(gram, i * width + j, HALF_VECTOR))
                store(gram, i * width + j, updated_row)


@inlined
def solve_factorized_gram(factorized_gram: Array, rank: int, rhs: Array, solution: Array) -> None:
    """Solve ``gram @ solution = rhs`` by two substitutions, given the result of `factorize_gram`."""
    width = factorized_gram.shape[1]
    _copy_vector(solution, rhs)
    # Unsigned indices omit Numba's negative-index check.
    for k in range(rank - 1, 0, -1):
        coefficient = load_scalar(solution, k) * load_scalar(factorized_gram, k * width + k)
        for i in range(k - 1, -1, -1):
            solution[np.uint64(i)] -= coefficient * load_scalar(factorized_gram, k * width + i)
    for k in range(rank):
        coefficient = load_scalar(solution, k) * load_scalar(factorized_gram, k * width + k)
        solution[k] = coefficient
        for i in range(k + 1, rank):
            solution[np.uint64(i)] -= coefficient * load_scalar(factorized_gram, i * width + k)


@inlined
def _compute_nonnegative_step(
    gram: Array,
    rank: int,
    row: Array,
    descent: Array,
    step: Array,
    remaining_descent: Array,
    workspace: Array,
) -> None:
    """Compute a `step` that keeps `row` non-negative, and the descent direction after it.

    A Newton step in the coordinates whose bound is inactive is projected onto the bounds, and then improved
    by coordinate descent.
    """
    symmetrize_gram(gram, rank)
    _copy_vector(workspace, gram)
    _copy_vector(remaining_descent, descent)
    for k in range(rank):
        is_free = row[k] > 2 * NONNEGATIVE_FLOOR or descent[k] > 0
        if not is_free:
            workspace[k, k] = 0  # A zero pivot removes the coordinate from the system.
    factorize_gram(workspace, rank)
    solve_factorized_gram(workspace, rank, descent, step)
    for k in range(rank):
        step[k] = max(step[k], -row[k])
        add_multiple(remaining_descent, -step[k], gram[k])
    objective_decrease = dot_padded(step, descent) + dot_padded(step, remaining_descent)
    if objective_decrease < 0:
        fill_zeros(step)
        _copy_vector(remaining_descent, descent)
    for _ in range(_COORDINATE_SWEEPS):
        for k in range(rank):
            free_update = remaining_descent[k] / max(gram[k, k], np.float32(FLOAT32_MIN_DENOMINATOR))
            update = max(free_update, -row[k] - step[k])
            step[k] += update
            add_multiple(remaining_descent, -update, gram[k])
