"""Detect a seasonal period, and estimate the seasonal profile.

`times` are increasing, start at 0, and are in units of the median time step.
"""

import numpy as np
from numpy.fft import irfft, rfft

from kernels.runtime.array_types import Array

# No period is detected if a regular grid over the times has more than this many points per row. Empirical.
_SEASON_MAX_GRID_POINTS_PER_ROW = 4
# Columns are subsampled to at most this many, which bounds the cost of the FFT. Empirical.
_SEASON_MAX_COLUMNS = 32
# The series must span this many periods. Empirical.
_SEASON_MIN_CYCLES = 4
# The period is the first peak whose prominence is at least this fraction of the largest. Empirical.
_SEASON_PEAK_FRACTION = 0.9
# The largest prominence must exceed this fraction of the variance. Empirical.
_SEASON_MIN_PROMINENCE = 0.2
# Added to the count of each phase, which shrinks the mean of a rarely observed phase toward 0. Empirical.
_SEASON_PSEUDOCOUNT = 0.3


def detect_period(series: Array, times: Array) -> int:
    """Return the lag of the first prominent autocovariance peak of `series`, which has no NaN, or 0."""
    if times[-1] > _SEASON_MAX_GRID_POINTS_PER_ROW * len(times):
        return 0
    column_stride = 1 + series.shape[1] // _SEASON_MAX_COLUMNS
    sample = series[:, ::column_stride]
    regular_series = np.zeros((round(times[-1]) + 1, sample.shape[1]))
    regular_series[times.round().astype(int)] = sample - sample.mean(axis=0)

    # Zero padding to at least twice the length makes the circular autocovariance equal the linear one.
    fft_size = 2 << len(regular_series).bit_length()
    power_spectrum = np.sum(np.abs(rfft(regular_series, fft_size, axis=0)) ** 2, axis=1)
    max_lag = len(regular_series) // _SEASON_MIN_CYCLES
    autocovariance = irfft(power_spectrum, fft_size)[: max_lag + 1]

    prominence = autocovariance - np.minimum.accumulate(autocovariance)
    if prominence.max() > _SEASON_MIN_PROMINENCE * autocovariance[0]:
        is_prominent = prominence >= _SEASON_PEAK_FRACTION * prominence.max()
        is_peak = is_prominent & (prominence >= np.r_[prominence[1:], 0])
        return int(is_peak.argmax())
    return 0


def compute_seasonal_profile(series: Array, times: Array, period: int) -> Array:
    """Return for each entry the leave-one-out mean of its column at the same phase of `period`."""
    phases = times.round().astype(int) % period
    values = np.nan_to_num(series)
    observed_mask = ~np.isnan(series)
    sums = np.zeros((period, values.shape[1]))
    counts = np.zeros_like(sums)
    np.add.at(sums, phases, values)
    np.add.at(counts, phases, observed_mask.astype(float))
    return (sums[phases] - values) / (counts[phases] - observed_mask + _SEASON_PSEUDOCOUNT)
