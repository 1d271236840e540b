"""Parse the `bounds` argument, and round bounds toward their interior."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernels.data.exact_values import to_python_numbers
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array

# The direction of the interior from the lower and from the upper bound.
INWARD_DIRECTIONS = np.array([[np.inf], [-np.inf]])


def round_bound(bound: Array, direction: Array, dtype: Any, scale: float = 1.0) -> Array:
    """Return ``bound / scale`` in `dtype`, rounded toward `direction`, which is inf or -inf."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        rounded = (bound.astype(float) / scale).astype(dtype)
        restored = rounded.astype(float) * scale
        is_outside = np.where(direction > 0, restored < bound, restored > bound)
        return np.where(is_outside, np.nextafter(rounded, direction.astype(dtype)), rounded)


def narrow_bounds(bounds: Array, dtype: Any) -> Array:
    """Round `bounds`, of shape (2, n), inward to values of `dtype`, in each column whose range has one."""
    narrowed = round_bound(bounds, INWARD_DIRECTIONS, dtype)
    return np.where(narrowed[0] <= narrowed[1], narrowed, bounds)


def parse_bounds(bounds: Any, observed: Observed) -> Array:
    """Return the `bounds` argument of `complete` with shape (2, n), in units of ``observed.scale``."""
    column_count = observed.shape[1]
    column_bounds = np.array([[-np.inf], [np.inf]]).repeat(column_count, axis=1)
    names = observed.labels.cols if observed.labels else np.arange(column_count)
    for name, pair in _list_bound_pairs(bounds):
        selection = slice(None) if name is None else names == name
        if not column_bounds[0, selection].size:
            raise ValueError(f"bounds has the key {name!r}, which is not a numeric column.")
        try:
            for row, bound, direction in zip(column_bounds, pair, INWARD_DIRECTIONS, strict=True):
                if bound is not None:
                    exact_bound = to_python_numbers(_align_bound(bound, names[selection]))
                    row[selection] = round_bound(exact_bound, direction, np.float64)
        except TypeError, ValueError:
            raise ValueError(
                f"bounds must be (low, high), each None, a number or one number per column, got {pair!r}."
            ) from None
    if not (column_bounds[0] <= column_bounds[1]).all():
        raise ValueError(
            "Each lower bound must be a number no larger than the upper bound, "
            f"with a float64 value in the range, got bounds={bounds!r}."
        )
    # Callers write the estimates for float32 data back into float32 arrays.
    column_bounds = narrow_bounds(column_bounds, observed.values.dtype)
    return round_bound(column_bounds, INWARD_DIRECTIONS, np.float64, observed.scale)


def _list_bound_pairs(bounds: Any) -> list[tuple[Any, Any]]:
    """Return the items ``(column name, (low, high))`` of `bounds`. The name None denotes all columns."""
    if bounds is None:
        return []
    if not isinstance(bounds, Mapping):
        return [(None, bounds)]
    # The pair for all columns comes first, so that it cannot overwrite that of a named column.
    return sorted(bounds.items(), key=lambda item: item[0] is not None)


def _align_bound(bound: Any, names: Any) -> Any:
    """Return a Series that is indexed by the column `names` in their order, and any other `bound` as is."""
    if hasattr(bound, "reindex") and bound.index.is_unique and set(names) <= set(bound.index):
        return bound.reindex(names)
    return bound
