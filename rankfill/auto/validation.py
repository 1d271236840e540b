"""The held-out entries of one split, and the error of a candidate on them."""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from rankfill.auto.ensemble import EnsembleMember

# A fit is exact if more than the given fraction of its residuals are within this multiple of the root mean
# square residual of mean filling. The rest can lie in rows with too few entries to be determined. Empirical.
_EXACT_FIT_TOLERANCE = 1e-4
_EXACT_FIT_MIN_FRACTION = 0.7
# That test ignores the entries where the residual of mean filling is below this multiple. Empirical.
_INFORMATIVE_MIN_RESIDUAL = 0.1


class ValidationSet(NamedTuple):
    """Held-out entries in normalized units.

    Attributes
    ----------
    entries : Observed
        The entries.
    error_weights : ndarray
        The norm of ``error_weights * residuals`` is the weighted RMSE in column standard deviations.
    baseline_residuals : ndarray
        The residuals of mean filling.
    """

    entries: Observed
    error_weights: Array
    baseline_residuals: Array

    def is_exact(self, residuals: Array) -> bool:
        """Return whether most `residuals` are negligible compared with those of mean filling."""
        baseline_errors = np.abs(self.error_weights * self.baseline_residuals)
        baseline_norm = np.linalg.norm(baseline_errors)
        is_informative = baseline_errors >= _INFORMATIVE_MIN_RESIDUAL * baseline_norm / sqrt(residuals.size)
        errors = np.abs(self.error_weights * residuals)[is_informative]
        tolerance = _EXACT_FIT_TOLERANCE * baseline_norm / sqrt(residuals.size)
        return bool(np.mean(errors <= tolerance) > _EXACT_FIT_MIN_FRACTION)

    def compute_residuals(self, member: EnsembleMember) -> Array:
        """Return the predictions of `member` minus the held-out values, in normalized units."""
        return member.predict(*self.entries.indices) - self.entries.values

    def compute_error(self, member: EnsembleMember) -> float:
        """Return the weighted RMSE of `member` in column standard deviations, or inf if it is not finite."""
        error = sqrt(np.sum((self.error_weights * self.compute_residuals(member)) ** 2))
        return error if np.isfinite(error) else inf
