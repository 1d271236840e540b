"""Standardize columns. In a tensor, a column is an index of the second axis."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks

# Below this density, the standard deviations of the columns are pooled. Empirical.
_POOLING_MAX_DENSITY = 0.25


def reshape_for_broadcast(vector: Array, trailing_axis_count: int) -> Array:
    """Append `trailing_axis_count` axes of length 1 to `vector`."""
    return vector.reshape((-1,) + (1,) * trailing_axis_count)


@dataclass(frozen=True, eq=False)
class ColumnScaler:
    """The transform ``(x - center) / scale`` of each column, after a square root where `sqrt_mask` is set."""

    center: Array
    scale: Array
    sqrt_mask: Array

    @classmethod
    def make_identity(cls, column_count: int) -> Self:
        """Return the scaler that changes no value."""
        return cls(np.zeros(column_count), np.ones(column_count), np.zeros(column_count, bool))

    def transform(self, observed: Observed) -> Observed:
        """Return the transformed ``observed.values`` as an `Observed` with a scale of 1."""
        transformed = np.empty(observed.size)
        has_sqrt = self.sqrt_mask.any()

        def transform_chunk(chunk: slice) -> None:
            values = observed.values[chunk].astype(float)
            cols = observed.cols[chunk].astype(np.intp)
            if has_sqrt:
                values = np.where(self.sqrt_mask.take(cols), np.sqrt(values.clip(0)), values)
            np.divide(values - self.center.take(cols), self.scale.take(cols), out=transformed[chunk])

        map_chunks(transform_chunk, observed.size)
        return Observed.from_csr(
            shape=observed.shape,
            indptr=observed.indptr,
            trailing_indices=observed.trailing_indices,
            values=transformed,
        )

    def transform_for_solver(self, observed: Observed) -> Observed:
        """Return the result of `transform` with the scale that `observe` gives, which the solvers expect."""
        return observed.replace_values(self.transform(observed).values)

    def inverse_transform(self, transformed: Array, cols: Array) -> Array:
        """Return a new array with the original units of `transformed`, whose columns are `cols`."""
        values = self.scale[cols] * transformed
        values += self.center[cols]
        if self.sqrt_mask.any():
            return np.where(self.sqrt_mask[cols], values.clip(0) ** 2, values)
        return values


def pool_deviations(stds: Array, degrees_of_freedom: Array) -> Array:
    """Shrink the standard deviations `stds` toward a common value, by empirical Bayes on their logarithms.

    The shrinkage is complete if sampling error explains all their variation. An estimate that is 0, or has
    no degrees of freedom, is replaced by the common value.
    """
    is_informative = (stds > 0) & (degrees_of_freedom > 0)
    if not is_informative.any():
        return stds
    # With k degrees of freedom, the logarithm has variance about 1 / (2k) and bias about -1 / (2k).
    sampling_variances = 0.5 / degrees_of_freedom[is_informative]
    log_stds = np.log(stds[is_informative]) + sampling_variances
    weights = 1 / (sampling_variances + log_stds.var())
    prior_mean = np.average(log_stds, weights=weights)
    prior_variance = max(np.average((log_stds - prior_mean) ** 2 - sampling_variances, weights=weights), 0)
    shrunk_offsets = (log_stds - prior_mean) * prior_variance / (prior_variance + sampling_variances)
    pooled_stds = np.full(stds.size, np.exp(prior_mean))
    pooled_stds[is_informative] = np.exp(prior_mean + shrunk_offsets)
    return pooled_stds


def fit_column_scaler(observed: Observed) -> ColumnScaler:
    """Return the scaler that gives each column mean 0 and standard deviation 1.

    The scale of a constant column is its magnitude, or 1 if that is 0.
    """
    means, stds, counts = observed.column_moments
    if observed.density < _POOLING_MAX_DENSITY:
        stds = pool_deviations(stds, counts - 1)
    fallback_scales = np.where(means != 0, np.abs(means), 1)
    scales = np.where(stds > 0, stds, fallback_scales)
    return ColumnScaler(means, scales, np.zeros(observed.shape[1], bool))
