"""Select the numeric columns of a DataFrame, and merge their estimates back into it."""

from typing import Any

import numpy as np

from kernels.data.exact_values import has_inexact_values, merge_exact_values
from kernels.runtime.array_types import Array
from rankfill.preprocessing.bounds import narrow_bounds

# The results of `pandas.api.types.infer_dtype` for an object column of numbers.
_INFERRED_NUMERIC_TYPES = "integer", "floating", "mixed-integer-float"


def is_column_name(time: Any) -> bool:
    """Return whether the `time` argument of `complete` is a column name, which can be a tuple."""
    if time is None or isinstance(time, bool):
        return False
    return isinstance(time, tuple) or np.ndim(time) == 0


def find_numeric_columns(frame: Any, time: Any) -> Array:
    """Return the indices of the columns to fill: the numeric ones, except booleans and the `time` column."""
    indices = []
    for index, (name, column) in enumerate(frame.items()):
        if _is_numeric_column(column) and not (is_column_name(time) and name == time):
            indices.append(index)
    if not indices:
        raise ValueError("data has no numeric column.")
    return np.array(indices)


def _is_numeric_column(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    if column.dtype == object:
        return infer_dtype(column) in _INFERRED_NUMERIC_TYPES
    return column.dtype.kind in "iufc"


def merge_filled_columns(frame: Any, column_indices: Array, estimates: Array, bounds: Array) -> Any:
    """Return a copy of `frame` with the missing values at `column_indices` taken from `estimates`.

    A column with no missing value keeps its dtype. `bounds` has the lower and the upper bound of each column
    of `estimates`.
    """
    result = frame.copy()
    has_missing = frame.iloc[:, column_indices].isna().any().to_numpy()
    for k in np.flatnonzero(has_missing):
        column = frame.iloc[:, column_indices[k]]
        if column.dtype.kind == "f":
            values = _fill_float_column(column, estimates[:, k], bounds[:, [k]])
        else:
            values = _fill_integer_column(column, estimates[:, k])
        result.isetitem(column_indices[k], values)
    return result


def _get_numpy_dtype(column: Any) -> np.dtype[Any]:
    """Return the NumPy dtype of a numeric column's values, whether it is plain, nullable, Arrow or sparse."""
    dtype = getattr(column.dtype, "subtype", column.dtype)
    return getattr(dtype, "numpy_dtype", dtype)


def _fill_float_column(column: Any, estimates: Array, bounds: Array) -> Any:
    """Return the filled values in the column's dtype, or in float64 if none of that dtype is in `bounds`."""
    import pandas as pd

    dtype = _get_numpy_dtype(column)
    low, high = narrow_bounds(bounds, dtype)
    missing_mask = column.isna().to_numpy()
    observed = column.to_numpy(dtype, na_value=np.nan)
    rounded_estimates = estimates.clip(low, high).astype(dtype)
    if ((rounded_estimates < low) | (rounded_estimates > high)).any():
        return np.where(missing_mask, estimates, observed)
    return pd.Series(np.where(missing_mask, rounded_estimates, observed)).astype(column.dtype).array


def _fill_integer_column(column: Any, estimates: Array) -> Any:
    """Return the filled values of an integer or object column, in float64 unless that would round one."""
    import pandas as pd

    observed_mask = column.notna().to_numpy()
    is_integer = column.dtype.kind in "iu"
    observed = column[observed_mask].to_numpy(_get_numpy_dtype(column) if is_integer else object)
    if not has_inexact_values(observed):
        values = estimates.copy()
        values[observed_mask] = observed
        return values
    integer_dtypes = (observed.dtype,) if is_integer else ()
    values = merge_exact_values(estimates, observed_mask, observed, integer_dtypes)
    return values if values.dtype == object else pd.array(values, column.dtype)
