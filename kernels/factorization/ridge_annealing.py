"""The temporary ridge penalty that prevents ALS from overfitting in its early sweeps."""

from math import sqrt

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# The penalty of the Gaussian prior is multiplied by ``base + slope * sparsity``, and its upper limit by
# ``1 + slope * sparsity``. With few entries per row the noise is less uniform, and needs a margin. Empirical.
_ANNEALING_PRIOR_BASE = 3
_ANNEALING_PRIOR_SPARSITY_SLOPE = 160
_ANNEALING_LIMIT_SPARSITY_SLOPE = 3

# After a sweep whose step is below the stall ratio times the residual, the noise fraction is multiplied by
# the decay factor, or set to zero if it is at most the cutoff. Empirical.
_ANNEALING_STALL_RATIO = 0.03
_ANNEALING_DECAY_FACTOR = 0.6
_ANNEALING_CUTOFF = 0.1


class RidgeAnnealing:
    """A ridge penalty that treats a decreasing fraction of the residual as noise.

    Each rank-one term gets the penalty of a Gaussian prior of its own norm. The penalty is limited to about
    the spectral norm of the noise, so that a true term can still grow from zero. `data_norm` is the norm to
    which residuals are relative.
    """

    def __init__(self, observed: Observed, data_norm: float) -> None:
        row_count, column_count = observed.shape
        self._data_norm = data_norm
        self._entry_count = observed.size
        self._mean_dimension = sqrt(row_count * column_count)
        sparsity = self._mean_dimension / observed.size  # The inverse of the entry count per row or column.
        self._prior_gain = _ANNEALING_PRIOR_BASE + _ANNEALING_PRIOR_SPARSITY_SLOPE * sparsity
        self._limit_gain = (1 + _ANNEALING_LIMIT_SPARSITY_SLOPE * sparsity) * observed.noise_spectral_norm
        self._noise_fraction = 1.0

    @property
    def is_active(self) -> bool:
        """Whether the penalty has yet to reach zero."""
        return self._noise_fraction > 0

    def compute_ridges(self, residual: float, term_norms: Array) -> Array:
        """Return the penalty of each rank-one term, given its Frobenius norm and the relative `residual`."""
        noise_std = self._noise_fraction * residual * self._data_norm / sqrt(self._entry_count)
        numerator = self._prior_gain * noise_std**2 * self._mean_dimension
        ridges = numerator / (term_norms + FLOAT32_MIN_DENOMINATOR)
        return ridges.clip(max=self._limit_gain * noise_std)

    def decay_if_stalled(self, residual: float, change: float) -> None:
        """Reduce the penalty if the last step, `change`, is small relative to `residual`."""
        if change < _ANNEALING_STALL_RATIO * residual:
            if self._noise_fraction > _ANNEALING_CUTOFF:
                self._noise_fraction *= _ANNEALING_DECAY_FACTOR
            else:
                self._noise_fraction = 0.0
