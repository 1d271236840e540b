"""The kernels of variable projection, which eliminates V from the fit of U Vᵀ by least squares."""

from math import sqrt

import numpy as np

from kernels.data.compressed_rows import CSRMatrix
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel
from kernels.runtime.simd import QUAD_VECTOR, fma, load, load_scalar, store

# A Gram-Schmidt vector with a smaller squared norm is linearly dependent, and is dropped. Empirical.
_WIBERG_MIN_SQUARED_NORM = 1e-22


@kernel
def project_columns(
    columns: CSRMatrix, u: Array, free_count: int, v: Array, bases: Array, residuals: Array
) -> None:
    """Fit the first `free_count` columns of `v` by least squares, and write the `residuals` by columns.

    For each column of the data, ``bases[:free_count]`` receives an orthonormal basis of its observed rows of
    `u`; ``bases[free_count]`` is a workspace. The method is modified Gram-Schmidt, because adjacent camera
    views give rows that are too nearly dependent for the normal equations.
    """
    # The R of a QR factorization, with its diagonal inverted and Qᵀ times the targets as its last column.
    triangle = np.zeros((free_count, free_count + 1))
    indptr = columns.indptr
    for j in range(indptr.size - 1):
        # Unsigned indices omit Numba's negative-index check, which would prevent vectorization.
        start = np.uint64(indptr[j])
        stop = np.uint64(indptr[j + 1])
        for entry in range(start, stop):
            i = np.uint32(columns.cols[entry])
            target = columns.values[entry]
            for a in range(free_count):
                bases[a, entry] = u[i, a]
            for a in range(free_count, u.shape[1]):
                target -= u[i, a] * v[j, a]
            bases[free_count, entry] = target
        # Orthogonalize. This reduces the targets to the residuals.
        for a in range(free_count):
            for b in range(a, free_count + 1):
                inner_product = 0.0
                for entry in range(start, stop):
                    inner_product += bases[a, entry] * bases[b, entry]
                if b == a:
                    triangle[a, a] = (
                        1 / sqrt(inner_product) if inner_product > _WIBERG_MIN_SQUARED_NORM else 0.0
                    )
                    for entry in range(start, stop):
                        bases[a, entry] *= triangle[a, a]
                else:
                    triangle[a, b] = inner_product
                    for entry in range(start, stop):
                        bases[b, entry] -= inner_product * bases[a, entry]
        # Back substitution.
        for a in range(free_count - 1, -1, -1):
            remainder = triangle[a, free_count]
            for b in range(a + 1, free_count):
                remainder -= triangle[a, b] * v[j, b]
            v[j, a] = remainder * triangle[a, a]
        for entry in range(start, stop):
            residuals[entry] = bases[free_count, entry]


@kernel
def build_wiberg_system(
    columns: CSRMatrix,
    u: Array,
    free_count: int,
    v: Array,
    bases: Array,
    residuals: Array,
    matrix: Array,
    rhs: Array,
) -> None:
    """Build the normal equations of a step of `u`, from the results of `project_columns`.

    With Q the basis of a column and v its row of V, the lower triangle of `matrix` is set to
    Σ (I - Q Qᵀ) ⊗ v vᵀ over the columns, and `rhs` to Σ residuals ⊗ v. A multiple of U Uᵀ ⊗ I is added to
    `matrix`, to penalize the steps that leave the column space of `u` unchanged.
    """
    row_count, rank = u.shape
    indptr = columns.indptr
    lane_count = len(QUAD_VECTOR)
    # There is one symmetric block for each pair of rows. Both the pairs and a block's elements are stored as
    # packed lower triangles, the latter padded to whole vectors.
    block_size = -(-rank * (rank + 1) // (2 * lane_count)) * lane_count
    blocks = np.zeros((row_count * (row_count + 1) // 2, block_size))
    outer_product = np.zeros(block_size)
    projector_row = np.empty(row_count)  # One row of the lower triangle of I - Q Qᵀ.
    rhs[:] = 0
    for j in range(indptr.size - 1):
        for a in range(rank):
            for b in range(a + 1):
                outer_product[a * (a + 1) // 2 + b] = v[j, a] * v[j, b]
        start = indptr[j]
        for entry in range(start, indptr[j + 1]):
            i = np.int64(columns.cols[entry])
            pair_count = entry - start + 1
            for a in range(rank):
                rhs[i, a] += residuals[entry] * v[j, a]
            for k in range(pair_count):
                projector_row[k] = 1.0 if k == pair_count - 1 else 0.0
            for a in range(free_count):
                for k in range(pair_count):
                    projector_row[k] -= bases[a, entry] * load_scalar(bases, a * bases.shape[1] + start + k)
            for k in range(pair_count):
                offset = (i * (i + 1) // 2 + load_scalar(columns.cols, start + k)) * block_size
                for b in range(0, block_size, lane_count):
                    term = load(outer_product, b, QUAD_VECTOR)
                    store(
                        blocks, offset + b, fma(projector_row[k], term, load(blocks, offset + b, QUAD_VECTOR))
                    )
    mean_diagonal = 0.0
    for i in range(row_count):  # type: ignore[assignment]
        mean_diagonal += blocks[i * (i + 3) // 2, 0] / row_count
    # Unpack the blocks, and add the penalty.
    for i in range(row_count):  # type: ignore[assignment]
        for k in range(i + 1):
            block = blocks[i * (i + 1) // 2 + k]
            penalty = 0.0
            for a in range(free_count):
                penalty += mean_diagonal * u[i, a] * u[k, a]
            for a in range(rank):
                for b in range(a + 1):
                    element = block[a * (a + 1) // 2 + b]
                    if a == b:
                        element += penalty
                    matrix[i * rank + a, k * rank + b] = element
                    matrix[i * rank + b, k * rank + a] = element
