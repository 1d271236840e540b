"""Find the time of each row, and sort the rows by it."""

from typing import Any, NamedTuple

import numpy as np

from kernels.data.conversion import observe
from kernels.data.labels import is_frame
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from rankfill.preprocessing.angles import unwrap_angles
from rankfill.preprocessing.dataframes import is_column_name

# The approximate number of dense copies of the data that the time-series candidates need. Empirical.
_DENSE_COPY_COUNT = 20
# Lower limit of a time step, relative to the median step. The smoothers divide by the steps. Empirical.
_MIN_RELATIVE_TIME_STEP = 1e-3
# The results of `pandas.api.types.infer_dtype` that denote times.
_INFERRED_TIME_TYPES = "datetime64", "datetime", "date", "period", "timedelta64"


class SortedSeries(NamedTuple):
    """A matrix in time order. Values, origins and periods are divided by the scale of the input.

    Attributes
    ----------
    observed : Observed
        The sorted rows with their angles unwrapped, with a scale of 1.
    row_order : ndarray
        The index in `observed` of each input row.
    times : ndarray
        Strictly increasing times from 0, in units of the median time step.
    angle_origins, periods : ndarray
        The range of each column of angles. Both are 0 for the other columns.
    """

    observed: Observed
    row_order: Array
    times: Array
    angle_origins: Array
    periods: Array


def sort_by_time(observed: Observed, times: Array, bounds: Array) -> SortedSeries:
    """Sort the rows by `times`, and unwrap angles. `bounds` is in units of ``observed.scale``."""
    require_memory((*observed.shape, _DENSE_COPY_COUNT), "pass time=False")
    order = times.argsort(kind="stable")
    normalized_times = _normalize_times(times[order])
    # The conventional ranges of angles are in the user's units.
    scale = observed.scale
    unwrapped = unwrap_angles(
        observed.to_dense_with_mask(np.nan)[0][order] * scale, normalized_times, bounds * scale
    )
    entries = observe(unwrapped.values)
    rescaled = Observed.from_csr(
        shape=entries.shape,
        indptr=entries.indptr,
        trailing_indices=entries.trailing_indices,
        values=entries.values * (entries.scale / scale),
    )
    return SortedSeries(
        rescaled, order.argsort(), normalized_times, unwrapped.origins / scale, unwrapped.periods / scale
    )


def _normalize_times(sorted_times: Array) -> Array:
    """Return strictly increasing times from 0, in units of the median time step.

    Rows with equal times, such as a date without the hour, are spread evenly over the following step.
    """
    distinct_times, first_indices, counts = np.unique(sorted_times, return_index=True, return_counts=True)
    distinct_steps = np.diff(distinct_times)
    tie_spacings = np.r_[distinct_steps, np.inf].clip(max=np.median(distinct_steps)) / counts
    tie_indices = np.arange(sorted_times.size) - first_indices.repeat(counts)
    steps = np.diff(sorted_times + tie_indices * tie_spacings.repeat(counts))
    return np.r_[0, np.cumsum(np.maximum(steps / np.median(steps), _MIN_RELATIVE_TIME_STEP))]


def extract_row_times(data: Any, time: Any, row_count: int) -> Array | None:
    """Return the time of each row as a number, or None for unordered rows. `time` is as in `complete`."""
    if isinstance(time, bool):
        return np.arange(float(row_count)) if time else None
    if time is None:
        values = _find_time_column(data)
        if values is None:
            return None
    elif is_column_name(time):
        values = _get_named_column(data, time)
    else:
        values = time
    if np.shape(values) != (row_count,):
        raise ValueError(
            f"time must have one value for each of the {row_count} rows, got shape {np.shape(values)}."
        )
    return _convert_times(values, allow_missing=time is None)


def _find_time_column(data: Any) -> Any:
    """Return the date index of a DataFrame, or else its first date column, or None."""
    if not is_frame(data):
        return None
    if _is_datetime_column(data.index):
        return data.index
    for _, column in data.items():
        if _is_datetime_column(column):
            return column
    return None


def _is_datetime_column(column: Any) -> bool:
    """Return whether `column` has dates or durations, and any missing ones can be interpolated."""
    from pandas.api.types import infer_dtype

    if column.dtype.kind not in "mM" and infer_dtype(column) not in _INFERRED_TIME_TYPES:
        return False
    present = column.dropna()
    return len(present) == len(column) or (len(present) > 1 and present.is_monotonic_increasing)


def _get_named_column(data: Any, name: Any) -> Any:
    """Return the column or the index of `data` with this `name`."""
    if not is_frame(data) or name not in [*data.columns, data.index.name]:
        raise ValueError(
            f"time={name!r} is not a column of data. Pass a column name, the time of each row, or True."
        )
    return data[name] if name in data.columns else data.index


def _convert_times(values: Any, allow_missing: bool) -> Array:
    """Return numbers, dates or ISO 8601 strings as offsets from their minimum, in seconds for dates."""
    import pandas as pd

    index = pd.Index(values)
    if index.hasnans and not allow_missing:
        raise ValueError(f"time must have no missing value, got one at row {index.isna().argmax()}.")
    if index.dtype.kind in "iuf":
        return (index - index.min()).to_numpy(float)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    elif index.dtype.kind not in "mM":
        try:
            index = pd.to_datetime(index, format="ISO8601", utc=True)
        except TypeError, ValueError:
            raise ValueError(f"time must be numbers, dates or ISO 8601 strings, got {index[0]!r}.") from None
    seconds = pd.Series((index - index.min()).total_seconds())
    return seconds.interpolate(limit_direction="both").to_numpy()
