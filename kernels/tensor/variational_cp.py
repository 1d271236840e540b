"""Mean-field variational updates of a Bayesian CP model with one prior precision for each component."""

from dataclasses import dataclass
from math import log, pi
from typing import NamedTuple

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks
from kernels.tensor.cp import CPEvaluator

# Lower limit of the noise variance, relative to the mean square of the data. Below it, the rounding error of
# the Gram matrices would exceed the priors. Empirical.
_VARIATIONAL_MIN_NOISE_VARIANCE = 1e-13
# A component is removed when the squared mean of a factor is below this fraction of its second moment.
# Empirical.
_VARIATIONAL_PRUNING_FRACTION = 1e-2


@dataclass(frozen=True)
class CPPosterior:
    """The Gaussian posterior of every factor row, and the precisions of the components and the noise.

    For each axis, `means` has the shape (length, rank) and `covariances` the shape (length, rank, rank).
    """

    means: list[Array]
    covariances: list[Array]
    precisions: Array
    noise_precision: float

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.precisions)

    def remove_irrelevant_components(self) -> CPPosterior:
        """Return the posterior without the components whose mean is negligible beside their uncertainty."""
        is_relevant = np.ones(self.rank, bool)
        for mean, covariance in zip(self.means, self.covariances, strict=True):
            second_moments = _sum_second_moments(mean, covariance)
            is_relevant &= np.sum(mean**2, axis=0) > _VARIATIONAL_PRUNING_FRACTION * second_moments
        if is_relevant.all():
            return self
        return CPPosterior(
            [mean[:, is_relevant] for mean in self.means],
            [covariance[:, is_relevant][:, :, is_relevant] for covariance in self.covariances],
            self.precisions[is_relevant],
            self.noise_precision,
        )


class VariationalSweep(NamedTuple):
    """The posterior after a sweep, the residuals of its mean, and its evidence lower bound."""

    posterior: CPPosterior
    residuals: Array
    lower_bound: float


def _sum_second_moments(mean: Array, covariance: Array) -> Array:
    """Return the expected squared norm of each column of a factor."""
    return np.sum(mean**2, axis=0) + np.einsum("irr->r", covariance)


def _invert_row_precisions(precision_matrices: Array) -> tuple[Array, float]:
    """Return the inverse of each matrix, and the sum of the inverses' log-determinants."""
    inverses = np.empty_like(precision_matrices)

    def invert_chunk(rows: slice) -> float:
        inverse = np.linalg.inv(precision_matrices[rows])
        inverses[rows] = (inverse + inverse.mT) / 2
        return -float(np.linalg.slogdet(precision_matrices[rows]).logabsdet.sum())

    return inverses, sum(map_chunks(invert_chunk, len(inverses), width=inverses[0].size))


class VariationalCPState:
    """The observed entries, on which a `CPPosterior` is updated."""

    def __init__(self, observed: Observed) -> None:
        self.evaluator = CPEvaluator(observed)
        self._values = np.asarray(observed.values, float)
        self._ones = np.ones(observed.size)
        self._min_noise_variance = _VARIATIONAL_MIN_NOISE_VARIANCE * observed.norm**2 / observed.size

    def limit_noise_variance(self, variance: float) -> float:
        """Return `variance`, or the smallest noise variance that the updates support if that is larger."""
        return max(variance, self._min_noise_variance)

    def run_sweep(self, posterior: CPPosterior) -> VariationalSweep:
        """Update the rows of each factor, then the scale and precision of each component, then the noise."""
        means = list(posterior.means)
        covariances = list(posterior.covariances)
        rank = posterior.rank
        rows, cols = np.triu_indices(rank)
        packed_offsets = np.empty((rank, rank), np.intp)
        packed_offsets[rows, cols] = packed_offsets[cols, rows] = np.arange(rows.size)

        def pack_second_moments(axis: int) -> Array:
            return covariances[axis][:, rows, cols] + means[axis][:, rows] * means[axis][:, cols]

        # The expected Gram matrix of a row is a sum over its entries of products of the other rows' second
        # moments, which is the gradient of a CP model with those as its factors.
        moments = [pack_second_moments(axis) for axis in range(len(means))]
        log_determinant = 0.0
        for axis in range(len(means)):
            grams = self.evaluator.compute_axis_gradient(moments, self._ones, axis)[:, packed_offsets]
            projections = self.evaluator.compute_axis_gradient(means, self._values, axis)
            precision_matrices = posterior.noise_precision * grams + np.diag(posterior.precisions)
            covariances[axis], axis_log_determinant = _invert_row_precisions(precision_matrices)
            log_determinant += axis_log_determinant
            # A correction of the previous mean, so that the inverse's rounding error does not limit accuracy.
            descent = posterior.noise_precision * projections - np.matvec(precision_matrices, means[axis])
            means[axis] = means[axis] + np.matvec(covariances[axis], descent)
            moments[axis] = pack_second_moments(axis)

        entry_count = self._values.size
        residuals = self.evaluator.compute_residual(means)
        squared_residual = float(residuals @ residuals)
        fitted = self._values - residuals
        variance_sum = float(np.vdot(grams, moments[-1][:, packed_offsets]) - fitted @ fitted)
        noise_variance = self.limit_noise_variance((squared_residual + max(variance_sum, 0)) / entry_count)

        # Rescaling a component's factors by numbers of product 1 changes only the prior and entropy terms of
        # the bound. Their maximum is where all factors have the same mean square per row.
        lengths = np.array([len(mean) for mean in means])
        mean_squares = (
            np.array(list(map(_sum_second_moments, means, covariances, strict=True))) / lengths[:, None]
        )
        prior_variances = np.exp(np.log(mean_squares).mean(axis=0))
        scales = np.sqrt(prior_variances / mean_squares)
        updated = CPPosterior(
            [mean * scale for mean, scale in zip(means, scales, strict=True)],
            [
                covariance * np.outer(scale, scale)
                for covariance, scale in zip(covariances, scales, strict=True)
            ],
            1 / prior_variances,
            1 / noise_variance,
        )
        log_likelihood = -entry_count / 2 * (log(2 * pi * noise_variance) + 1)
        divergence = (lengths @ np.log(mean_squares).sum(axis=1) - log_determinant) / 2
        return VariationalSweep(updated, residuals, log_likelihood - float(divergence))
