"""Iteratively reweighted alternating least squares (ALS), with an estimated ridge penalty."""

from collections.abc import Iterator
from math import inf, sqrt

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc
from kernels.data.observed import Observed
from kernels.factorization.row_least_squares import MAX_ROW_RIDGE, RowProblem, refit_rows
from kernels.factorization.spectral_initialization import compute_spectral_factors
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import LowRank
from kernels.matrix.robust_model import RobustLowRank
from kernels.matrix.robust_statistics import (
    MIN_MEDIAN_ENTRY_COUNT,
    OUTLIER_THRESHOLD_STDS,
    STD_PER_MEDIAN_DEVIATION,
    StandardizedEntries,
    compute_robust_weights,
    estimate_group_stds,
    find_outliers,
    standardize_entries,
)
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns
from kernels.runtime.tolerances import ROUNDING_RESIDUAL
from kernels.solver.steps import Step

# The weight of the stationarity test in the stopping measure. Empirical.
_ROBUST_STATIONARITY_WEIGHT = 0.01
# The initialization clips deviations from the column medians at this many standard deviations. Empirical.
_ROBUST_INIT_CLIP_STDS = 2
# The lower limit of a singular value in noise standard deviations, so that a term can grow again. Empirical.
_ROBUST_MIN_SINGULAR_VALUE = 0.01
# The upper limit of the effective number of parameters, as a fraction of the entries. Empirical.
_ROBUST_MAX_PARAMETER_FRACTION = 0.95
# The threshold in standard deviations, until a step is below the stall ratio times the residual. Tuned on
# synthetic matrices with up to 20% outliers.
_ROBUST_INITIAL_THRESHOLD_STDS = 2
_ROBUST_STALL_RATIO = 0.1
# The thresholds are updated when the steps since the last update sum to this fraction of the residual. The
# fraction grows by the factor whenever the residual has reached no new minimum. Empirical.
_ROBUST_THRESHOLD_UPDATE_RATIO = 0.05
_ROBUST_UPDATE_RATIO_GROWTH = 1.5
# The factor by which the step of each row is lengthened. Empirical.
_ROBUST_RELAXATION = 1.3
# The fraction of the residual that counts as noise until the first stall. With all of it, the penalty removes
# true terms from a small matrix. Empirical.
_ROBUST_INITIAL_NOISE_FRACTION = 0.75


def iterate_robust_sweeps(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int
) -> Iterator[Step[RobustLowRank]]:
    """Yield the estimate after each reweighted sweep. `robust_als` describes the method."""
    if not observed.values.any():
        zeros = RobustLowRank.zeros(observed.shape).pad_with_zeros(rank)
        yield Step(zeros, residual=0.0, change=0.0, is_finished=True)
        return
    standardized = standardize_entries(observed)
    entries = standardized.observed
    deviations = entries.values - standardized.column_medians[entries.cols]
    thresholds = _RobustThresholds(standardized, deviations)
    if start is None:
        model = _compute_robust_init(standardized, deviations, thresholds.max_stds, rank, rng)
        residuals = deviations
    else:
        model = LowRank(start.left, start.right).apply_scale(1 / standardized.scale)
        model = model.pad_with_noise(max(rank, model.rank), rng)
        residuals = compute_residual(entries, model.left, model.right)
        thresholds.update_values(residuals, dof_correction=1.0)
    weights = compute_robust_weights(residuals, thresholds.values)
    noise_std = max(_compute_weighted_rms(residuals, weights), thresholds.min_std)
    relative_scale = standardized.scale / observed.root_mean_square
    column_order = entries.cols.argsort(kind="stable")
    csr, csc = build_csr_and_csc(entries, None, float)
    row_solver = _ShrunkFactorSolver(csr, entries.indices[0], slice(None), rank)
    column_solver = _ShrunkFactorSolver(csc, entries.cols, column_order, rank)

    while True:
        if not thresholds.is_final:
            noise_std *= _ROBUST_INITIAL_NOISE_FRACTION
        model = _orthogonalize_terms(model, rank, _ROBUST_MIN_SINGULAR_VALUE * noise_std)
        left = row_solver.refit(model.left, model.right, column_solver.entry_variances, weights, noise_std)
        right = column_solver.refit(model.right, left, row_solver.entry_variances, weights, noise_std)
        model = LowRank(left, right)

        previous_residuals = residuals
        residuals = compute_residual(entries, left, right)
        residual = max(_compute_weighted_rms(residuals, weights), thresholds.min_std)
        change = _compute_weighted_rms(residuals - previous_residuals, weights)
        stopping_measure = residual if residual > thresholds.min_std else 0.0
        if thresholds.is_final:
            stationarity = _ROBUST_STATIONARITY_WEIGHT * (change / residual) ** 2
            stopping_measure = min(stopping_measure, stationarity)

        parameter_fraction = (row_solver.parameter_count + column_solver.parameter_count) / observed.size
        dof_correction = 1 / sqrt(1 - min(parameter_fraction, _ROBUST_MAX_PARAMETER_FRACTION))
        thresholds.record_sweep(residuals, dof_correction, residual, change)
        weights = compute_robust_weights(residuals, thresholds.values)
        noise_std = max(dof_correction * _compute_weighted_rms(residuals, weights), thresholds.min_std)

        is_outlier = find_outliers(residuals, weights, thresholds.max_stds)
        low_rank = model.apply_scale(standardized.scale)
        yield Step(
            RobustLowRank.from_outlier_mask(low_rank, observed, is_outlier),
            residual=residual * relative_scale,
            change=change * relative_scale,
            stopping_measure=stopping_measure,
        )


