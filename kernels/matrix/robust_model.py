"""The model of `robust_als` and `robust_pca`."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.sparse import coo_array

from kernels.data.connectivity import Components
from kernels.data.observed import Observed
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.fold_in import compute_covariance_root, compute_posterior_rows
from kernels.matrix.model import LowRank, fill_undetermined_factors
from kernels.matrix.robust_statistics import (
    OUTLIER_THRESHOLD_STDS,
    compute_robust_weights,
    estimate_group_stds,
    find_outliers,
)
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR, ROUNDING_RESIDUAL

# The number of reweighted regressions of a new row. It is fixed, so that rows are independent. Empirical.
_ROBUST_FOLD_IN_ITERATIONS = 20
# The lower limit of a new row's noise level, relative to the standard deviation of a column. Empirical.
_ROBUST_FOLD_IN_MIN_NOISE = 1e-7
# The prior treats a mean row above this multiple of the spread of the rows as that multiple. Empirical.
_ROBUST_FOLD_IN_MAX_MEAN_RATIO = 10
# Residuals are clipped at this many prior standard deviations, so that their fourth powers are finite.
_ROBUST_FOLD_IN_MAX_RESIDUAL = 1e20


@dataclass(frozen=True, eq=False)
class RobustLowRank(LowRank):
    """A `LowRank` with a sparse matrix of outliers, which `predict` and `to_dense` exclude.

    Parameters
    ----------
    left : ndarray of shape (m, rank)
        The row factor.
    right : ndarray of shape (n, rank)
        The column factor.
    outlier_rows, outlier_cols : ndarray of int, optional
        The indices of the outliers, in row-major order. By default there are none.
    outlier_residuals : ndarray, optional
        The observed value of each outlier minus the low-rank estimate.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> ones = np.ones((2, 1))
    >>> model = rankfill.RobustLowRank(ones, ones, np.array([0]), np.array([1]), np.array([99.0]))
    >>> (model.to_dense() + model.sparse).tolist()
    [[1.0, 100.0], [1.0, 1.0]]
    """

    outlier_rows: Array = field(default_factory=partial(np.zeros, 0, np.int32))
    outlier_cols: Array = field(default_factory=partial(np.zeros, 0, np.int32))
    outlier_residuals: Array = field(default_factory=partial(np.zeros, 0))

    @classmethod
    def from_outlier_mask(cls, low_rank: LowRank, observed: Observed, is_outlier: Array) -> Self:
        """Return `low_rank`, with its residuals at the entries of `observed` that `is_outlier` selects."""
        entries = np.flatnonzero(is_outlier)
        rows = observed.indices[0][entries]
        cols = observed.cols[entries]
        residuals = observed.values[entries] - low_rank.predict(rows, cols)
        return cls(low_rank.left, low_rank.right, rows, cols, residuals)

    @property
    def sparse(self) -> coo_array:
        """The sparse part, of shape (m, n): `outlier_residuals` at the outliers, and zero elsewhere."""
        indices = (self.outlier_rows, self.outlier_cols)
        return coo_array((self.outlier_residuals, indices), shape=self.shape, copy=True)

    def apply_scale(self, factor: float) -> Self:
        """Return the model with both parts multiplied by the positive `factor`."""
        scaled = LowRank(self.left, self.right).apply_scale(factor)
        residuals = self.outlier_residuals * factor
        return replace(self, left=scaled.left, right=scaled.right, outlier_residuals=residuals)

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the model with mean values in the entries that the observed pattern does not determine."""
        filled = fill_undetermined_factors(LowRank(self.left, self.right), components[0])
        return replace(self, left=filled.left, right=filled.right)

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Estimate new rows and their outliers, by iteratively reweighted regression from the mean row.

        Parameters
        ----------
        rows : Observed
            The observed entries of the new rows, in the units of the model.
        noise : float
            Standard deviation of the errors of the entries that are not outliers.

        Returns
        -------
        RobustLowRank
            The model of `rows`, with the same ``right``.
        """
        mean = self.left.mean(axis=0)
        covariance_root = compute_covariance_root(self.left - mean, len(self.left))
        column_stds = np.hypot.reduce(self.right @ covariance_root.T, axis=1, initial=0)
        # The prior also has variance along the mean row, but a large offset must not dominate the spread.
        mean_magnitude = np.abs(self.right @ mean).max()
        spread = max(column_stds.max(), noise)
        if mean_magnitude > _ROBUST_FOLD_IN_MAX_MEAN_RATIO * spread > ROUNDING_RESIDUAL * mean_magnitude:
            mean_deviation = mean * (_ROBUST_FOLD_IN_MAX_MEAN_RATIO * spread / mean_magnitude)
        else:
            mean_deviation = mean
        deviations = np.vstack([self.left - mean, mean_deviation])
        covariance_root = compute_covariance_root(deviations, len(self.left))
        column_stds = np.hypot.reduce(self.right @ covariance_root.T, axis=1, initial=0)
        # In units of the largest standard deviation, no outlier makes the other entries underflow.
        scale = max(column_stds.max(), noise, FLOAT64_MIN_DENOMINATOR)
        noise_std = max(noise / scale, _ROBUST_FOLD_IN_MIN_NOISE)
        right = self.right / scale
        values = (rows.values / np.float64(scale)).clip(
            -_ROBUST_FOLD_IN_MAX_RESIDUAL, _ROBUST_FOLD_IN_MAX_RESIDUAL
        )
        scaled_rows = replace(rows, values=values)
        row_indices = rows.indices[0]
        entry_counts = np.diff(rows.indptr)
        prior_stds = np.hypot(column_stds / scale, noise_std)[rows.cols]

        left = np.tile(mean, (rows.shape[0], 1))
        residuals = compute_residual(scaled_rows, left, right)
        stds = prior_stds
        for _ in range(_ROBUST_FOLD_IN_ITERATIONS):
            weights = compute_robust_weights(residuals, OUTLIER_THRESHOLD_STDS * stds)
            # The prior weighs more in a row whose residuals are still above the noise level.
            weights *= (noise_std / stds) ** 2
            left = compute_posterior_rows(scaled_rows, right, mean, covariance_root, noise_std, weights)
            residuals = compute_residual(scaled_rows, left, right)
            row_stds = estimate_group_stds(row_indices, entry_counts, residuals)
            stds = row_stds[row_indices].clip(noise_std, prior_stds)
        weights = compute_robust_weights(residuals, OUTLIER_THRESHOLD_STDS * stds)
        is_outlier = find_outliers(residuals, weights, prior_stds)
        return self.from_outlier_mask(LowRank(left, self.right), rows, is_outlier)
