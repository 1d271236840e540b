"""Detection of a residual that has stopped decreasing."""

from math import inf

# The residual stagnates if this many iterations do not reduce it by the given factor. At that rate, 2000
# iterations would gain less than two digits, so the fit would not become exact. Empirical.
_STAGNATION_ITERATION_COUNT = 50
_STAGNATION_REDUCTION = 0.9


class StagnationDetector:
    """Counts the iterations since the last substantial decrease of the residual."""

    def __init__(self) -> None:
        self._target_residual = inf
        self._iteration_count = 0

    def record_residual(self, residual: float) -> bool:
        """Record the `residual` of an iteration, and return whether the residuals stagnate."""
        self._iteration_count += 1
        if residual < self._target_residual:
            self._target_residual = _STAGNATION_REDUCTION * residual
            self._iteration_count = 0
        return self._iteration_count >= _STAGNATION_ITERATION_COUNT
