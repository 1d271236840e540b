"""The damped Gauss-Newton step (dU, dV) for the two factors of U Vᵀ.

For any dV, the optimal dU follows row by row. Conjugate gradients therefore run on dV alone, with the
diagonal blocks of V as the preconditioner.
"""

from dataclasses import replace

import numpy as np

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc, partition_rows
from kernels.data.observed import Observed
from kernels.linalg.row_accumulation import HALF_LANES, add_combination, add_gram
from kernels.linalg.sparse_products import compute_row_residual
from kernels.linalg.tall_matrices import dot
from kernels.linalg.vector_operations import fill_zeros
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import HALF_VECTOR, allocate_aligned, fma, load, load_scalar, splat, store

# Conjugate gradients stop when the preconditioned residual has decreased by the forcing term, or after the
# maximum number of steps. Empirical.
_FORCING_TERM = 0.1
_MAX_NEWTON_CG_STEPS = 40

# The relative shift of a Gram matrix's diagonal, which keeps it invertible at any damping. Empirical.
_NEWTON_DIAGONAL_SHIFT = 1e-12

# The numbers of rows that pass through each stage together, so that the CPU overlaps their latencies.
# Empirical.
_NEWTON_INVERSION_BATCH_SIZE = 16
_NEWTON_SOLVE_BATCH_SIZE = 32


def build_entry_index(observed: Observed) -> tuple[CSRMatrix, CSRMatrix]:
    """Return the observed pattern by rows and by columns, with each entry's index as its value."""
    return build_csr_and_csc(replace(observed, values=np.arange(observed.size)), None, np.int64)


def compute_newton_step(
    rows: CSRMatrix, columns: CSRMatrix, u: Array, v: Array, rank: int, residuals: Array, damping: float
) -> tuple[Array, Array]:
    """Return dU and dV that approximately minimize ‖residuals - P_Ω(dU Vᵀ + U dVᵀ)‖² + damping ‖(dU, dV)‖².

    `u` and `v` are padded to a multiple of `HALF_LANES` columns. `build_entry_index` gives `rows` and
    `columns`.
    """
    width = u.shape[1]
    entry_cost = width / 4  # The number of float64 vector operations.
    row_bounds = partition_rows(rows, rank, entry_cost)
    column_bounds = partition_rows(columns, rank, entry_cost)
    u_inverses = np.empty((len(u), rank, width))
    v_inverses = np.empty((len(v), rank, width))
    _invert_blocks(row_bounds, rows, v, damping, u_inverses)
    _invert_blocks(column_bounds, columns, u, damping, v_inverses)
    du = allocate_aligned(u.shape, float)
    dv, cg_residual, preconditioned, direction, negative_product = allocate_aligned((5, *v.shape), float)
    remainder = np.empty_like(residuals)
    zero_target = np.zeros(1)  # `compute_row_residual` broadcasts a target of size 1.

    def compute_descent(target: Array, v_step: Array, out: Array) -> None:
        """Set `out` to the descent direction at `v_step` of the problem for `target`, with dU eliminated."""
        _solve_left_step(row_bounds, rows, u_inverses, (u, v, du, v_step), target, remainder)
        _compute_right_gradient(column_bounds, columns, u, remainder, damping, v_step, out)

    compute_descent(residuals, dv, cg_residual)
    previous_squared_norm = 1.0
    tolerance = 0.0
    for iteration in range(_MAX_NEWTON_CG_STEPS):
        _apply_blocks(column_bounds, v_inverses, cg_residual, preconditioned)
        squared_norm = dot(cg_residual, preconditioned)
        if iteration == 0:
            tolerance = _FORCING_TERM**2 * squared_norm
        if squared_norm <= tolerance:
            break
        direction *= squared_norm / previous_squared_norm
        direction += preconditioned
        compute_descent(zero_target, direction, negative_product)
        curvature = -dot(direction, negative_product)
        if not curvature > 0:
            break
        step_length = squared_norm / curvature
        dv += step_length * direction
        cg_residual += step_length * negative_product
        previous_squared_norm = squared_norm
    _solve_left_step(row_bounds, rows, u_inverses, (u, v, du, dv), residuals, remainder)
    return du, dv


