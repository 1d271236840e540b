"""The Tucker model: a small core tensor, multiplied by one matrix along each axis."""

from dataclasses import dataclass
from math import prod, sqrt
from typing import Self

import numpy as np

from kernels.data.connectivity import Components, fill_empty_slices, find_empty_slices
from kernels.matrix.model import LowRank, fill_undetermined_factors
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.tensor.mode_products import multiply_axes

# Element count of the temporary array of `Tucker.predict`. Empirical.
_TUCKER_PREDICT_BUFFER_SIZE = 2**18


@dataclass(frozen=True, eq=False)
class Tucker:
    """A tensor in the Tucker format.

    Entry ``(i, j, ...)`` is the sum of ``core[a, b, ...] * factors[0][i, a] * factors[1][j, b] * ...``.

    Parameters
    ----------
    core : ndarray
        Its shape is the ranks.
    factors : tuple of ndarray
        One matrix for each axis, of shape (axis length, rank of the axis).

    Raises
    ------
    ValueError
        If the column counts of the factors are not the shape of the core.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.Tucker(np.array([[2.0]]), (np.array([[1.0], [2.0]]), np.array([[3.0], [4.0]]))).to_dense()
    array([[ 6.,  8.],
           [12., 16.]])
    """

    core: Array
    factors: tuple[Array, ...]

    def __post_init__(self) -> None:
        shapes = [factor.shape for factor in self.factors]
        if [shape[1:] for shape in shapes] != [(rank,) for rank in self.core.shape]:
            raise ValueError(
                f"factors must be matrices with column counts {self.core.shape}, got shapes {shapes}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return tuple(map(len, self.factors))

    @property
    def ranks(self) -> tuple[int, ...]:
        """The shape of the core."""
        return self.core.shape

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
        unfolded_core = self.core.reshape(len(self.core), -1)
        chunk_size = max(_TUCKER_PREDICT_BUFFER_SIZE // unfolded_core.shape[1], 1)
        for start in range(0, entries.size, chunk_size):
            chunk = slice(start, start + chunk_size)
            table = self.factors[0][indices[0][chunk]] @ unfolded_core
            for factor, index in zip(self.factors[1:], indices[1:], strict=True):
                table = np.einsum(
                    "er,ers->es", factor[index[chunk]], table.reshape(len(table), factor.shape[1], -1)
                )
            entries[chunk] = table[:, 0]
        return entries

    def to_dense(self) -> Array:
        """Return all entries as an array."""
        require_memory(self.shape, "use predict(...) for the entries you need")
        return multiply_axes(self.core, self.factors)

    def apply_scale(self, factor: float) -> Self:
        """Return the tensor multiplied by the positive `factor`."""
        return type(self)(self.core * np.float64(factor), self.factors)

    def compute_magnitude(self) -> float:
        """Return the root mean square of the entries."""
        grams = [factor.T @ factor for factor in self.factors]
        return sqrt(abs(np.vdot(self.core, multiply_axes(self.core, grams))) / prod(self.shape))

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the tensor with each unobserved slice set to the mean of the others.

        A tensor with two axes is filled in the same way as a `LowRank` matrix.
        """
        if len(self.factors) == 2:
            matrix = LowRank(self.factors[0] @ self.core, self.factors[1])
            matrix = fill_undetermined_factors(matrix, components[0])
            return type(self)(np.eye(matrix.rank), (matrix.left, matrix.right))
        pairs = zip(self.factors, find_empty_slices(components), strict=True)
        return type(self)(self.core, tuple(fill_empty_slices(factor, is_empty) for factor, is_empty in pairs))
