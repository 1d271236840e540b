"""Detect and unwrap the columns that are angles."""

from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from kernels.timeseries.interpolation import interpolate_columns

# The origin and the period of each conventional range of angles, in radians and in degrees.
_ANGLE_RANGES = (-np.pi, 2 * np.pi), (0.0, 2 * np.pi), (-180.0, 360.0), (0.0, 360.0)

# A column whose bounds exclude more of a circle than this is not an angle. It admits directions in steps of
# 10 degrees with bounds (0, 350), and limits the error that clipping adds along the circle.
_MAX_EXCLUDED_CIRCLE_FRACTION = 0.03

# The remaining constants are empirical. Positions and steps are in turns.

# An angle can exceed its range by this much, which allows for rounding.
_RANGE_TOLERANCE = 1e-4
# More than this fraction of the values must lie in the middle half of the range, which excludes binary data.
_MIN_MIDDLE_FRACTION = 0.1
# A step is ambiguous if its size is within this distance of half a turn. At most the given fraction can be.
_AMBIGUOUS_STEP_RADIUS = 0.4
_MAX_AMBIGUOUS_FRACTION = 0.01
# A larger step is a wraparound.
_MIN_WRAPAROUND_STEP = 0.9
# If more than this fraction of the plausible columns wrap around, the others are angles too, since their
# wraparounds can all lie among their missing values.
_WRAPPING_MAJORITY = 0.5


class UnwrappedSeries(NamedTuple):
    """The `values` with angles unwrapped, and each column's origin and period, which are 0 for no angle."""

    values: Array
    origins: Array
    periods: Array


def unwrap_angles(series: Array, times: Array, bounds: Array) -> UnwrappedSeries:
    """Detect the columns of `series` that are angles, and unwrap them. All values are in the user's units.

    The number of turns across missing values is predicted from the mean rate of the column and from the
    change of the other angles in the same interval.
    """
    values = series.copy()
    origins = np.zeros(series.shape[1])
    periods = np.zeros(series.shape[1])
    steps = np.diff(series, axis=0)
    for origin, period in _ANGLE_RANGES:
        allowed_arcs = np.ptp(bounds.clip(origin, origin + period), axis=0)
        is_eligible = (periods == 0) & (allowed_arcs >= (1 - _MAX_EXCLUDED_CIRCLE_FRACTION) * period)
        cols = _find_angle_columns((values - origin) / period, np.abs(steps) / period, is_eligible)
        if not cols.size:
            continue
        origins[cols] = origin
        periods[cols] = period
        trends = _estimate_trends(steps[:, cols], times, period)
        for col, trend in zip(cols, trends.T, strict=True):
            observed_mask = ~np.isnan(values[:, col])
            offsets = values[observed_mask, col] - trend[observed_mask]
            turns = np.round((np.unwrap(offsets, period=period) - offsets) / period)
            values[observed_mask, col] += period * turns
    return UnwrappedSeries(values, origins, periods)


def _find_angle_columns(positions: Array, step_sizes: Array, is_eligible: Array) -> Array:
    """Return the indices of the angles among the eligible columns, from positions and steps in turns.

    An angle stays within one turn, passes through its middle, and changes by little or by nearly a turn.
    """
    is_outside = ((positions < -_RANGE_TOLERANCE) | (positions > 1 + _RANGE_TOLERANCE)).any(axis=0)
    ambiguous_counts = np.sum(np.abs(step_sizes - 0.5) < _AMBIGUOUS_STEP_RADIUS, axis=0)
    is_continuous = ambiguous_counts <= _MAX_AMBIGUOUS_FRACTION * np.sum(~np.isnan(step_sizes), axis=0)
    is_plausible = is_eligible & ~is_outside & is_continuous

    middle_counts = np.sum(np.abs(positions - 0.5) < 0.25, axis=0)
    covers_middle = middle_counts > _MIN_MIDDLE_FRACTION * np.sum(~np.isnan(positions), axis=0)
    is_wrapping = is_plausible & covers_middle & (step_sizes > _MIN_WRAPAROUND_STEP).any(axis=0)
    if is_wrapping.sum() > _WRAPPING_MAJORITY * is_plausible.sum():
        return np.flatnonzero(is_plausible)
    return np.flatnonzero(is_wrapping)


def _estimate_trends(steps: Array, times: Array, period: float) -> Array:
    """Return the expected unwrapped change of each column since the first row, from its wrapped `steps`."""
    intervals = np.diff(times)[:, None]
    rates = (steps - period * np.round(steps / period)) / intervals
    common_rates = _compute_nanmean(rates, axis=1)[:, None]
    rate_offsets = np.nan_to_num(_compute_nanmean(rates - common_rates, axis=0))
    expected_steps = (rate_offsets + interpolate_columns(common_rates, times[1:])) * intervals
    return np.vstack([np.zeros_like(rate_offsets), np.cumsum(expected_steps, axis=0)])


def _compute_nanmean(values: Array, axis: int) -> Array:
    """Return `numpy.nanmean`, without its warning for a slice that has only NaN."""
    counts = np.count_nonzero(~np.isnan(values), axis=axis)
    return np.nansum(values, axis=axis) / np.where(counts > 0, counts, np.nan)
