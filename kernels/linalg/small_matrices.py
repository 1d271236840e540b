"""Products of small, column-major float32 matrices in compiled code.

At these sizes, the overhead of a BLAS call is as large as the cost of the product.
"""

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.runtime.simd import FULL_VECTOR, LANES, fma, load, load_scalar, splat, store

# The size of a float32, and the alignment of an allocation: one full vector, which is one cache line.
_SMALL_MATRIX_ITEM_BYTES = 4
_SMALL_MATRIX_ALIGNMENT_BYTES = LANES * _SMALL_MATRIX_ITEM_BYTES


@jitable
def allocate_vector(size: int) -> Array:
    """Return an uninitialized, cache-aligned float32 array that is followed by one SIMD vector of zeros."""
    buffer = np.empty(size + 2 * LANES, np.float32)
    padding_bytes = -np.int64(buffer.ctypes.data) % _SMALL_MATRIX_ALIGNMENT_BYTES
    start = padding_bytes // _SMALL_MATRIX_ITEM_BYTES
    store(buffer, start + size, splat(0, buffer, FULL_VECTOR))
    return buffer[start : start + size]


@jitable
def allocate_matrix(row_count: int, column_count: int) -> Array:
    """Return an uninitialized column-major matrix, aligned and padded as in `allocate_vector`."""
    return allocate_vector(row_count * column_count).reshape(column_count, row_count).T


@jitable
def slice_columns(matrix: Array, start: int, stop: int) -> Array:
    """Return ``matrix[:, start:stop]``, typed as contiguous.

    Numba types the plain slice as non-contiguous, and would compile every function that takes it again.
    """
    return matrix.T[start:stop].T


@jitable
def multiply_small_matrices(
    a: Array, b: Array, column_count: int, row_stride: int, column_stride: int
) -> Array:
    """Return ``a @ B``, where ``B[k, j]`` is at offset ``k * row_stride + j * column_stride`` of `b`."""
    row_count, inner_size = a.shape
    out = allocate_matrix(row_count, column_count)
    if row_count < LANES:
        for j in range(column_count):
            for i in range(row_count):
                total = np.float32(0)
                for k in range(inner_size):
                    total += a[i, k] * load_scalar(b, k * row_stride + j * column_stride)
                out[i, j] = total
        return out
    # Tiles of 2 vectors by 3 columns. Those at an edge overlap their neighbors, which avoids remainder loops.
    for j0 in range(0, column_count, 3):
        j1 = min(j0 + 1, column_count - 1)
        j2 = min(j0 + 2, column_count - 1)
        for i in range(0, row_count, 2 * LANES):
            i0 = min(i, row_count - LANES)
            i1 = min(i + LANES, row_count - LANES)
            sum00 = sum01 = sum02 = sum10 = sum11 = sum12 = splat(0, a, FULL_VECTOR)
            for k in range(inner_size):
                a0 = load(a, k * row_count + i0, FULL_VECTOR)
                a1 = load(a, k * row_count + i1, FULL_VECTOR)
                b0 = load_scalar(b, k * row_stride + j0 * column_stride)
                b1 = load_scalar(b, k * row_stride + j1 * column_stride)
                b2 = load_scalar(b, k * row_stride + j2 * column_stride)
                sum00 = fma(b0, a0, sum00)
                sum01 = fma(b1, a0, sum01)
                sum02 = fma(b2, a0, sum02)
                sum10 = fma(b0, a1, sum10)
                sum11 = fma(b1, a1, sum11)
                sum12 = fma(b2, a1, sum12)
            store(out, j0 * row_count + i0, sum00)
            store(out, j0 * row_count + i1, sum10)
            store(out, j1 * row_count + i0, sum01)
            store(out, j1 * row_count + i1, sum11)
            store(out, j2 * row_count + i0, sum02)
            store(out, j2 * row_count + i1, sum12)
    return out


@jitable
def multiply_factors(left: Array, right: Array) -> Array:
    """Return ``left @ right.T``."""
    return multiply_small_matrices(left, right, right.shape[0], right.shape[0], 1)
