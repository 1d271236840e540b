"""The model of `max_det` on a chordal pattern."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import Self

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.parallel import partition_evenly
from kernels.semidefinite.chordal_regression import compute_covariances, fill_dense_correlations

# `predict` forms the dense matrix if it is asked for more than one in this many entries. Empirical.
_REGRESSIONS_DENSE_PREDICT_RATIO = 20
# Estimated multiply-adds for one predicted entry. It sets the thread count.
_REGRESSIONS_PREDICT_COST = 1000


@dataclass(frozen=True, eq=False)
class Regressions:
    """A positive semidefinite matrix, stored as one linear regression for each variable.

    `max_det` returns this model for a chordal pattern. Its memory is proportional to the observed entries.

    Parameters
    ----------
    deviations : ndarray of shape (n,)
        The standard deviations, which scale the rows and columns of a correlation matrix.
    order : ndarray of shape (n,)
        The variables in elimination order.
    indptr, cols, values : ndarray
        The upper triangle of the observed correlations, permuted by `order`, in CSR format.
    coefficients : ndarray
        The regression of each variable on its later neighbors, in the layout of `values`. The diagonal has
        the noise variances.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.max_det([[1, 0.5, np.nan], [0.5, 1, 0.5], [np.nan, 0.5, 1]]).model
    >>> model.to_dense()[0].round(3).tolist()
    [1.0, 0.5, 0.25]
    """

    deviations: Array
    order: Array
    indptr: Array
    cols: Array
    values: Array
    coefficients: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix."""
        return (self.order.size, self.order.size)

    @cached_property
    def _inverse_order(self) -> Array:
        return np.argsort(self.order)

    def predict(self, *indices: Array) -> Array:
        """Return the entries at `indices`, which are not validated; `Completion.predict` validates them.

        The cost of an entry is proportional to the distance between its variables in the elimination tree.

        Parameters
        ----------
        *indices : ndarray of int
            Two flat arrays: the rows and the columns.

        Returns
        -------
        ndarray
            One value for each index pair.
        """
        rows = indices[0].astype(int)
        cols = indices[1].astype(int)
        if _REGRESSIONS_DENSE_PREDICT_RATIO * rows.size > self.order.size**2:
            return self.to_dense()[rows, cols]
        pairs = self._inverse_order[np.column_stack([rows, cols])]
        correlations = np.empty(rows.size)
        block_bounds = partition_evenly(rows.size, _REGRESSIONS_PREDICT_COST * rows.size)
        compute_covariances(
            block_bounds, self.indptr, self.cols, self.values, self.coefficients, pairs, correlations
        )
        return correlations * self.deviations[rows] * self.deviations[cols]

    def to_dense(self) -> Array:
        """Return all entries as an array."""
        require_memory((2, *self.shape), "use predict(rows, cols) for the entries you need")
        matrix = np.zeros(self.shape)
        fill_dense_correlations(self.indptr, self.cols, self.values, self.coefficients, matrix)
        matrix = matrix[np.ix_(self._inverse_order, self._inverse_order)]
        for row, deviation in zip(matrix, self.deviations, strict=True):
            row *= deviation * self.deviations
        return matrix

    def apply_scale(self, factor: float) -> Self:
        """Return the matrix multiplied by the positive `factor`."""
        return replace(self, deviations=self.deviations * sqrt(factor))

    def compute_magnitude(self) -> float:
        """Return the largest variance."""
        return float(self.deviations.max() ** 2)
