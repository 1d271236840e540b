"""The model of the low-rank matrix solvers: a matrix stored as two factors."""

from dataclasses import dataclass
from math import sqrt
from typing import Self

import numpy as np

from kernels.data.connectivity import Components, fill_empty_slices
from kernels.data.observed import Observed
from kernels.linalg.sparse_products import sample_product_at
from kernels.linalg.tall_matrices import compute_thin_svd, orthonormalize_columns
from kernels.matrix.fold_in import compute_covariance_root, compute_posterior_rows
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory

# A singular value below this fraction of the largest one is treated as rounding error. Empirical.
LOW_RANK_SVD_CUTOFF = 1e-13
# The standard deviation of the columns that `LowRank.pad_with_noise` appends. Empirical.
_LOW_RANK_PADDING_STD = 1e-3
# The number of connected components, largest first, whose factors are balanced. Each costs an SVD. Empirical.
_MAX_BALANCED_COMPONENTS = 200


@dataclass(frozen=True, eq=False)
class LowRank:
    """The matrix ``left @ right.T``, stored as its two factors.

    Parameters
    ----------
    left : ndarray of shape (m, rank)
        The row factor.
    right : ndarray of shape (n, rank)
        The column factor.

    Raises
    ------
    ValueError
        If the factors are not matrices with the same number of columns.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.LowRank(np.array([[1.0], [2.0]]), np.array([[3.0], [4.0]]))
    >>> model.rank
    1
    >>> model.to_dense()
    array([[3., 4.],
           [6., 8.]])
    """

    left: Array
    right: Array

    def __post_init__(self) -> None:
        if self.left.ndim != 2 or self.left.shape[1:] != self.right.shape[1:]:
            raise ValueError(
                "left and right must be matrices of equal width, "
                f"got shapes {self.left.shape} and {self.right.shape}."
            )

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> Self:
        """Return the zero matrix of the given `shape`, with rank 0."""
        return cls(np.zeros((shape[0], 0)), np.zeros((shape[1], 0)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (m, n) of the matrix."""
        return len(self.left), len(self.right)

    @property
    def rank(self) -> int:
        """The number of columns in each factor."""
        return self.left.shape[1]

    def predict(self, *indices: Array) -> Array:
        """Return the entries at the given indices, without the bounds checks of `Completion.predict`.

        Parameters
        ----------
        *indices : ndarray of int
            The row indices and the column indices: flat, valid, and of equal length.

        Returns
        -------
        ndarray
            One entry for each pair of indices.
        """
        return sample_product_at(indices[0], indices[1], self.left, self.right)

    def to_dense(self) -> Array:
        """Return all entries.

        Returns
        -------
        ndarray of shape (m, n)
            The product ``left @ right.T``.

        Raises
        ------
        MemoryError
            If the product would not fit in memory.
        """
        require_memory(self.shape, "use predict(rows, cols) for the entries you need")
        return self.left @ self.right.T

    def svd(self) -> tuple[Array, Array, Array]:
        """Return the thin SVD, without the singular values that are only rounding error.

        Returns
        -------
        u : ndarray of shape (m, k)
            The left singular vectors.
        s : ndarray of shape (k,)
            The singular values, in descending order.
        v : ndarray of shape (n, k)
            The right singular vectors. The matrix is ``u * s @ v.T``.

        Examples
        --------
        >>> import numpy as np
        >>> import rankfill
        >>> model = rankfill.LowRank(np.array([[3.0], [4.0]]), np.array([[2.0], [0.0]]))
        >>> u, s, v = model.svd()
        >>> s.round(6)
        array([10.])
        """
        basis = orthonormalize_columns(self.right)
        u, s, v = compute_thin_svd(self.left @ (self.right.T @ basis))
        is_significant = s > LOW_RANK_SVD_CUTOFF * s.max(initial=0)
        return u[:, is_significant], s[is_significant], basis @ v[:, is_significant]

    def apply_scale(self, factor: float) -> Self:
        """Return the matrix multiplied by the positive `factor`."""
        root = np.float64(sqrt(factor))
        return type(self)(self.left * root, self.right * root)

    def compute_magnitude(self) -> float:
        """Return the largest root mean square of a row or column."""
        mean_squares = [
            _compute_max_row_mean_square(self.left, self.right),
            _compute_max_row_mean_square(self.right, self.left),
        ]
        return float(np.sqrt(np.abs(mean_squares).max()))

    def balance_factors(self, rank: int | None = None) -> Self:
        """Return the SVD, truncated to at most `rank` terms, as the factors U √s and V √s."""
        u, s, v = self.svd()
        roots = np.sqrt(s[:rank])
        return type(self)(u[:, :rank] * roots, v[:, :rank] * roots)

    def pad_with_zeros(self, rank: int) -> Self:
        """Return the same matrix, with zero columns appended to the factors up to `rank`."""
        if rank == self.rank:
            return self
        left_padding = np.zeros((len(self.left), rank - self.rank))
        right_padding = np.zeros((len(self.right), rank - self.rank))
        return type(self)(np.hstack([self.left, left_padding]), np.hstack([self.right, right_padding]))

    def pad_with_noise(self, rank: int, rng: np.random.Generator) -> Self:
        """Return nearly the same matrix, with small random columns appended to the factors up to `rank`.

        Unlike zero columns, these are not a stationary point of a solver.
        """
        if rank == self.rank:
            return self
        left_padding = _LOW_RANK_PADDING_STD * rng.standard_normal((len(self.left), rank - self.rank))
        right_padding = _LOW_RANK_PADDING_STD * rng.standard_normal((len(self.right), rank - self.rank))
        return type(self)(np.hstack([self.left, left_padding]), np.hstack([self.right, right_padding]))

    def extrapolate_from(self, previous: Self, beta: float) -> Self:
        """Return ``self + beta * (self - previous)``."""
        if beta == 0:
            return self
        left = np.hstack([(1 + beta) * self.left, -beta * previous.left])
        right = np.hstack([self.right, previous.right])
        return type(self)(left, right)

    def compute_distance(self, other: Self) -> float:
        """Return the Frobenius norm of ``self - other``. ``self.right`` must be orthonormal.

        The components inside and outside the row space of `self` are summed, which avoids cancellation.
        """
        overlap = self.right.T @ other.right
        complement = other.right - self.right @ overlap
        squared_distance_inside = np.linalg.norm(self.left - other.left @ overlap.T) ** 2
        squared_distance_outside = abs(np.vdot(other.left.T @ other.left, complement.T @ complement))
        return sqrt(squared_distance_inside + squared_distance_outside)

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the model with mean values in the entries that the observed pattern does not determine."""
        return fill_undetermined_factors(self, components[0])

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Return the model of new `rows`, whose entries have errors with standard deviation `noise`.

        `rows` must be in the units of the model. Each new row of `left` is its posterior mean under a
        Gaussian prior estimated from the fitted rows, so it is defined for any number of observed entries.
        """
        mean = self.left.mean(axis=0)
        covariance_root = compute_covariance_root(np.vstack([self.left - mean, mean]), len(self.left))
        left = compute_posterior_rows(rows, self.right, mean, covariance_root, noise)
        return type(self)(left, self.right)


class SymmetricLowRank(LowRank):
    """A symmetric `LowRank`, whose `left` is `right` with some columns negated.

    Parameters
    ----------
    left : ndarray of shape (n, rank)
        `right`, with one column negated for each negative eigenvalue.
    right : ndarray of shape (n, rank)
        The column factor.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> factor = np.array([[1.0, 1.0], [2.0, 0.0]])
    >>> rankfill.SymmetricLowRank(factor * [1, -1], factor).to_dense()
    array([[0., 2.],
           [2., 4.]])
    """

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the model in which each row with no observed entry is the mean of the other rows."""
        is_empty = components[0].rows < 0
        return type(self)(fill_empty_slices(self.left, is_empty), fill_empty_slices(self.right, is_empty))


def _compute_max_row_mean_square(left: Array, right: Array) -> float:
    """Return the largest mean square of a row of ``left @ right.T``, without forming that matrix."""
    squared_row_norms = np.einsum("ik,ik->i", left @ (right.T @ right.conj()), left.conj()).real
    return squared_row_norms.max() / len(right)


def fill_undetermined_factors[M: LowRank](model: M, components: Components) -> M:
    """Return `model` with typical values in its undetermined entries, and the other entries unchanged.

    An empty row or column becomes the mean of the others. Each connected component gets balanced factors with
    consistent signs, so that entries between two components have the magnitude of both, and their sign if the
    data has only one. Nonnegative factors stay nonnegative.
    """
    left = model.left.copy()
    right = model.right.copy()
    if components.count > 1 and min(left.real.min(initial=0), right.real.min(initial=0)) < 0:
        row_counts = np.bincount(components.rows + 1)[1:]  # Empty rows have the label -1.
        for component in np.argsort(-row_counts, kind="stable")[:_MAX_BALANCED_COMPONENTS]:
            row_mask = components.rows == component
            column_mask = components.cols == component
            block = type(model)(left[row_mask], right[column_mask])
            block = block.balance_factors().pad_with_zeros(model.rank)
            signs = np.where(block.right.real.sum(axis=0) < 0, -1, 1)
            left[row_mask] = block.left * signs
            right[column_mask] = block.right * signs
    left = fill_empty_slices(left, components.rows < 0)
    right = fill_empty_slices(right, components.cols < 0)
    return type(model)(left, right)