@parallel_kernel
def _invert_blocks(
    row_start: int, row_stop: int, rows: CSRMatrix, fixed_factor: Array, damping: float, inverses: Array
) -> None:
    """Set `inverses` to the inverse of each row's Gram matrix plus `damping`, by Gauss-Jordan elimination."""
    rank, width = inverses.shape[1:]
    gram = np.empty((width, width))
    for i in range(row_start, row_stop):
        fill_zeros(gram)
        add_gram(rows, rows.indptr[i], rows.indptr[i + 1], fixed_factor, rank, gram)
        for k in range(rank):
            inverses[i, k, k] = (1 + _NEWTON_DIAGONAL_SHIFT) * gram[k, k] + damping
            for j in range(k):
                element = gram[k, j]
                inverses[i, k, j] = element
                inverses[i, j, k] = element
            for j in range(rank, width):
                inverses[i, k, j] = 0
    for batch_start in range(row_start, row_stop, _NEWTON_INVERSION_BATCH_SIZE):
        batch_stop = min(batch_start + _NEWTON_INVERSION_BATCH_SIZE, row_stop)
        for k in range(rank):
            # Divide row k of each block by its pivot.
            for i in range(batch_start, batch_stop):
                inverse_pivot = splat(1 / inverses[i, k, k], fixed_factor, HALF_VECTOR)
                inverses[i, k, k] = 1
                for offset in range((i * rank + k) * width, (i * rank + k + 1) * width, HALF_LANES):
                    store(inverses, offset, inverse_pivot * load(inverses, offset, HALF_VECTOR))
            # Eliminate column k from the other rows.
            for i in range(batch_start, batch_stop):
                pivot_offset = (i * rank + k) * width
                for other in range(rank):
                    if other != k:
                        multiplier = inverses[i, other, k]
                        other_offset = (i * rank + other) * width
                        for j in range(0, width, HALF_LANES):
                            pivot_row = load(inverses, pivot_offset + j, HALF_VECTOR)
                            other_row = load(inverses, other_offset + j, HALF_VECTOR)
                            store(inverses, other_offset + j, fma(-multiplier, pivot_row, other_row))
                        inverses[i, other, k] = -multiplier * inverses[i, k, k]


@inlined
def _apply_block(inverses: Array, i: int, vectors: Array, offset: int, out: Array) -> None:
    """Set ``out[i]`` to ``inverses[i]`` times the vector at the flat `offset` of `vectors`."""
    rank, width = inverses.shape[1:]
    for j in range(0, width, HALF_LANES):
        total = splat(0, vectors, HALF_VECTOR)
        for k in range(rank):
            coefficient = load_scalar(vectors, offset + k)
            total = fma(coefficient, load(inverses, (i * rank + k) * width + j, HALF_VECTOR), total)
        store(out, i * width + j, total)


@parallel_kernel
def _apply_blocks(row_start: int, row_stop: int, inverses: Array, vectors: Array, out: Array) -> None:
    """Set each ``out[i]`` to ``inverses[i] @ vectors[i]``."""
    for i in range(row_start, row_stop):
        _apply_block(inverses, i, vectors, i * vectors.shape[1], out)


@parallel_kernel
def _solve_left_step(
    row_start: int,
    row_stop: int,
    rows: CSRMatrix,
    inverses: Array,
    factors_and_steps: tuple[Array, ...],
    target: Array,
    remainder: Array,
) -> None:
    """Set dU to its optimum for the given dV, and `remainder` to ``target - P_Ω(dU Vᵀ + U dVᵀ)``."""
    u, v, du, dv = factors_and_steps
    descents = np.empty((_NEWTON_SOLVE_BATCH_SIZE, u.shape[1]))
    for batch_start in range(row_start, row_stop, _NEWTON_SOLVE_BATCH_SIZE):
        batch_stop = min(batch_start + _NEWTON_SOLVE_BATCH_SIZE, row_stop)
        fill_zeros(descents)
        for i in range(batch_start, batch_stop):
            start = rows.indptr[i]
            compute_row_residual(
                rows.cols, start, rows.indptr[i + 1], u[i], dv, target, remainder, HALF_VECTOR
            )
        for i in range(batch_start, batch_stop):
            start = rows.indptr[i]
            add_combination(
                rows.cols, start, rows.indptr[i + 1], v, remainder, start, descents[i - batch_start]
            )
        for i in range(batch_start, batch_stop):
            _apply_block(inverses, i, descents, (i - batch_start) * u.shape[1], du)
        for i in range(batch_start, batch_stop):
            start = rows.indptr[i]
            compute_row_residual(
                rows.cols, start, rows.indptr[i + 1], du[i], v, remainder, remainder, HALF_VECTOR
            )


@parallel_kernel
def _compute_right_gradient(
    column_start: int,
    column_stop: int,
    columns: CSRMatrix,
    u: Array,
    remainder: Array,
    damping: float,
    dv: Array,
    out: Array,
) -> None:
    """Set `out` to ``remainderᵀ u - damping * dv``. The values of `columns` are indices into `remainder`."""
    width = u.shape[1]
    for j in range(column_start, column_stop):
        for k in range(0, width, HALF_LANES):
            total = splat(-damping, u, HALF_VECTOR) * load(dv, j * width + k, HALF_VECTOR)
            for entry in range(columns.indptr[j], columns.indptr[j + 1]):
                coefficient = load_scalar(remainder, load_scalar(columns.values, entry))
                u_offset = load_scalar(columns.cols, entry) * width
                total = fma(coefficient, load(u, u_offset + k, HALF_VECTOR), total)
            store(out, j * width + k, total)
