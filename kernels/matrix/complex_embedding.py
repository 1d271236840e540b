"""The embedding of complex matrices in real ones, through which the real solvers complete complex data.

Each entry a + ib becomes the block [[a, -b], [b, a]]. That real matrix has every singular value of the
complex one twice, so least squares with a ridge or a nuclear norm has the same solution, at twice the rank.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import sqrt

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.data.sorting import sort_by_key
from kernels.linalg.sparse_products import sample_product_at
from kernels.matrix.model import LOW_RANK_SVD_CUTOFF, LowRank
from kernels.runtime.array_types import Array
from kernels.solver.steps import Step

type RealSolver = Callable[[Observed, LowRank | None, Generator], Iterator[Step[LowRank]]]


class ComplexLowRank(LowRank):
    """A `LowRank` with complex factors: the matrix ``left @ right.T``, without conjugation.

    Parameters
    ----------
    left : ndarray of shape (m, rank)
        The complex row factor.
    right : ndarray of shape (n, rank)
        The complex column factor.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.ComplexLowRank(np.array([[1 + 1j]]), np.array([[2 + 1j]]))
    >>> model.to_dense()
    array([[1.+3.j]])
    """

    def predict(self, *indices: Array) -> Array:
        """Return the entries at the given indices, without bounds checks.

        Parameters
        ----------
        *indices : ndarray of int
            The row indices and the column indices: flat, valid, and of equal length.

        Returns
        -------
        ndarray of complex
            One entry for each pair of indices.
        """
        rows, cols = indices
        embedded = _embed_model(self)
        # The first column of each block is the real part above the imaginary part.
        real_part = sample_product_at(rows, cols, embedded.left[0::2], embedded.right[::2])
        imaginary_part = sample_product_at(rows, cols, embedded.left[1::2], embedded.right[::2])
        return real_part + 1j * imaginary_part

    def svd(self) -> tuple[Array, Array, Array]:
        """Return the thin SVD, without the singular values that are only rounding error.

        Returns
        -------
        u : ndarray of shape (m, k)
            Orthonormal columns.
        s : ndarray of shape (k,)
            The singular values, in descending order.
        v : ndarray of shape (n, k)
            Orthonormal columns. The matrix is ``u * s @ v.T``, without conjugation.
        """
        basis, triangular_factor = np.linalg.qr(self.right)
        u, s, vt = np.linalg.svd(self.left @ triangular_factor.T, full_matrices=False)
        is_significant = s > LOW_RANK_SVD_CUTOFF * s.max(initial=0)
        return u[:, is_significant], s[is_significant], basis @ vt[is_significant].T


def _embed_factor(factor: Array) -> Array:
    """Return the real matrix of twice the height and width that represents the complex `factor`."""
    row_count, rank = factor.shape
    row_pairs = np.hstack([factor.real, -factor.imag, factor.imag, factor.real])
    return row_pairs.reshape(2 * row_count, 2 * rank)


def _embed_model(model: LowRank) -> LowRank:
    """Return the real embedding of the complex `model`, at twice its rank."""
    return LowRank(_embed_factor(model.left), _embed_factor(model.right.conj()))


def _extract_complex_model(embedded: LowRank) -> ComplexLowRank:
    """Return the complex matrix of half the rank that is nearest to the real matrix `embedded`."""
    left = sqrt(0.5) * (embedded.left[::2] + 1j * embedded.left[1::2])
    right = sqrt(0.5) * (embedded.right[::2] - 1j * embedded.right[1::2])
    rank = (embedded.rank + 1) // 2
    return ComplexLowRank(left, right).balance_factors(rank).pad_with_zeros(rank)


def _embed_entries(observed: Observed, upper_values: Array, lower_values: Array) -> Observed:
    """Return the pattern in which each entry of `observed` is a 2 x 2 block.

    `upper_values` has two consecutive values for the upper row of each block, and `lower_values` two for the
    lower row.
    """
    row_count = 2 * observed.shape[0]
    column_count = 2 * observed.shape[1]
    upper_rows = 2 * np.repeat(observed.indices[0], 2)
    cols = (2 * observed.cols[:, None] + np.arange(2, dtype=np.int32)).ravel()
    indptr, cols, values = sort_by_key(
        np.r_[upper_rows, upper_rows + 1], row_count, np.r_[cols, cols], np.r_[upper_values, lower_values]
    )
    return Observed.from_csr(
        shape=(row_count, column_count), indptr=indptr, trailing_indices=(cols,), values=values
    )


def embed_weights(observed: Observed, weights: Array | None) -> Array | None:
    """Return the weights of the embedded entries: each weight is repeated for the four of its block."""
    if weights is None:
        return None
    weight_pairs = weights.repeat(2)
    return _embed_entries(observed, weight_pairs, weight_pairs).values


def iterate_embedded(
    steps: RealSolver, observed: Observed, start: LowRank | None, rng: Generator
) -> Iterator[Step[LowRank]]:
    """Run the real solver `steps` on the embedding of `observed`, and yield its iterates as complex ones."""
    # Viewed as floats, the conjugate of a + ib is (a, -b), and i times the conjugate is (b, a).
    conjugates = observed.values.conj()
    embedded = _embed_entries(observed, conjugates.view(float), (1j * conjugates).view(float))
    if start is not None:
        start = _embed_model(start)
    for step in steps(embedded, start, rng):
        yield replace(step, model=_extract_complex_model(step.model))