def _compute_weighted_rms(values: Array, weights: Array) -> float:
    """Return the weighted root mean square of `values`. The total weight counts as at least 1."""
    return sqrt(np.einsum("i,i,i", weights, values, values) / max(weights.sum(), 1))


def _compute_robust_init(
    standardized: StandardizedEntries, deviations: Array, stds: Array, rank: int, rng: Generator
) -> LowRank:
    """Return the column medians plus a spectral estimate of the clipped `deviations` from them."""
    limits = _ROBUST_INIT_CLIP_STDS * stds
    clipped = standardized.observed.replace_values(deviations.clip(-limits, limits))
    csr, csc = build_csr_and_csc(clipped, None, np.float32)
    spectral = compute_spectral_factors(csr, csc, rank, rng).apply_scale(clipped.scale)
    left = np.column_stack([np.ones(clipped.shape[0]), spectral.left])
    right = np.column_stack([standardized.column_medians, spectral.right])
    return LowRank(left, right)


def _orthogonalize_terms(model: LowRank, rank: int, min_singular_value: float) -> LowRank:
    """Return the leading `rank` terms of the SVD of `model`, with balanced factors.

    Unlike Gram matrices, QR factorizations preserve terms that are 1e9 times smaller than an offset.
    """
    left_basis, left_triangle = np.linalg.qr(model.left)
    right_basis, right_triangle = np.linalg.qr(model.right)
    u, s, vt = np.linalg.svd(left_triangle @ right_triangle.T)
    roots = np.sqrt(s[:rank].clip(min_singular_value))
    return LowRank(left_basis @ (u[:, :rank] * roots), right_basis @ (vt[:rank].T * roots))


class _RobustThresholds:
    """The residual at which each entry has weight 1/2.

    Attributes
    ----------
    values : ndarray
        The threshold of each entry.
    max_stds : ndarray
        The spread of the data at each entry, which bounds the standard deviation of its residual.
    min_std : float
        The rounding error of a residual.
    is_final : bool
        False until the fit first stalls. Until then the thresholds are lower, so that a row with many
        outliers does not converge to a least-squares compromise.
    """

    def __init__(self, standardized: StandardizedEntries, deviations: Array) -> None:
        self._observed = standardized.observed
        row_stds, column_stds = self._estimate_axis_stds(deviations, MIN_MEDIAN_ENTRY_COUNT)
        self.max_stds = row_stds.clip(1) * column_stds.clip(1)
        self.min_std = ROUNDING_RESIDUAL * max(float(np.abs(standardized.column_medians).max()), 1.0)
        self.values = _ROBUST_INITIAL_THRESHOLD_STDS * self.max_stds
        self.is_final = False
        self._update_ratio = _ROBUST_THRESHOLD_UPDATE_RATIO
        self._min_residual = inf
        self._accumulated_change = 0.0

    def record_sweep(self, residuals: Array, dof_correction: float, residual: float, change: float) -> None:
        """Update the thresholds after a step of size `change`, which left the weighted `residual`.

        Medians that follow every step can cycle forever, so updates that make no progress become rarer.
        """
        self._accumulated_change += change
        if not self.is_final and change < _ROBUST_STALL_RATIO * residual:
            self.is_final = True
            self._min_residual = inf
        elif self._accumulated_change < self._update_ratio * residual:
            return
        elif residual < self._min_residual:
            self._min_residual = residual
        else:
            self._update_ratio *= _ROBUST_UPDATE_RATIO_GROWTH
        self.update_values(residuals, dof_correction)

    def update_values(self, residuals: Array, dof_correction: float) -> None:
        """Estimate the thresholds from `residuals`, which are too small by the factor `dof_correction`."""
        self._accumulated_change = 0.0
        magnitudes = np.abs(residuals)
        median = max(float(np.median(magnitudes)), self.min_std)
        overall_std = STD_PER_MEDIAN_DEVIATION * median
        # Outliers increase every median by about this factor.
        inlier_median = float(np.median(magnitudes[magnitudes <= OUTLIER_THRESHOLD_STDS * overall_std]))
        inflation = median / max(inlier_median, self.min_std)
        stds = np.maximum(*self._estimate_axis_stds(residuals, min_count=1)).clip(overall_std)
        stds = np.minimum(stds * (dof_correction / inflation), self.max_stds)
        self.values = (OUTLIER_THRESHOLD_STDS if self.is_final else _ROBUST_INITIAL_THRESHOLD_STDS) * stds

    def _estimate_axis_stds(self, residuals: Array, min_count: int) -> list[Array]:
        """Return the estimate of each entry's row and of its column, or 0 with under `min_count` entries."""
        all_counts = (np.diff(self._observed.indptr), self._observed.column_counts)
        axis_stds = []
        for groups, counts in zip(self._observed.indices, all_counts, strict=True):
            group_stds = estimate_group_stds(groups, counts, residuals)
            group_stds[counts < min_count] = 0
            axis_stds.append(group_stds.take(groups))
        return axis_stds


