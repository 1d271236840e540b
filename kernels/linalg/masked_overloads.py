"""Numba overloads of the functions in `sparse_products` and `tall_matrices`, for a small masked matrix.

With them, the steps in `kernels.matrix.fixed_rank_manifold` and `kernels.matrix.rank_one_updates` compile
unchanged. Every matrix here is float32 and column-major.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from kernels.linalg.small_matrices import (
    allocate_matrix,
    multiply_factors,
    multiply_small_matrices,
    slice_columns,
)
from kernels.linalg.sparse_products import (
    compute_residual,
    multiply_sparse,
    multiply_sparse_transposed,
    sample_product,
)
from kernels.linalg.tall_matrices import (
    add_scaled_array,
    concatenate_columns,
    dot,
    multiply_matrices,
    multiply_transposed,
    orthonormalize_columns,
    scale_array,
)
from kernels.runtime.array_types import Array
from kernels.runtime.jit import HELPER_OPTIONS, jitable
from kernels.runtime.simd import FULL_VECTOR, LANES, load, load_scalar, splat, sum_lanes

# One reorthogonalization restores the orthogonality that classical Gram-Schmidt loses to rounding error.
_GRAM_SCHMIDT_PASS_COUNT = 2

# A column is linearly dependent if its squared norm after Gram-Schmidt is at most the relative tolerance
# times its initial squared norm, plus the absolute tolerance. Both are empirical.
_DEPENDENT_COLUMN_RELATIVE_TOLERANCE = 1e-10
_DEPENDENT_COLUMN_ABSOLUTE_TOLERANCE = 1e-20


class MaskedMatrix(NamedTuple):
    """A dense matrix of `values`, with a `mask` that is 1 at observed entries and 0 at missing ones."""

    values: Array
    mask: Array


def _register_overload(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that registers the implementation of `function` in compiled code."""

    def register(implementation: Any) -> Any:
        overload(function, jit_options=HELPER_OPTIONS, strict=False)(lambda *types: implementation)
        return implementation

    return register


@jitable
def _flatten_columns(matrix: Array) -> Array:
    """Return a 1-D view of a column-major matrix."""
    return matrix.T.reshape(matrix.size)


@_register_overload(multiply_matrices)
def _multiply_matrices_overload(a: Array, b: Array) -> Array:
    """Return ``a @ b``."""
    return multiply_small_matrices(a, b, b.shape[1], 1, b.shape[0])


@_register_overload(multiply_transposed)
def _multiply_transposed_overload(a: Array, b: Array) -> Array:
    """Return ``a.T @ b``, in 2 x 2 tiles. At an odd edge, a tile repeats its row or column."""
    inner_size, row_count = a.shape
    column_count = b.shape[1]
    out = allocate_matrix(row_count, column_count)
    vectorized_size = inner_size - inner_size % LANES
    for j0 in range(0, column_count, 2):
        j1 = min(j0 + 1, column_count - 1)
        for i0 in range(0, row_count, 2):
            i1 = min(i0 + 1, row_count - 1)
            sum00 = sum01 = sum10 = sum11 = splat(0, a, FULL_VECTOR)
            for k in range(0, vectorized_size, LANES):
                a0 = load(a, i0 * inner_size + k, FULL_VECTOR)
                a1 = load(a, i1 * inner_size + k, FULL_VECTOR)
                b0 = load(b, j0 * inner_size + k, FULL_VECTOR)
                b1 = load(b, j1 * inner_size + k, FULL_VECTOR)
                sum00 = sum00 + a0 * b0
                sum01 = sum01 + a0 * b1
                sum10 = sum10 + a1 * b0
                sum11 = sum11 + a1 * b1
            out[i0, j0] = sum_lanes(sum00)
            out[i0, j1] = sum_lanes(sum01)
            out[i1, j0] = sum_lanes(sum10)
            out[i1, j1] = sum_lanes(sum11)
    for k in range(vectorized_size, inner_size):
        for j in range(column_count):
            for i in range(row_count):
                out[i, j] += a[k, i] * b[k, j]
    return out


