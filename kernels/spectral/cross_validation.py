"""Generalized cross-validation (Golub, Heath and Wahba, 1979), which ends a regularization path."""

from math import inf
from typing import NamedTuple

import numpy as np

from kernels.matrix.model import LowRank
from kernels.spectral.measurement_operators import SamplingOperator
from kernels.spectral.proximal_steps import PenaltyStageSolver

# The GCV score is optimistic for a small p, which selects terms that fit the noise, and pessimistic for the
# many small terms of p = 1. The corrected score has an additional exponent, which is linear in p above a
# lower limit. Empirical.
_GCV_CORRECTION_INTERCEPT = 0.7
_GCV_CORRECTION_SLOPE = 1.1
_GCV_CORRECTION_MIN_P = 0.5
# A score above this multiple of the minimum indicates overfitting. Empirical.
_GCV_OVERFITTING_RATIO = 1.2
# The minimum is reliable only below this ratio of degrees of freedom to measurements, and only with more than
# this number of measurements per row and column. Empirical.
_GCV_MAX_DOF_FRACTION = 0.7
_GCV_MIN_OVERSAMPLING = 2


class PenaltyPathPoint(NamedTuple):
    """The last iterate of a stage, and the threshold of that stage."""

    model: LowRank
    tau: float


class GCVMonitor:
    """A detector of overfitting along a regularization path.

    The GCV score estimates the generalization error from the residual and the effective degrees of freedom. A
    clear increase means that the path has begun to fit noise. A minimum with nearly as many degrees of
    freedom as measurements is ignored: barely sufficient exact data has one too, and needs a smaller penalty.
    """

    def __init__(self, operator: SamplingOperator, stage_solver: PenaltyStageSolver, p: float) -> None:
        self._operator = operator
        self._stage_solver = stage_solver
        clipped_p = max(p, _GCV_CORRECTION_MIN_P)
        self._correction_exponent = _GCV_CORRECTION_INTERCEPT - _GCV_CORRECTION_SLOPE * clipped_p
        self._min_score = inf
        self._dof_fraction_at_min = 1.0
        self._min_corrected_score = inf
        self._best_point: PenaltyPathPoint | None = None

    def _compute_dof_fraction(self, model: LowRank, tau: float) -> float:
        """Return the effective degrees of freedom of `model`, divided by the number of measurements."""
        _, singular_values, _ = model.svd()
        # Term k, counted from 0, has m + n - 1 - 2 k free parameters.
        degrees_of_freedom = sum(model.shape) - 1 - 2 * np.arange(singular_values.size)
        derivatives = self._stage_solver.compute_penalty_derivatives(singular_values, tau)
        shrinkage_factors = singular_values / (singular_values + derivatives / self._operator.mean_eigenvalue)
        return float(degrees_of_freedom @ shrinkage_factors) / self._operator.values.size

    def check_overfitting(self, model: LowRank, tau: float, residual: float) -> PenaltyPathPoint | None:
        """Record the result of a stage. Return the best stage so far if this one overfits, or else None."""
        dof_fraction = self._compute_dof_fraction(model, tau)
        if dof_fraction < 1:
            uncorrected_score = residual / (1 - dof_fraction)
            corrected_score = uncorrected_score / (1 - dof_fraction) ** self._correction_exponent
            score = min(uncorrected_score, corrected_score)
        else:
            corrected_score = inf
            score = inf

        if score < self._min_score:
            self._min_score = score
            self._dof_fraction_at_min = dof_fraction
        if corrected_score < self._min_corrected_score:
            self._min_corrected_score = corrected_score
            self._best_point = PenaltyPathPoint(model, tau)

        has_enough_measurements = self._operator.values.size > _GCV_MIN_OVERSAMPLING * sum(model.shape)
        is_reliable = has_enough_measurements and self._dof_fraction_at_min < _GCV_MAX_DOF_FRACTION
        if is_reliable and score > _GCV_OVERFITTING_RATIO * self._min_score:
            return self._best_point
        return None
