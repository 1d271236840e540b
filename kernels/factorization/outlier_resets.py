"""Detection of factor rows that are in a local minimum, and the policy for resetting them.

In sparse data, one row of U and one row of V can be mutually consistent at wrong values while all other rows
are correct. Their entries then dominate the residual. Setting the row of V to zero lets both be refitted.
"""

from collections.abc import Callable

import numpy as np

from kernels.runtime.array_types import Array

# A row is an outlier if its mean squared residual exceeds the overall one by this factor. Empirical.
_OUTLIER_ROW_ERROR_RATIO = 100

# Rows are tested after a sweep whose step is below this multiple of the residual. Empirical.
_OUTLIER_RESET_STALL_RATIO = 0.3

# The maximum number of resets in a run, since the data itself may have outliers. Empirical.
_MAX_OUTLIER_RESETS = 5


def find_outlier_rows(squared_residuals: Array, entry_counts: Array) -> Array:
    """Return the mask of outlier rows, given each row's sum of squared residuals and its entry count."""
    threshold_per_entry = _OUTLIER_ROW_ERROR_RATIO * squared_residuals.sum() / int(entry_counts.sum())
    return squared_residuals > threshold_per_entry * np.maximum(entry_counts, 1)


class OutlierResets:
    """A limited number of calls of `reset_rows`, which returns whether it reset any outlier row."""

    def __init__(self, reset_rows: Callable[[], bool]) -> None:
        self._reset_rows = reset_rows
        self._remaining_count = _MAX_OUTLIER_RESETS

    def reset_if_stalled(self, residual: float, change: float) -> bool:
        """Reset outlier rows if `change` is small relative to `residual`. Return whether any was reset."""
        is_stalled = change < _OUTLIER_RESET_STALL_RATIO * residual
        if not is_stalled or self._remaining_count == 0:
            return False
        was_reset = self._reset_rows()
        if was_reset:
            self._remaining_count -= 1
        return was_reset
