"""The CP model, a sum of outer products, and its residual and gradient on the observed entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import sqrt
from typing import Self

import numpy as np
from scipy.linalg import khatri_rao

from kernels.data.connectivity import Components, fill_empty_slices, find_empty_slices
from kernels.data.observed import Observed
from kernels.linalg.sparse_products import compute_residual, multiply_sparse, multiply_sparse_transposed
from kernels.matrix.model import LowRank, fill_undetermined_factors
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.tensor.index_tree import Matricization, TreeLevel, find_balanced_bond

# Number of entries that `CP.predict` evaluates at once, which bounds its temporary memory. Empirical.
_CP_PREDICT_CHUNK_SIZE = 2**12


@dataclass(frozen=True, eq=False)
class CP:
    """A tensor in the canonical polyadic (CP) format: a sum of outer products.

    Entry ``(i, j, ...)`` is ``sum(factors[0][i] * factors[1][j] * ...)``.

    Parameters
    ----------
    factors : tuple of ndarray
        One matrix for each axis, of shape (axis length, rank).

    Raises
    ------
    ValueError
        If the factors are not matrices with the same number of columns.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.CP((np.array([[1.0], [2.0]]), np.array([[3.0], [4.0]]))).to_dense()
    array([[3., 4.],
           [6., 8.]])
    """

    factors: tuple[Array, ...]

    def __post_init__(self) -> None:
        shapes = [factor.shape for factor in self.factors]
        if any(len(shape) != 2 or shape[1] != shapes[0][-1] for shape in shapes):
            raise ValueError(f"factors must be matrices with equal column counts, got shapes {shapes}.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return tuple(map(len, self.factors))

    @property
    def rank(self) -> int:
        """The number of outer products."""
        return self.factors[0].shape[1]

    @classmethod
    def make_constant(cls, shape: tuple[int, ...], value: float, rank: int = 1) -> Self:
        """Return the tensor of `shape` whose entries all equal `value`, padded with zero components."""
        factors = tuple(np.tile(np.eye(1, rank), (length, 1)) for length in shape)
        factors[0][:, 0] = value
        return cls(factors)

    def predict(self, *indices: Array) -> Array:
        """Return the entries at `indices`, which are not validated; `Completion.predict` validates them.

        Parameters
        ----------
        *indices : ndarray of int
            One flat array for each axis.

        Returns
        -------
        ndarray
            One value for each index tuple.
        """
        entries = np.empty(indices[0].size)
        for start in range(0, entries.size, _CP_PREDICT_CHUNK_SIZE):
            chunk = slice(start, start + _CP_PREDICT_CHUNK_SIZE)
            rows = (factor[index[chunk]] for factor, index in zip(self.factors, indices, strict=True))
            entries[chunk] = reduce(np.multiply, rows).sum(axis=1)
        return entries

    def to_dense(self) -> Array:
        """Return all entries as an array."""
        require_memory(self.shape, "use predict(...) for the entries you need")
        bond = find_balanced_bond(self.shape)
        left = reduce(khatri_rao, self.factors[:bond])
        right = reduce(khatri_rao, self.factors[bond:])
        return (left @ right.T).reshape(self.shape)

    def apply_scale(self, factor: float) -> Self:
        """Return the tensor multiplied by the positive `factor`."""
        scale_per_axis = np.float64(factor) ** (1 / len(self.factors))
        return type(self)(tuple(matrix * scale_per_axis for matrix in self.factors))

    def compute_magnitude(self) -> float:
        """Return the root mean square of the entries."""
        mean_grams = (factor.T @ factor / len(factor) for factor in self.factors)
        return sqrt(abs(reduce(np.multiply, mean_grams).sum()))

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the tensor with each unobserved slice set to the mean of the others.

        A tensor with two axes is filled in the same way as a `LowRank` matrix.
        """
        if len(self.factors) == 2:
            matrix = fill_undetermined_factors(LowRank(*self.factors), components[0])
            return type(self)((matrix.left, matrix.right))
        pairs = zip(self.factors, find_empty_slices(components), strict=True)
        return type(self)(tuple(fill_empty_slices(factor, is_empty) for factor, is_empty in pairs))


def copy_cp_components(source: CP, destination: CP) -> None:
    """Overwrite the leading components of `destination` with as many of those of `source` as fit."""
    for factor, source_factor in zip(destination.factors, source.factors, strict=True):
        factor[:, : source.rank] = source_factor[:, : destination.rank]


class CPEvaluator:
    """Evaluates CP models on the observed entries, through the sparse matrix of a `Matricization`."""

    def __init__(self, observed: Observed) -> None:
        self._matricization = Matricization(observed.indices, observed.shape)
        self._matrix = self._matricization.to_matrix(observed)

    def compute_residual(self, factors: Sequence[Array]) -> Array:
        """Return the observed values minus the model's values."""
        left = _compute_partial_products(factors, self._matricization.left_levels)
        right = _compute_partial_products(factors[::-1], self._matricization.right_levels)
        return compute_residual(self._matrix, left[-1], right[-1])

    def compute_gradients(self, factors: Sequence[Array], residuals: Array) -> list[Array]:
        """Return the gradient, in each factor, of the inner product of `residuals` and the model's values."""
        left_levels = self._matricization.left_levels
        right_levels = self._matricization.right_levels
        left = _compute_partial_products(factors, left_levels)
        right = _compute_partial_products(factors[::-1], right_levels)
        left_gradients = _backpropagate_to_factors(
            factors, left_levels, left, multiply_sparse(self._matrix, residuals, right[-1])
        )
        right_gradients = _backpropagate_to_factors(
            factors[::-1], right_levels, right, multiply_sparse_transposed(self._matrix, residuals, left[-1])
        )
        return left_gradients[::-1] + right_gradients

    def compute_axis_gradient(self, factors: Sequence[Array], residuals: Array, axis: int) -> Array:
        """Return ``compute_gradients(factors, residuals)[axis]``, with one sparse product instead of two."""
        left_levels = self._matricization.left_levels
        right_levels = self._matricization.right_levels
        left = _compute_partial_products(factors, left_levels)
        right = _compute_partial_products(factors[::-1], right_levels)
        bond = self._matricization.bond
        if axis < bond:
            table_gradient = multiply_sparse(self._matrix, residuals, right[-1])
            return _backpropagate_to_factors(factors, left_levels, left, table_gradient)[bond - 1 - axis]
        table_gradient = multiply_sparse_transposed(self._matrix, residuals, left[-1])
        return _backpropagate_to_factors(factors[::-1], right_levels, right, table_gradient)[axis - bond]


def _compute_partial_products(factors: Sequence[Array], levels: list[TreeLevel]) -> list[Array]:
    """Return one table for each depth, root first, with the product of the factor rows of each node."""
    tables = [np.ones((1, factors[0].shape[1]))]
    for factor, level in zip(factors, levels, strict=False):
        tables.append(tables[-1].take(level.parent, axis=0) * factor.take(level.index, axis=0))
    return tables


def _backpropagate_to_factors(
    factors: Sequence[Array], levels: list[TreeLevel], tables: list[Array], table_gradient: Array
) -> list[Array]:
    """Return the gradients in the factors, deepest level first, given the gradient in ``tables[-1]``."""
    gradients = []
    for depth in reversed(range(len(levels))):
        level = levels[depth]
        gradients.append(level.index_sum_matrix @ (table_gradient * tables[depth].take(level.parent, axis=0)))
        table_gradient = level.parent_sum_matrix @ (table_gradient * factors[depth].take(level.index, axis=0))
    return gradients
