"""A Gaussian prior for the rows of each factor of U Vᵀ, and a noise variance, estimated from the current fit.

The model is Mᵢⱼ = uᵢ·vⱼ + noise, where the rows of a factor share one mean and one covariance. The mean
leaves an offset in the data unpenalized, and the covariance penalizes weak terms more than strong ones. All
estimates are invariant under (U, V) → (U T, V T⁻ᵀ).

The formulas use coordinates in which the other factor has an identity second moment and the covariance is
diagonal. Let a be the prior variance of a coordinate divided by the noise variance. A row with n entries
determines the fraction γ = e a / (1 + e a) of that coordinate, where e = n - Σ γ is the number of entries
that remain after fitting. The fitted coordinate has the variance γ a, which gives a, and the noise variance
is the residual sum of squares divided by the entry count minus the sum of all γ (MacKay, 1992).
"""

from typing import NamedTuple

import numpy as np

from kernels.data.observed import Observed
from kernels.factorization.balancing import compute_gram_root
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import compute_tall_gram, dot
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# The prior precision is at most this multiple of an average row's Gram matrix. A term that is only noise then
# shrinks to a negligible size but not to zero, from which it could not grow again. Empirical.
_PRIOR_MAX_RELATIVE_PRECISION = 1e3

# The lower limit of the residual degrees of freedom, as a fraction of the entry count. Empirical.
_PRIOR_MIN_RESIDUAL_FRACTION = 0.05

# The number of fixed-point iterations for the first estimate. Each later estimate takes one. Empirical.
_PRIOR_INITIAL_ITERATIONS = 10


class RowPenalty(NamedTuple):
    """The penalty ``x @ matrix @ x - 2 * x @ linear`` on each row x of a factor."""

    matrix: Array
    linear: Array


class _FactorPrior:
    """The prior of one factor, whose rows have `entry_counts` entries. Rows with none are ignored."""

    def __init__(self, entry_counts: Array) -> None:
        self._is_fitted = entry_counts > 0
        self._counts, multiplicities = np.unique(entry_counts[self._is_fitted], return_counts=True)
        self.row_count = int(multiplicities.sum())
        self.min_entry_count = int(self._counts[0])
        self._frequencies = multiplicities / self.row_count
        self._remaining_counts = self._counts.astype(float)  # e, for each distinct entry count.
        self._min_variance = 1 / (_PRIOR_MAX_RELATIVE_PRECISION * (self._frequencies @ self._counts))

    def measure_moments(self, factor: Array) -> None:
        """Store the mean, the covariance and the second moment of the rows of `factor`."""
        deviations = factor[self._is_fitted].astype(float, copy=False)
        self._mean = deviations.mean(axis=0)
        deviations -= self._mean
        self._covariance = compute_tall_gram(deviations) / self.row_count
        self.second_moment = self._covariance + np.outer(self._mean, self._mean)
        self.second_moment.flat[:: factor.shape[1] + 1] += FLOAT32_MIN_DENOMINATOR

    def diagonalize_covariance(self, other: _FactorPrior) -> None:
        """Find the coordinates in which the covariance is diagonal and the `other` factor is white."""
        root = compute_gram_root(other.second_moment)
        variances, rotation = np.linalg.eigh(root.T @ self._covariance @ root)
        self._fitted_variances = variances.clip(0)
        self._basis = root @ rotation

    def update_variances(self, noise_variance: float) -> float:
        """Update a, e and γ by one fixed-point iteration. Return Σ γ for an average row."""
        fitted = self._fitted_variances / noise_variance
        mean_remaining_count = self._frequencies @ self._remaining_counts
        # The positive root of γ a = fitted, which is quadratic in a.
        variances = (fitted + np.sqrt(fitted) * np.sqrt(fitted + 4 / mean_remaining_count)) / 2
        self._variances = variances.clip(self._min_variance)
        self._remaining_counts = self._counts / (1 + self._compute_posterior_variances().sum(axis=1))
        fractions = (self._frequencies * self._remaining_counts) @ self._compute_posterior_variances()
        # The second argument is the smaller only at the lower limit of a, where γ is too large.
        self._uncertainties = np.minimum(noise_variance * fractions, self._fitted_variances / self._variances)
        return float(fractions.sum())

    def compute_max_shrinkage(self) -> float:
        """Return 1 - γ for the weakest coordinate of the row with the fewest entries."""
        return float(1 / (1 + self._remaining_counts[0] * self._variances.min()))

    def compute_penalty(self, other: _FactorPrior, mean_weight: float) -> RowPenalty:
        """Return the penalty of the prior, plus that for the posterior variance of the `other` factor.

        The second part is the one that variational Bayes adds to a row's Gram matrix. Without it, terms below
        the spectral norm of the noise would be retained.
        """
        precision = self._basis / self._variances @ self._basis.T
        inverse_basis = np.linalg.inv(other._basis)
        uncertainty = inverse_basis.T * other._uncertainties @ inverse_basis
        matrix = precision + other.row_count / self.row_count * uncertainty
        return RowPenalty(mean_weight * matrix, mean_weight * precision @ self._mean)

    def _compute_posterior_variances(self) -> Array:
        """Return a / (1 + e a), with one row for each distinct entry count."""
        return self._variances / (1 + self._remaining_counts[:, None] * self._variances)


