"""Observed values that float64 would round, and casts of estimates to bounded types."""

from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kernels.data.exact_values import EXACT_INTEGER_LIMIT
from kernels.runtime.array_types import Array
from rankfill.io.tables.number_parsing import parse_number

type ExactNumber = int | float | Decimal


def parse_exact_number(cell: Any, approximation: float) -> ExactNumber:
    """Return the value of `cell`, which was read as the float64 `approximation`, without rounding.

    Text with an exponent, or of a magnitude below 2**53, denotes the nearest float64.
    """
    if isinstance(cell, int | Decimal):
        return cell
    if not isinstance(cell, str) or not EXACT_INTEGER_LIMIT <= abs(approximation) < np.inf:
        return approximation
    number = parse_number(cell)
    if number is None:
        return approximation
    for literal in number.literals.values():
        if "e" not in literal.lower() and float(literal) == approximation:
            value = Decimal(literal)
            return int(value) if value == int(value) else value
    return approximation


def read_exact_column(cells: Array, values: Array) -> Array | None:
    """Return the exact numbers in `cells` as an object array, or None if the float64 `values` suffice.

    Where `values` is NaN, so is the result.
    """
    observed_rows = np.flatnonzero(~np.isnan(values))
    has_large_values = (np.abs(values) >= EXACT_INTEGER_LIMIT).any()
    has_decimals = observed_rows.size > 0 and isinstance(cells[observed_rows[0]], Decimal)
    if not has_large_values and not has_decimals:
        return None
    exact_values = values.astype(object)
    needs_exact_values = False
    for row in observed_rows.tolist():
        approximation = float(values[row])
        number = parse_exact_number(cells[row], approximation)
        exact_values[row] = number
        if not isinstance(number, float):
            is_large = abs(approximation) >= EXACT_INTEGER_LIMIT
            needs_exact_values |= is_large or Decimal(repr(approximation)) != number
    if not needs_exact_values:
        return None
    if all(number == int(number) for number in exact_values[observed_rows]):
        exact_values[observed_rows] = [int(number) for number in exact_values[observed_rows]]
    return exact_values


def find_integer_dtype(integers: list[int]) -> type[np.integer[Any]] | None:
    """Return int64 or uint64, whichever first represents all `integers`, or None if neither does."""
    for dtype in np.int64, np.uint64:
        limits = np.iinfo(dtype)
        if limits.min <= min(integers) and max(integers) <= limits.max:
            return dtype
    return None


def match_integer_column(estimates: Array, exact_values: Array) -> Array:
    """Return `estimates` as Python integers if the observed `exact_values` are integers, else unchanged.

    One fraction or out-of-range value would make other programs read the whole column as float64.
    """
    integers = [number for number in exact_values.tolist() if type(number) is int]
    if not integers:
        return estimates
    if any(type(number) is not int and not np.isnan(float(number)) for number in exact_values.tolist()):
        return estimates
    dtype = find_integer_dtype(integers)
    if dtype is None:
        return np.array([round(estimate) for estimate in estimates.tolist()], object)
    return cast_saturating(estimates, dtype).astype(object)


def has_large_integers(array: Array) -> bool:
    """Return whether `array` has an integer dtype and a value that float64 may round."""
    if array.dtype.kind not in "iu" or not array.size:
        return False
    return max(int(array.max()), -int(array.min())) >= EXACT_INTEGER_LIMIT


def cast_saturating(estimates: Array, dtype: DTypeLike) -> Array:
    """Return the nearest values of `dtype` to the float64 `estimates`, without overflow."""
    target_dtype: np.dtype[Any] = np.dtype(dtype)
    if target_dtype.kind == "f":
        max_value = float(np.finfo(target_dtype).max)
        return estimates.clip(-max_value, max_value).astype(target_dtype)
    limits = np.iinfo(target_dtype)
    rounded = estimates.round()
    # The maximum of a 64-bit type rounds up in float64, so clipping to it would still overflow.
    overflow_mask = rounded >= float(limits.max)
    integers = np.where(overflow_mask, 0, rounded.clip(float(limits.min), None)).astype(target_dtype)
    integers[overflow_mask] = limits.max
    return integers