@_register_overload(add_scaled_array)
def _add_scaled_array_overload(a: Array, factor: float, b: Array) -> Array:
    """Return ``a + factor * b``."""
    out = allocate_matrix(a.shape[0], a.shape[1])
    float32_factor = np.float32(factor)
    flat_out = _flatten_columns(out)
    for i in range(a.size):
        flat_out[i] = load_scalar(a, i) + float32_factor * load_scalar(b, i)
    return out


@_register_overload(scale_array)
def _scale_array_overload(factor: float, a: Array) -> Array:
    """Return ``factor * a``, computed as ``a + (factor - 1) * a``."""
    return add_scaled_array(a, factor - 1.0, a)


@_register_overload(dot)
def _dot_overload(a: Array, b: Array) -> float:
    """Return the sum of ``a * b``, accumulated in float32."""
    total = np.float32(0)
    for i in range(a.size):
        total += load_scalar(a, i) * load_scalar(b, i)
    return np.float64(total)


@_register_overload(concatenate_columns)
def _concatenate_columns_overload(a: Array, b: Array) -> Array:
    """Return the columns of `a` followed by those of `b`."""
    out = allocate_matrix(a.shape[0], a.shape[1] + b.shape[1])
    a_target = _flatten_columns(out)
    b_target = _flatten_columns(out)[a.size :]
    for i in range(a.size):
        a_target[i] = load_scalar(a, i)
    for i in range(b.size):
        b_target[i] = load_scalar(b, i)
    return out


@_register_overload(orthonormalize_columns)
def _orthonormalize_columns_overload(a: Array) -> Array:
    """Apply Gram-Schmidt. A linearly dependent column becomes zero, which the callers tolerate."""
    basis = scale_array(1.0, a)  # A padded copy.
    for j in range(basis.shape[1]):
        previous_columns = slice_columns(basis, 0, j)
        column = slice_columns(basis, j, j + 1)
        initial_squared_norm = dot(column, column)
        if j > 0:
            for _ in range(_GRAM_SCHMIDT_PASS_COUNT):
                coefficients = multiply_transposed(previous_columns, column)
                projection = multiply_matrices(previous_columns, coefficients)
                for i in range(basis.shape[0]):
                    column[i, 0] -= projection[i, 0]
        squared_norm = dot(column, column)
        threshold = (
            _DEPENDENT_COLUMN_RELATIVE_TOLERANCE * initial_squared_norm + _DEPENDENT_COLUMN_ABSOLUTE_TOLERANCE
        )
        inverse_norm = np.float32(1 / sqrt(squared_norm) if squared_norm > threshold else 0)
        for i in range(basis.shape[0]):
            column[i, 0] *= inverse_norm
    return basis


@_register_overload(sample_product)
def _sample_product_overload(observed: MaskedMatrix, left: Array, right: Array) -> Array:
    """Return ``mask * (left @ right.T)``."""
    out = multiply_factors(left, right)
    flat_out = _flatten_columns(out)
    mask = observed.mask
    for i in range(flat_out.size):
        flat_out[i] *= load_scalar(mask, i)
    return out


@_register_overload(compute_residual)
def _compute_residual_overload(observed: MaskedMatrix, left: Array, right: Array) -> Array:
    """Return ``mask * (values - left @ right.T)``."""
    out = multiply_factors(left, right)
    flat_out = _flatten_columns(out)
    values, mask = observed
    for i in range(flat_out.size):
        flat_out[i] = (load_scalar(values, i) - flat_out[i]) * load_scalar(mask, i)
    return out


@_register_overload(multiply_sparse)
def _multiply_sparse_overload(observed: MaskedMatrix, entries: Array, factor: Array) -> Array:
    """Return ``entries @ factor``, where `entries` is dense and zero at missing entries."""
    return multiply_matrices(entries, factor)


@_register_overload(multiply_sparse_transposed)
def _multiply_sparse_transposed_overload(observed: MaskedMatrix, entries: Array, factor: Array) -> Array:
    """Return ``entries.T @ factor``, where `entries` is dense and zero at missing entries."""
    return multiply_transposed(entries, factor)
