"""Balance the two factors of a product without changing the product."""

import numpy as np

from kernels.linalg.tall_matrices import compute_tall_gram, transform_columns
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# A Gram matrix is kept positive definite by a relative shift of its diagonal, in machine epsilons, and by a
# lower limit on the eigenvalues of its correlation matrix. Empirical.
_BALANCING_DIAGONAL_SHIFT = 100
_BALANCING_MIN_EIGENVALUE = 1e-14

# The lower limit of a singular value has a part in machine epsilons of the largest, and an absolute part.
# Empirical.
_BALANCING_RELATIVE_FLOOR = 1e-4
_BALANCING_ABSOLUTE_FLOOR = 1e-20


def balance_factors(u: Array, v: Array, rank: int) -> Array:
    """Give the first `rank` columns of `u` and `v` equal, diagonal Gram matrices, in place.

    Return the singular values of the product. Columns that have decayed are kept slightly above zero, so
    that they can grow again and never become denormal.
    """
    u_root = _compute_factor_gram_root(u, rank)
    v_root = _compute_factor_gram_root(v, rank)
    u_rotation, singular_values, v_rotation_transposed = np.linalg.svd(u_root.T @ v_root)
    relative_floor = _BALANCING_RELATIVE_FLOOR * np.finfo(u.dtype).eps * singular_values[0]
    column_norms = np.sqrt(singular_values.clip(relative_floor + _BALANCING_ABSOLUTE_FLOOR))
    transform_columns(u, np.linalg.solve(u_root.T, u_rotation * column_norms))
    transform_columns(v, np.linalg.solve(v_root.T, v_rotation_transposed.T * column_norms))
    return singular_values


def _compute_factor_gram_root(factor: Array, rank: int) -> Array:
    """Return an invertible R for which R Rᵀ is the Gram matrix of the first `rank` columns of `factor`."""
    gram = compute_tall_gram(factor)[:rank, :rank]
    relative_shift = _BALANCING_DIAGONAL_SHIFT * np.finfo(factor.dtype).eps
    gram.flat[:: rank + 1] += relative_shift * gram.diagonal() + FLOAT32_MIN_DENOMINATOR
    return compute_gram_root(gram)


def compute_gram_root(gram: Array) -> Array:
    """Return an invertible R for which R Rᵀ is `gram`, a semidefinite matrix with a positive diagonal."""
    column_norms = np.sqrt(gram.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(gram / column_norms / column_norms[:, None])
    return column_norms[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(_BALANCING_MIN_EIGENVALUE))


def equalize_column_norms(u: Array, v: Array, rank: int) -> None:
    """Scale each of the first `rank` columns of `u` and `v` to the same norm in both, in place."""
    u_squared_norms = np.einsum("ij,ij->j", u, u)[:rank]
    v_squared_norms = np.einsum("ij,ij->j", v, v)[:rank]
    scales = (v_squared_norms / u_squared_norms) ** 0.25
    u[:, :rank] *= scales
    v[:, :rank] /= scales
