"""Linear algebra on tall matrices, which have many rows and few columns.

The steps in `kernels.matrix.fixed_rank_manifold` and `kernels.matrix.rank_one_updates` call the functions
from `multiply_matrices` to `orthonormalize_columns` instead of NumPy's operators, because `masked_overloads`
gives each of them a compiled implementation.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr
from scipy.linalg.lapack import dpotrf, dtrtri

from kernels.linalg.reductions import MIN_PARALLEL_SIZE, compute_pair_sums
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks, map_in_threads

# One pass of Cholesky QR suffices below the first condition estimate, and Householder QR replaces it from the
# second on. Both are empirical. Between them, a second pass restores orthogonality.
_CHOLESKY_QR_SINGLE_PASS_CONDITION = 10
_CHOLESKY_QR_MAX_CONDITION = 1e5
_CHOLESKY_QR_MAX_PASSES = 2

# A block is projected again unless all its inner products with the basis are below this value. Empirical.
_BASIS_ORTHOGONALITY_TOLERANCE = 1e-13

# Rows per parallel task. They are independent of the thread count, so the results are too. Empirical.
_TALL_CHUNK_ROWS = 4096
_TALL_PRODUCT_CHUNK_ROWS = 1024


class ThinSVD(NamedTuple):
    """The decomposition ``u @ diag(singular_values) @ v.T``."""

    u: Array
    singular_values: Array
    v: Array


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return ``a @ b``."""
    return a @ b


def multiply_transposed(a: Array, b: Array) -> Array:
    """Return ``a.T @ b``."""
    return a.T @ b


def add_scaled_array(a: Array, factor: float, b: Array) -> Array:
    """Return ``a + factor * b``."""
    out = np.empty(b.shape)

    def add_chunk(chunk: slice) -> None:
        np.multiply(b[chunk], factor, out=out[chunk])
        out[chunk] += a[chunk]

    map_chunks(add_chunk, len(b))
    return out


def scale_array(factor: float, a: Array) -> Array:
    """Return ``factor * a``."""
    return factor * a


def dot(a: Array, b: Array) -> float:
    """Return the sum of ``a * b``."""
    if a.size < MIN_PARALLEL_SIZE:
        return float(np.vdot(a, b))
    return compute_pair_sums(a, b).inner_product


def concatenate_columns(a: Array, b: Array) -> Array:
    """Return the columns of `a` followed by those of `b`."""
    return np.concatenate((a, b), axis=1)


def orthonormalize_columns(matrix: Array) -> Array:
    """Return the factor Q of a thin QR factorization.

    Cholesky QR is several times faster than Householder QR, but its loss of orthogonality grows with the
    square of the condition number of the matrix with normalized columns. Depending on an estimate of that
    number, it is applied once, applied twice, or replaced by Householder QR.
    """
    for _ in range(_CHOLESKY_QR_MAX_PASSES):
        if matrix.size == 0:
            break
        gram = matrix.T @ matrix
        cholesky_factor, status = dpotrf(gram)
        if status != 0:
            break
        inverse_factor, _ = dtrtri(cholesky_factor)
        condition = np.abs(inverse_factor * np.sqrt(gram.diagonal())[:, None]).max()
        if not condition < _CHOLESKY_QR_MAX_CONDITION:  # This also detects NaN.
            break
        matrix = matrix @ inverse_factor
        if condition < _CHOLESKY_QR_SINGLE_PASS_CONDITION:
            return matrix
    return qr(matrix, mode="economic", check_finite=False)[0]


def compute_thin_svd(matrix: Array) -> ThinSVD:
    """Return the thin singular value decomposition of `matrix`."""
    basis = orthonormalize_columns(matrix)
    u, singular_values, v_transposed = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    return ThinSVD(basis @ u, singular_values, v_transposed.T)


def _split_rows(matrix: Array, chunk_rows: int = _TALL_CHUNK_ROWS) -> list[Array]:
    """Return views of consecutive chunks of at most `chunk_rows` rows."""
    return [matrix[start : start + chunk_rows] for start in range(0, len(matrix), chunk_rows)]


def compute_tall_gram(matrix: Array) -> Array:
    """Return ``matrix.T @ matrix``. The products of the chunks are summed in float64."""
    cost = matrix.size * matrix.shape[1]
    chunk_grams = map_in_threads(lambda chunk: chunk.T @ chunk, _split_rows(matrix), cost)
    return np.sum(chunk_grams, axis=0, dtype=float)


def multiply_tall(a: Array, b: Array) -> Array:
    """Return ``a @ b`` in the dtype of `a`, in parallel over chunks of rows."""
    out = np.empty((len(a), b.shape[1]), a.dtype)

    def multiply_chunk(start: int) -> None:
        rows = slice(start, start + _TALL_PRODUCT_CHUNK_ROWS)
        np.matmul(a[rows], b, out=out[rows])

    map_in_threads(multiply_chunk, range(0, len(a), _TALL_PRODUCT_CHUNK_ROWS), out.size * len(b))
    return out


def transform_columns(matrix: Array, transform: Array) -> None:
    """Multiply the leading columns of `matrix` by the square `transform`, in place."""
    padded_transform = np.eye(matrix.shape[1], dtype=matrix.dtype)
    padded_transform[: len(transform), : len(transform)] = transform

    def transform_chunk(chunk: Array) -> None:
        np.copyto(chunk, chunk @ padded_transform)

    map_in_threads(transform_chunk, _split_rows(matrix), matrix.size * matrix.shape[1])


def orthogonalize_against_basis(block: Array, basis: Array) -> Array:
    """Return orthonormal columns that span the component of `block` orthogonal to the orthonormal `basis`."""
    block = orthonormalize_columns(block - basis @ (basis.T @ block))
    # Normalization amplifies the rounding error if `block` was almost in the span of `basis`.
    coefficients = basis.T @ block
    if np.abs(coefficients).max(initial=0) < _BASIS_ORTHOGONALITY_TOLERANCE:
        return block
    return orthonormalize_columns(block - basis @ coefficients)


def compute_gram_eigenvectors(matrix: Array) -> tuple[Array, Array]:
    """Return the squared singular values of `matrix` in descending order, and its right singular vectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    return eigenvalues[::-1], np.ascontiguousarray(eigenvectors[:, ::-1])
