"""Linear interpolation in time."""

import numpy as np

from kernels.runtime.array_types import Array


def interpolate_columns(series: Array, times: Array) -> Array:
    """Return a copy of `series` with the NaNs of each column interpolated linearly in `times`.

    Leading and trailing NaNs take the nearest observed value. A column with no observed value becomes 0.
    """
    columns = series.T.copy()
    for column in columns:
        missing_mask = np.isnan(column)
        if missing_mask.all():
            column[:] = 0
        else:
            column[missing_mask] = np.interp(times[missing_mask], times[~missing_mask], column[~missing_mask])
    return columns.T.copy()