class PriorEstimator:
    """The priors of both factors and the noise variance, for the real matrix `observed`.

    `weights` have a mean of 1, and are proportional to the inverse noise variances of the entries.

    Attributes
    ----------
    oversampling : float
        The number of entries per degree of freedom at `rank`, without empty rows and columns.
    min_entry_count : int
        The smallest positive entry count of a row or column.
    """

    def __init__(self, observed: Observed, rank: int, weights: Array | None) -> None:
        self._observed = observed
        self._weights = weights
        row_counts = np.diff(observed.indptr)
        column_counts = observed.column_counts
        if weights is not None:
            row_counts = np.diff(np.flatnonzero(weights).searchsorted(observed.indptr))
            column_counts = np.bincount(observed.cols[weights > 0], minlength=observed.shape[1])
        self._left = _FactorPrior(row_counts)
        self._right = _FactorPrior(column_counts)
        self._entry_count = int(row_counts.sum())
        self._mean_weight = observed.size / self._entry_count  # The mean of the positive weights.
        rank = min(rank, self._left.row_count, self._right.row_count)
        parameter_count = rank * (self._left.row_count + self._right.row_count - rank)
        self.min_entry_count = min(self._left.min_entry_count, self._right.min_entry_count)
        self.oversampling = self._entry_count / parameter_count

    def compute_squared_residual(self, model: LowRank) -> float:
        """Return the weighted residual sum of squares of `model`."""
        residuals = compute_residual(self._observed, model.left, model.right)
        return dot(residuals, residuals if self._weights is None else self._weights * residuals)

    def initialize_priors(self, model: LowRank) -> float:
        """Estimate the priors and the noise from `model` alone. Return its residual sum of squares."""
        squared_residual = self.compute_squared_residual(model)
        self._update_noise_variance(squared_residual, 0)
        self.update_priors(model, squared_residual, _PRIOR_INITIAL_ITERATIONS)
        return squared_residual

    def update_priors(self, model: LowRank, squared_residual: float, iteration_count: int = 1) -> None:
        """Move the estimates toward those for `model`, which has the given `squared_residual`."""
        left = self._left
        right = self._right
        left.measure_moments(model.left)
        right.measure_moments(model.right)
        left.diagonalize_covariance(right)
        right.diagonalize_covariance(left)
        for _ in range(iteration_count):
            left_rank = left.update_variances(self._noise_variance)
            right_rank = right.update_variances(self._noise_variance)
            # This is r (m + n - r) if every γ is 1.
            fitted_count = left.row_count * left_rank + right.row_count * right_rank - left_rank * right_rank
            self._update_noise_variance(squared_residual, fitted_count)

    def compute_max_shrinkage(self) -> float:
        """Return the largest fraction by which a prior shrinks a coordinate of any row."""
        return max(self._left.compute_max_shrinkage(), self._right.compute_max_shrinkage())

    def compute_penalties(self) -> tuple[RowPenalty, RowPenalty]:
        """Return the penalties on the rows of U and of V."""
        return (
            self._left.compute_penalty(self._right, self._mean_weight),
            self._right.compute_penalty(self._left, self._mean_weight),
        )

    def _update_noise_variance(self, squared_residual: float, fitted_count: float) -> None:
        """Estimate the noise variance of an average entry, after `fitted_count` degrees of freedom."""
        residual_count = max(
            self._entry_count - fitted_count, _PRIOR_MIN_RESIDUAL_FRACTION * self._entry_count
        )
        variance = squared_residual / (residual_count * self._mean_weight)
        self._noise_variance = variance + FLOAT32_MIN_DENOMINATOR
