"""The model of `gaussian_em`: a table whose rows are Gaussian."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.random import Generator

from kernels.data.connectivity import Components
from kernels.data.observed import Observed
from kernels.gaussian.nearest_neighbors import compute_local_moments
from kernels.gaussian.precision_conditioning import IncompleteTable
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.runtime.parallel import map_chunks

# A query of at least this fraction of the rows computes and caches the moments of all rows. Empirical.
_GAUSSIAN_CACHE_ROW_FRACTION = 0.8
# The default limit of the number of rows that are searched for neighbors, which bounds the cost. Empirical.
_GAUSSIAN_MAX_REFERENCE_ROWS = 4096
# The reference rows are imputed by the global Gaussian, and then once more by their local Gaussians.
_GAUSSIAN_REFERENCE_PASS_COUNT = 2


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A table whose rows follow a multivariate Gaussian: the model of `gaussian_em`.

    An entry equals its observed value if it has one, and otherwise its conditional mean given the observed
    entries of its row.

    Attributes
    ----------
    values : ndarray of shape (m, n)
        The observed values. After `drop_training_rows`, the shape is (m, 0).
    known : ndarray of bool, with the shape of `values`
        The mask of observed entries.
    mean : ndarray of shape (n,)
        The mean of each column.
    deviations : ndarray of shape (n,)
        The standard deviation of each column.
    correlation : ndarray of shape (n, n)
        The correlation matrix of the columns.
    reference : ndarray of shape (k, n)
        The complete, standardized rows that are searched for neighbors.
    reference_indices : ndarray of int, of shape (m,)
        The index of each row in `reference`, or -1 if it is not there.
    neighbor_count : int
        If positive, each row has a local Gaussian, fitted to this many of the nearest rows of `reference`.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> table = [[1, 2], [2, 4], [3, 6], [4, 8], [5, 10], [2, np.nan]]
    >>> model = rankfill.gaussian_em(table).model
    >>> model.mean.round(1)
    array([2.8, 5.7])
    >>> model.correlation.round(2)
    array([[1., 1.],
           [1., 1.]])
    """

    values: Array
    known: Array
    mean: Array
    deviations: Array
    correlation: Array
    reference: Array
    reference_indices: Array
    neighbor_count: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return len(self.values), self.mean.size

    @property
    def covariance(self) -> Array:
        """The covariance matrix of the columns."""
        return self.correlation * np.outer(self.deviations, self.deviations)

    def predict(self, *indices: Array) -> Array:
        """Return the entries at the given positions.

        Parameters
        ----------
        *indices : ndarray of int
            The row indices and the column indices, as two flat arrays of equal length.

        Returns
        -------
        ndarray
            The observed value or the conditional mean of each entry.
        """
        rows, cols = indices
        standardized_means, _ = self._get_moments_at(rows, cols)
        means = self.mean[cols] + self.deviations[cols] * standardized_means
        return np.where(self.known[indices], self.values[indices], means)

    def std(self, *indices: Array) -> Array:
        """Return the standard deviations of entries, given the observed entries of their rows.

        Parameters
        ----------
        *indices : ndarray of int
            The row indices and the column indices, as two flat arrays of equal length.

        Returns
        -------
        ndarray
            The conditional standard deviation of each entry, which is 0 if the entry is observed.
        """
        rows, cols = indices
        _, standardized_variances = self._get_moments_at(rows, cols)
        return self.deviations[cols] * np.sqrt(standardized_variances)

    def to_dense(self) -> Array:
        """Return the completed table.

        Returns
        -------
        ndarray of shape (m, n)
            The observed value or the conditional mean of every entry.
        """
        standardized_means, _ = self._all_moments
        dense = np.empty(self.shape)

        def fill_chunk(rows: slice) -> None:
            means = self.mean + self.deviations * standardized_means[rows]
            dense[rows] = np.where(self.known[rows], self.values[rows], means)

        map_chunks(fill_chunk, len(dense), width=dense.shape[1])
        return dense

    def apply_scale(self, factor: float) -> Self:
        """Return the model of the data multiplied by the positive `factor`."""
        return replace(
            self, values=self.values * factor, mean=self.mean * factor, deviations=self.deviations * factor
        )

    def compute_magnitude(self) -> float:
        """Return the largest root mean square of a column."""
        return float(np.hypot(self.mean, self.deviations).max())

    def fill_undetermined(self, components: list[Components], /) -> Self:
        """Return the model unchanged, because it already predicts the mean at undetermined entries."""
        return self

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Return the Gaussian conditioned on new `rows`. `noise` is unused: the covariance includes it."""
        values, known = rows.to_dense_with_mask()
        return replace(self, values=values, known=known, reference_indices=np.full(len(values), -1))

    def drop_training_rows(self) -> Self:
        """Return the model without the contents of `values` and `known`. It keeps `shape` and `reference`."""
        shape = (len(self.values), 0)
        return replace(
            self, values=np.empty(shape), known=np.empty(shape, bool), reference_indices=np.empty(0, np.int64)
        )

    def fit_local_model(
        self, neighbor_count: int, rng: Generator, max_reference_rows: int = _GAUSSIAN_MAX_REFERENCE_ROWS
    ) -> Self:
        """Return the model with a local Gaussian for each row.

        Parameters
        ----------
        neighbor_count : int
            The number of nearest rows to which each local Gaussian is fitted.
        rng : numpy.random.Generator
            Selects the reference rows from those that have an observed entry.
        max_reference_rows : int, default 4096
            The maximum number of reference rows.

        Returns
        -------
        Gaussian
            The local model, or the global model if there are fewer than two reference rows.
        """
        nonempty_rows = np.flatnonzero(self.known.any(axis=1))
        selected_rows = np.sort(rng.permutation(nonempty_rows)[:max_reference_rows])
        model = replace(self, neighbor_count=0)
        if selected_rows.size < 2:
            return model
        reference_indices = np.full(len(self.values), -1)
        reference_indices[selected_rows] = np.arange(selected_rows.size)
        for _ in range(_GAUSSIAN_REFERENCE_PASS_COUNT):
            reference = model._compute_moments(selected_rows)[0]
            model = replace(
                model,
                reference=reference,
                reference_indices=reference_indices,
                neighbor_count=min(neighbor_count, selected_rows.size - 1),
            )
        return model

    @cached_property
    def _all_moments(self) -> tuple[Array, Array]:
        """The standardized means and variances of all rows."""
        return self._compute_moments(slice(None))

    def _get_moments_at(self, rows: Array, cols: Array) -> tuple[Array, Array]:
        """Return the standardized means and variances of the entries at (`rows`, `cols`)."""
        unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
        is_small_query = 0 < unique_rows.size < _GAUSSIAN_CACHE_ROW_FRACTION * len(self.values)
        if is_small_query and "_all_moments" not in vars(self):
            means, variances = self._compute_moments(unique_rows)
            return means[inverse_indices, cols], variances[inverse_indices, cols]
        means, variances = self._all_moments
        return means[rows, cols], variances[rows, cols]

    def _compute_moments(self, rows: Array | slice) -> tuple[Array, Array]:
        """Return the standardized means and variances of all entries of `rows`."""
        if self.values.shape != self.shape:
            raise ValueError(
                "This Gaussian was saved as a bare model, without its training rows, so it cannot predict "
                "them. Save the Completion instead, or pass this model as start= to gaussian_em."
            )
        known = self.known[rows]
        scale = np.where(self.deviations > 0, self.deviations, 1)
        with limit_blas_threads():
            table = IncompleteTable(self.values[rows], known, self.mean, scale)
            moments = table.compute_conditional_moments(0 * self.mean, np.linalg.inv(self.correlation))
        missing_indices = np.flatnonzero(~known)
        means = table.standardized.copy()
        means.ravel()[missing_indices] = moments.means
        variances = np.zeros(known.shape)
        variances.ravel()[missing_indices] = moments.variances
        if self.neighbor_count == 0:
            return means, variances

        is_partial = ~known.all(axis=1) & known.any(axis=1)
        local_means, local_variances = compute_local_moments(
            means[is_partial],
            known[is_partial],
            self.reference_indices[rows][is_partial],
            self.reference,
            self.correlation,
            self.neighbor_count,
        )
        means[is_partial] = np.where(known[is_partial], means[is_partial], local_means)
        # The neighbors' missing entries are imputed by means, so the local variance alone is too small.
        variances[is_partial] = np.where(known[is_partial], 0, (variances[is_partial] + local_variances) / 2)
        return means, variances
