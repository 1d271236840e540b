"""Argument validation. Kernels check no bounds, so these checks run before any kernel does."""

from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from kernels.runtime.array_types import Array

# The maximum number of distinct values in the message about an invalid mask. Chosen for readability.
_MAX_LISTED_MASK_VALUES = 4


def check_integer(name: str, value: Any, low: int, high: float = inf) -> int:
    """Check that the argument `name` is an integer from `low` to `high` inclusive, and return it."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if not low <= int(value) <= high:
        valid_range = f"at least {low}" if high == inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {valid_range}, got {value}.")
    return int(value)


def check_number(name: str, value: Any, low: float = 0, *, strict: bool = False) -> float:
    """Check that the argument `name` is finite and at least `low` (above it if `strict`), and return it."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not low <= float(value) < inf or (strict and value == low):
        relation = "above" if strict else "at least"
        raise ValueError(f"{name} must be finite and {relation} {low}, got {value}.")
    return float(value)


def check_choice[Choice](name: str, value: Choice, choices: tuple[str, ...]) -> Choice:
    """Check that the argument `name` is one of `choices`, and return it."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_mask(name: str, mask: Any, *shapes: tuple[int, ...]) -> Array:
    """Return `mask` as a boolean array. It must have one of `shapes`, and at most one nonzero value."""
    mask = np.asarray(mask)
    if mask.shape not in shapes:
        raise ValueError(f"{name} has shape {mask.shape}, but the data has shape {shapes[0]}.")
    if mask.dtype == bool:
        return mask
    nonzero_mask = mask != 0
    true_value = mask.flat[nonzero_mask.argmax()]
    if (mask[nonzero_mask] != true_value).any():
        distinct_values = np.unique(mask)[:_MAX_LISTED_MASK_VALUES]
        raise ValueError(f"{name} must be a boolean mask, got the values {distinct_values}.")
    return nonzero_mask


def check_indices(indices: Any, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Check that `indices` has in-range integers for each axis of `shape`, and return them as arrays."""
    if len(indices) != len(shape):
        raise ValueError(f"shape {shape} needs {len(shape)} index arrays, got {len(indices)}.")
    arrays = tuple(np.asarray(index) for index in indices)
    for axis, (index, length) in enumerate(zip(arrays, shape, strict=True)):
        if index.size == 0:
            continue
        if index.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, got dtype {index.dtype} for axis {axis}.")
        if index.min() < 0 or index.max() >= length:
            entry = int(((index < 0) | (index >= length)).argmax())
            raise ValueError(
                f"index {index.flat[entry]} (entry {entry}) is out of range "
                f"for axis {axis} with length {length}."
            )
    return arrays


def check_real(data: Any, *, or_complex: bool = False) -> Array:
    """Return `data` as a numeric array in its own precision, with NaN for None.

    Complex values raise TypeError unless `or_complex` is True.
    """
    array = np.asarray(data)
    if array.dtype == object:
        array = np.array([np.nan if cell is None else cell for cell in array.flat]).reshape(array.shape)
    if array.dtype == object and all(isinstance(cell, Integral | float) for cell in array.flat):
        array = array.astype(float)  # NumPy infers no numeric dtype for integers of more than 64 bits.
    valid_kinds = "biufc" if or_complex else "biuf"
    if array.dtype.kind not in valid_kinds:
        expected = "numbers" if or_complex else "real numbers"
        raise TypeError(f"data must be {expected}, got {type(data).__name__} of {array.dtype}.")
    return array
