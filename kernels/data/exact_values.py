"""Preserve the observed values that float64 would round: integers above 2**53, and long doubles."""

from numbers import Integral
from typing import Any

import numpy as np

from kernels.data.labels import is_frame
from kernels.runtime.array_types import Array

# Derived from the 53-bit significand: float64 represents every integer of smaller magnitude.
EXACT_INTEGER_LIMIT = 2**53


def is_extended_precision(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is a real or complex floating-point type that is wider than float64."""
    return dtype.kind in "fc" and np.finfo(dtype).nmant > np.finfo(np.float64).nmant


def to_python_numbers(values: Any) -> Array:
    """Return `values` as an object array of Python numbers, whose comparisons are exact, unlike NumPy's."""
    cells = np.asarray(values, object)
    numbers = (cell.item() if isinstance(cell, np.generic) else cell for cell in cells.flat)
    return np.fromiter(numbers, object, cells.size).reshape(cells.shape)


def has_inexact_values(values: Array) -> bool:
    """Return whether conversion to double precision would change any of `values`."""
    if values.dtype.kind not in "iu":
        return bool((to_python_numbers(values) != values.astype(complex)).any())
    magnitudes = np.abs(values).astype(np.uint64)
    magnitudes = magnitudes[magnitudes > EXACT_INTEGER_LIMIT]
    # Dividing by the lowest set bit leaves the significand, which must fit in 53 bits.
    lowest_set_bits = magnitudes & -magnitudes
    return bool((magnitudes // lowest_set_bits > EXACT_INTEGER_LIMIT).any())


def group_entries_by_column(cols: Array) -> dict[int, Array]:
    """Map each column index in the non-empty array `cols` to the offsets at which it occurs."""
    order = cols.argsort(kind="stable")
    columns, group_starts = np.unique(cols[order], return_index=True)
    return dict(zip(columns.tolist(), np.split(order, group_starts[1:]), strict=True))


def _has_float_dtype(container: Any) -> bool:
    """Return whether `container` has a real or complex floating-point dtype."""
    dtype = getattr(container, "dtype", None)
    return getattr(dtype, "kind", None) in ("f", "c")


def _read_source_cells(source: Any, indices: tuple[Array, ...]) -> Array:
    """Return the cells of the user's container at `indices`, with no conversion to a common dtype."""
    if is_frame(source):
        rows, cols = indices
        cells = np.empty(rows.size, object)
        for column, entries in group_entries_by_column(cols).items():
            cells[entries] = source.iloc[rows[entries], column].to_numpy(object)
        return cells
    # Polars and PyArrow tables convert to float64 before they apply a requested dtype.
    if hasattr(source, "iter_rows"):
        source = list(source.iter_rows())
    elif hasattr(source, "column_names"):
        source = list(zip(*(column.to_pylist() for column in source.columns), strict=True))
    return np.asarray(source, object)[indices]


def encode_exact_values(
    source: Any, array: Array, indices: tuple[Array, ...], rounded: Array
) -> Array | None:
    """Return the entries of `source` at `indices` losslessly, or None if `rounded` already equals them.

    `array` is `source` converted to one NumPy dtype. If that dtype is lossless, the result has it too.
    Otherwise the result is a structured array, which can be saved without pickle: ``value`` is `rounded`,
    and ``digits`` is the decimal text of each large integer.
    """
    if is_extended_precision(array.dtype):
        return array[indices]
    if array.dtype.kind in "iu":
        return array[indices] if has_inexact_values(array[indices]) else None
    large_mask = np.abs(rounded) >= EXACT_INTEGER_LIMIT
    if is_frame(source):
        non_float_columns = np.array([not _has_float_dtype(column) for _, column in source.items()])
        large_mask &= non_float_columns[indices[1]]
    if _has_float_dtype(source) or not large_mask.any():
        return None
    entries = np.flatnonzero(large_mask)
    cells = _read_source_cells(source, tuple(index[entries] for index in indices))
    if not has_inexact_values(cells):
        return None
    digits = np.array([str(cell) if isinstance(cell, Integral) else "" for cell in cells], bytes)
    encoded = np.zeros(rounded.size, [("value", rounded.dtype), ("digits", digits.dtype)])
    encoded["value"] = rounded
    encoded["digits"][entries] = digits
    return encoded


def decode_exact_values(encoded: Array) -> Array:
    """Return the numbers in a result of `encode_exact_values`."""
    if encoded.dtype.names is None:
        return encoded
    values = encoded["value"].astype(object)
    entries = np.flatnonzero(encoded["digits"] != b"")
    values[entries] = np.array([int(digits) for digits in encoded["digits"][entries]], object)
    return values


def _fits_integer_dtype(values: Array, dtype: Any) -> bool:
    """Return whether the integer `dtype` represents all of `values` exactly."""
    if values.dtype.kind == "c" or not (values % 1 == 0).all():
        return False
    limits = np.iinfo(dtype)
    return limits.min <= int(values.min(initial=0)) and int(values.max(initial=0)) <= limits.max


def merge_exact_values(
    estimates: Array, index: Any, observed: Array, dtypes: tuple[Any, ...] = (np.int64, np.uint64)
) -> Array:
    """Return a copy of `estimates` with `observed` at `index`, rounding neither.

    The result has the first of the integer `dtypes` that represents every value, or else dtype object.
    """
    estimates = estimates.copy()
    estimates[index] = 0
    if observed.dtype == object:
        observed = to_python_numbers(observed)
    lossless_dtypes = (
        dtype
        for dtype in dtypes
        if _fits_integer_dtype(estimates, dtype) and _fits_integer_dtype(observed, dtype)
    )
    result = estimates.astype(next(lossless_dtypes, object))
    result[index] = observed
    return result
