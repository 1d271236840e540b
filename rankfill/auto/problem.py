"""The input of the search: the data after preprocessing, in normalized units."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from rankfill.preprocessing.bounds import parse_bounds
from rankfill.preprocessing.scaling import fit_column_scaler
from rankfill.preprocessing.time_axis import sort_by_time

# Below this density the times are ignored, since the time-series candidates are dense. Empirical.
_TIME_SERIES_MIN_DENSITY = 0.01

# The values of `Problem.row_groups`. Each group has its own ensemble weights.
REGULAR_ROW_GROUP = 0
EMPTY_ROW_GROUP = 1  # The rows of a time series with no observed entry, which only the times can determine.


@dataclass(frozen=True, eq=False)
class Problem:
    """The data of one call of `complete`.

    All values are in *normalized units*: the user's units divided by `scale`. Every stage of the pipeline
    works in them, and only the `Report` and the predictions of the `Blend` convert back. In a tensor, a
    column is an index of the second axis.

    Attributes
    ----------
    observed : Observed
        The entries, with no labels and a scale of 1. With `times`, the rows are sorted by time and the
        angles are unwrapped.
    scale : float
        The power of two that converts normalized units to the user's units.
    column_scales : ndarray of shape (n,)
        The standard deviation of each column, or of a whole tensor. Validation errors are relative to it.
    bounds : ndarray of shape (2, n)
        The lower and the upper bound of each column.
    times : ndarray of shape (m,) or None
        The increasing time of each row of `observed`, in units of the median time step.
    row_order : ndarray of shape (m,) or None
        With `times`, the index in `observed` of each input row.
    angle_origins, periods : ndarray of shape (n,)
        A column of angles lies between its origin and its origin plus its period. Both are 0 for others.
    row_groups : ndarray of shape (m,)
        The group of each input row: `REGULAR_ROW_GROUP` or `EMPTY_ROW_GROUP`.
    group_fractions : ndarray
        The fraction of the missing entries in each group. Its length is the number of groups.
    """

    observed: Observed
    scale: float
    column_scales: Array
    bounds: Array
    times: Array | None
    row_order: Array | None
    angle_origins: Array
    periods: Array
    row_groups: Array
    group_fractions: Array

    @property
    def is_matrix(self) -> bool:
        return len(self.observed.shape) == 2

    @property
    def has_empty_row_group(self) -> bool:
        return self.group_fractions.size > EMPTY_ROW_GROUP

    @property
    def supports_new_rows(self) -> bool:
        """Whether the fitted model can fill new rows, which a tensor and unwrapped angles rule out."""
        return self.is_matrix and not self.periods.any()

    def select_entries(self, entry_mask: Array) -> Self:
        """Return the problem with only the entries in `entry_mask`, in the same normalized units."""
        observed = self.observed.select_entries(entry_mask)
        return replace(self, observed=observed, column_scales=_compute_column_scales(observed))


def prepare_problem(observed: Observed, times: Array | None = None, bounds: Any = None) -> Problem:
    """Return the `Problem` for the result of `observe`, and so convert from user units to normalized units.

    `times` has one number for each row, in any order and unit. `bounds` is the argument of `complete`.
    """
    normalized_bounds = parse_bounds(bounds, observed)
    if times is not None and len(observed.shape) > 2:
        raise ValueError(
            f"time applies only to matrices, got data of shape {observed.shape}. "
            "The structure along the axes of a tensor is estimated from the data."
        )
    row_order = None
    row_groups = np.full(observed.shape[0], REGULAR_ROW_GROUP, np.int8)
    if times is None or np.ptp(times) == 0 or observed.density < _TIME_SERIES_MIN_DENSITY:
        normalized = Observed.from_csr(
            shape=observed.shape,
            indptr=observed.indptr,
            trailing_indices=observed.trailing_indices,
            values=observed.values,
        )
        times = None
        angle_origins = np.zeros(observed.shape[1])
        periods = np.zeros(observed.shape[1])
    else:
        normalized, row_order, times, angle_origins, periods = sort_by_time(
            observed, times, normalized_bounds
        )
        row_groups[np.diff(observed.indptr) == 0] = EMPTY_ROW_GROUP
    return Problem(
        observed=normalized,
        scale=observed.scale,
        column_scales=_compute_column_scales(normalized),
        bounds=normalized_bounds,
        times=times,
        row_order=row_order,
        angle_origins=angle_origins,
        periods=periods,
        row_groups=row_groups,
        group_fractions=_compute_group_fractions(observed, row_groups),
    )


def _compute_column_scales(observed: Observed) -> Array:
    """Return a positive standard deviation for each column of a matrix, or the same one for a tensor."""
    if len(observed.shape) == 2:
        return fit_column_scaler(observed).scale
    std = observed.values.std(dtype=float)
    return np.full(observed.shape[1], std if std > 0 else 1.0)


def _compute_group_fractions(observed: Observed, row_groups: Array) -> Array:
    """Return the fraction of the missing entries that lies in each group of rows."""
    if not row_groups.any():
        return np.ones(1)
    missing_counts = np.bincount(row_groups, observed.shape[1] - np.diff(observed.indptr))
    return missing_counts / missing_counts.sum()
