"""Successive over-relaxation of ALS sweeps, with a factor that adapts to the observed convergence rate."""

from math import inf, sqrt

from kernels.data.observed import Observed

# Upper limits of the coupling: of its prediction from the problem size, and of its measurement. They keep the
# relaxation factor below 2, where sweeps no longer converge. Empirical.
_MAX_PREDICTED_COUPLING = 0.9
_MAX_MEASURED_COUPLING = 0.995

# A rate is steady if it differs from the previous one by less than this multiple of ``1 - rate``. Empirical.
_RELAXATION_STEADY_TOLERANCE = 0.25

# After too much relaxation, ``1 - coupling`` is multiplied by this factor. Empirical.
_RELAXATION_BACKOFF_FACTOR = 1.3


def predict_block_coupling(observed: Observed, rank: int) -> float:
    """Return the squared cosine between the subspaces in which U and V change the fit, if these were random.

    With a and b the dimensions of the subspaces as fractions of the entry count, the cosine is
    √(a (1 - b)) + √(b (1 - a)). The result is scaled by the fraction of missing entries.
    """
    row_count, column_count = observed.shape
    a = min(rank * row_count / observed.size, 0.5)
    b = min(rank * column_count / observed.size, 0.5)
    cosine = sqrt(a * (1 - b)) + sqrt(b * (1 - a))
    return min(cosine**2, _MAX_PREDICTED_COUPLING) * (1 - observed.density)


class AdaptiveRelaxation:
    """The factor by which the step of each row is lengthened, from Young's formula for two blocks.

    The formula needs the coupling: the rate at which sweeps would converge without relaxation.

    Attributes
    ----------
    min_coupling : float
        Lower limit to which the coupling is reduced after too much relaxation.
    last_change : float
        Step size of the last sweep, or inf before the first.
    rate : float
        Ratio of the last two step sizes.
    """

    def __init__(self) -> None:
        self._coupling = 0.0
        self.min_coupling = 0.0
        self.last_change = inf
        self.rate = 0.0

    @property
    def factor(self) -> float:
        """The optimal relaxation factor for the estimated coupling, from 1 to 2."""
        return 2 / (1 + sqrt(1 - self._coupling))

    def restart(self, min_coupling: float) -> None:
        """Discard the recorded step sizes, and raise the estimated coupling to at least `min_coupling`."""
        self._coupling = max(self._coupling, min_coupling)
        self.min_coupling = min_coupling
        self.last_change = inf
        self.rate = 0.0

    def record_sweep(self, change: float) -> None:
        """Update the coupling from the step size `change` of a sweep that used the current `factor`."""
        factor = self.factor
        best_rate = factor - 1  # A linear iteration attains this rate if the factor is optimal or too large.
        rate = change / self.last_change if self.last_change != 0 else 0.0
        is_steady = abs(rate - self.rate) < _RELAXATION_STEADY_TOLERANCE * (1 - rate)
        if best_rate < rate < 1 and is_steady:
            measured_coupling = (rate + factor - 1) ** 2 / (rate * factor**2)  # Young's eigenvalue relation.
            self._coupling = min(measured_coupling, _MAX_MEASURED_COUPLING)
        elif rate < best_rate or rate > 1:
            reduced_coupling = 1 - _RELAXATION_BACKOFF_FACTOR * (1 - self._coupling)
            self._coupling = max(reduced_coupling, self.min_coupling)
        self.last_change = change
        self.rate = rate
