"""Limit the influence of one outlying predictor on the other entries of its row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from rankfill.auto.entry_residuals import select_rows
from rankfill.preprocessing.outliers import find_entries_outside

# All constants in this module are empirical.

# The minimum radius of a column in standard deviations, which is that of a uniform distribution rounded up.
_MIN_RADIUS = 2.0
# An entry beyond this many standard deviations from its mean has high leverage.
_LEVERAGE_THRESHOLD = 5.0
# An entry of a new row is ignored beyond this many radii, unless the rest of the row supports it.
_EXTRAPOLATION_LIMIT = 4.0
# An entry is supported if it is at most this many times as far out as the upper quartile of its row.
_SUPPORT_RATIO = 4.0
# No row supports an entry beyond this many radii.
_MAX_SUPPORTED_DISTANCE = 1e6
# The estimates in a row with an unsupported entry of high leverage are limited to this many radii.
_ESTIMATE_LIMIT = 2.0


@dataclass(frozen=True, eq=False)
class PredictorRange:
    """The range of the training values of each column, in normalized units.

    Attributes
    ----------
    centers, stds : ndarray of shape (n,)
        The mean and the standard deviation.
    radii : ndarray of shape (n,)
        The largest distance from the mean, rounded up to whole standard deviations so that it reveals no
        training value.
    """

    centers: Array
    stds: Array
    radii: Array

    @classmethod
    def from_observed(cls, observed: Observed, stds: Array) -> Self:
        """Return the range of the columns of `observed`, whose standard deviations are `stds`."""
        centers = observed.column_moments.means
        entries = find_entries_outside(
            observed.cols, observed.values, _make_limits(centers, _MIN_RADIUS * stds)
        )
        cols = observed.cols[entries]
        radii = np.full(stds.size, _MIN_RADIUS)
        np.maximum.at(radii, cols, np.abs(observed.values[entries] - centers[cols]) / stds[cols])
        return cls(centers, stds, np.ceil(radii) * stds)

    @property
    def estimate_limits(self) -> Array:
        """The limits, with shape (2, n), of the estimates in the rows of `find_leverage_rows`."""
        return _make_limits(self.centers, _ESTIMATE_LIMIT * self.radii)

    def find_outliers(self, rows: Observed, is_code: Array) -> Array:
        """Return a mask of the entries of new `rows` to ignore. `is_code` marks conventional sentinels."""
        distances = np.abs(rows.values - self.centers[rows.cols]) / self.radii[rows.cols]
        is_outlier = np.where(is_code, distances > 1, distances > _MAX_SUPPORTED_DISTANCE)
        distances[is_outlier] = 0
        entries = np.flatnonzero(distances > _EXTRAPOLATION_LIMIT)
        supports = _compute_row_supports(rows, distances, entries)
        is_outlier[entries] = distances[entries] > _SUPPORT_RATIO * supports
        return is_outlier

    def find_leverage_rows(self, observed: Observed) -> Array:
        """Return a mask of the rows in which one entry is far from its mean, and the others are not."""
        is_leverage_row = np.zeros(observed.shape[0], bool)
        limits = _make_limits(self.centers, _LEVERAGE_THRESHOLD * self.stds)
        entries = find_entries_outside(observed.cols, observed.values, limits)
        is_leverage_row[observed.indptr.searchsorted(entries, "right") - 1] = True
        if not entries.size:
            return is_leverage_row
        rows, _ = select_rows(observed, is_leverage_row)
        distances = np.abs(rows.values - self.centers[rows.cols]) / self.stds[rows.cols]
        entries = np.flatnonzero(distances > _LEVERAGE_THRESHOLD)
        is_unsupported = distances[entries] > _SUPPORT_RATIO * _compute_row_supports(rows, distances, entries)
        is_leverage_row[is_leverage_row] = (
            np.bincount(rows.indices[0][entries], is_unsupported, rows.shape[0]) > 0
        )
        return is_leverage_row


def _make_limits(centers: Array, radii: Array) -> Array:
    return np.array([centers - radii, centers + radii])


def _compute_row_supports(observed: Observed, distances: Array, entries: Array) -> Array:
    """Return the upper quartile of the `distances` in the row of each of `entries`.

    It is at most the second largest distance, and 0 in a row with one entry.
    """
    if not entries.size:
        return np.zeros(0)
    row_indices = observed.indices[0]
    order = np.lexsort((-distances, row_indices))
    rows = row_indices[entries]
    lengths = np.diff(observed.indptr)[rows]
    offsets = observed.indptr[rows] + np.maximum(lengths // 4, 1)
    return np.where(lengths > 1, distances[order.take(offsets, mode="clip")], 0)
