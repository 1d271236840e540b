"""Medians, scales and weights of observed entries, which a minority of arbitrary values does not affect."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import ROUNDING_RESIDUAL

# The standard deviation of a normal distribution over the median of its absolute values.
STD_PER_MEDIAN_DEVIATION = 1.4826

# A row or column with fewer entries can easily have a majority of outliers, so its median is not used.
# Empirical.
MIN_MEDIAN_ENTRY_COUNT = 8

# A residual of this many standard deviations has weight 1/2. Tuned on synthetic matrices with up to 20%
# outliers.
OUTLIER_THRESHOLD_STDS = 3

# An outlier has a residual beyond four standard deviations, and so a weight below this value.
_MAX_OUTLIER_WEIGHT = 1 / (1 + (4 / OUTLIER_THRESHOLD_STDS) ** 4)
# A residual below this fraction of the spread of the data is a convergence error, and no outlier. Empirical.
MIN_OUTLIER_RESIDUAL = 1e-4

# Smaller weights are set to zero, so that none is denormal in float32. Empirical.
_MIN_ROBUST_WEIGHT = 1e-20

# Deviations from the medians are clipped at this many standard deviations, so that their fourth powers are
# finite. It is beyond the precision of float64.
_MAX_STANDARDIZED_DEVIATION = 1e20

# The first of these quantiles of the absolute deviations that is positive gives the scale. Empirical.
_DEVIATION_QUANTILES = (0.5, 0.75, 0.9)


class StandardizedEntries(NamedTuple):
    """Observed entries, divided by a robust estimate of their standard deviation within columns."""

    observed: Observed  # Its values are float64, and are not limited to magnitudes below 2.
    column_medians: Array  # In the units of `observed`.
    scale: float  # The divisor.


def standardize_entries(observed: Observed) -> StandardizedEntries:
    """Rescale `observed`, whose own scale is set by its largest outlier, to that of its typical entries."""
    values = observed.values.astype(float)
    medians = _compute_column_medians(observed)
    entry_medians = medians[observed.cols]
    quantiles = np.quantile(np.abs(values - entry_medians), _DEVIATION_QUANTILES, method="lower")
    # Constant columns have no deviation, so the magnitude of the values is the last candidate.
    candidates = np.r_[STD_PER_MEDIAN_DEVIATION * quantiles, np.abs(medians).max()]
    is_significant = candidates > ROUNDING_RESIDUAL * np.median(np.abs(entry_medians))
    scale = float(candidates[is_significant][0]) if is_significant.any() else 1.0
    limit = _MAX_STANDARDIZED_DEVIATION * scale
    clipped_values = values.clip(entry_medians - limit, entry_medians + limit)
    standardized = replace(observed, values=clipped_values / scale, original_values=None)
    return StandardizedEntries(standardized, medians / scale, scale)


def _compute_column_medians(observed: Observed) -> Array:
    """Return the lower median of each column, or that of all entries for a column with too few."""
    value_order = observed.values.argsort()
    sorted_values = observed.values[value_order].astype(float)
    counts = observed.column_counts
    ranks = _select_group_medians(observed.cols[value_order], counts, np.arange(observed.size))
    overall_rank = (observed.size - 1) // 2
    return sorted_values[np.where(counts >= MIN_MEDIAN_ENTRY_COUNT, ranks, overall_rank)]


def estimate_group_stds(groups: Array, counts: Array, residuals: Array) -> Array:
    """Estimate the standard deviation of the `residuals` in each group, from their median magnitude.

    `groups` has the group index of each residual, and `counts` the size of each group.
    """
    # Non-negative floats have the same order as their bit patterns.
    bit_patterns = np.abs(residuals).astype(np.float32).view(np.uint32)
    medians = _select_group_medians(groups, counts, bit_patterns).view(np.float32)
    return STD_PER_MEDIAN_DEVIATION * medians.astype(float)


def _select_group_medians(groups: Array, counts: Array, keys: Array) -> Array:
    """Return the lower median of the uint32 `keys` in each group, or 0 for an empty group."""
    packed_keys = groups.astype(np.int64) << 32
    packed_keys |= keys
    packed_keys.sort()
    offsets = counts.cumsum() - counts // 2 - 1
    medians = np.zeros(counts.size, np.uint32)
    medians[counts > 0] = packed_keys[offsets[counts > 0]].astype(np.uint32)
    return medians


def compute_robust_weights(residuals: Array, thresholds: Array) -> Array:
    """Return ``1 / (1 + (residuals / thresholds)**4)``, for positive `thresholds`."""
    weights = residuals / thresholds
    np.square(weights, out=weights)
    np.square(weights, out=weights)
    weights += 1
    np.reciprocal(weights, out=weights)
    weights[weights < _MIN_ROBUST_WEIGHT] = 0
    return weights


def find_outliers(residuals: Array, weights: Array, data_stds: Array) -> Array:
    """Return the mask of outliers, given the robust `weights` and the spread of the data at each entry."""
    return (weights < _MAX_OUTLIER_WEIGHT) & (np.abs(residuals) > MIN_OUTLIER_RESIDUAL * data_stds)