class _ShrunkFactorSolver:
    """The half sweep for one factor, whose rows have a Gaussian prior with an estimated mean and variances.

    `rows` has the entries of each row of the factor. `row_indices` is that row for each entry in row-major
    order, and `entry_order` permutes that order to the one of `rows`.

    Attributes
    ----------
    entry_variances : ndarray of shape (rank,)
        The posterior variance of each column of the factor, averaged over the entries.
    parameter_count : float
        The effective number of parameters in the factor.
    """

    def __init__(self, rows: CSRMatrix, row_indices: Array, entry_order: Array | slice, rank: int) -> None:
        self._rows = rows
        self._row_indices = row_indices
        self._entry_order = entry_order
        self._has_entries = np.diff(rows.indptr) > 0
        self._row_variances: Array | None = None
        self.entry_variances = np.zeros(rank)
        self.parameter_count = 0.0

    def refit(
        self, factor: Array, fixed_factor: Array, fixed_variances: Array, weights: Array, noise_std: float
    ) -> Array:
        """Return the posterior mean of `factor`, given `fixed_factor` and its posterior variances."""
        rank = factor.shape[1]
        noise_variance = noise_std**2
        row_weights = np.bincount(self._row_indices, weights, len(factor))[self._has_entries]
        fixed_mean_squares = np.mean(fixed_factor**2, axis=0) + fixed_variances
        if self._row_variances is None:
            self._row_variances = noise_variance / (max(row_weights.mean(), 1) * fixed_mean_squares)
        fitted_rows = factor[self._has_entries]
        prior_mean = fitted_rows.mean(axis=0)
        prior_ridges = noise_variance / (fitted_rows.var(axis=0) + self._row_variances)

        data_precisions = np.outer(row_weights, fixed_mean_squares)
        inverse_precisions = 1 / (data_precisions + prior_ridges)
        self._row_variances = noise_variance * inverse_precisions.mean(axis=0)
        self.entry_variances = noise_variance * (row_weights @ inverse_precisions) / max(row_weights.sum(), 1)
        self.parameter_count = float(np.vdot(data_precisions, inverse_precisions))

        # The uncertainty of the fixed factor adds a penalty that is centered at zero.
        ridges = prior_ridges + row_weights.mean() * fixed_variances
        center = prior_mean * (prior_ridges / ridges)
        rows = self._rows._replace(
            values=self._rows.values - (fixed_factor @ center).take(self._rows.cols),
            weights=weights.astype(np.float32)[self._entry_order],
        )
        centered_factor = pad_columns(factor - center, HALF_LANES, np.float64)
        padded_ridges = np.zeros(centered_factor.shape[1])
        padded_ridges[:rank] = np.minimum(ridges, MAX_ROW_RIDGE)
        problem = RowProblem(rank, padded_ridges, _ROBUST_RELAXATION, nonnegative=False)
        refit_rows(rows, centered_factor, pad_columns(fixed_factor, HALF_LANES, np.float64), problem)
        return centered_factor[:, :rank] + center
