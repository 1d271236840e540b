"""Robust PCA by principal component pursuit with missing entries (Candès, Li, Ma and Wright, 2011)."""

from collections import abc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Unpack

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.factorization.robust_restarts import remove_sparse_term
from kernels.factorization.robust_sweeps import iterate_robust_sweeps
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import LowRankPlusSparse
from kernels.matrix.robust_model import RobustLowRank
from kernels.matrix.robust_statistics import (
    MIN_OUTLIER_RESIDUAL,
    STD_PER_MEDIAN_DEVIATION,
    standardize_entries,
)
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.spectral.thresholding import Shrinkage

# A stage yields steps, and returns its last low-rank estimate.
type _PursuitStage = abc.Generator[Step[RobustLowRank], None, LowRank]

# The default of tol with plain=True. Empirical.
_PCP_PLAIN_DEFAULT_TOL = 1e-6
# The default of tol for the refit, which is that of robust_als.
_PCP_REFIT_DEFAULT_TOL = 1e-8
# The error allowed in a shrinkage, relative to the norm of the previous update. Empirical.
_PCP_SHRINKAGE_ACCURACY = 0.3
# The inverse step size 1 / t: its initial value relative to the sampling density, its smallest ratio to the
# previous value, and its safety factor over the observed fraction of an update. Empirical.
_PCP_INITIAL_INVERSE_STEP_FACTOR = 3
_PCP_INVERSE_STEP_DECAY = 0.9
_PCP_INVERSE_STEP_MARGIN = 1.5
# With plain=True, mu changes by the factor if one relative residual exceeds the ratio times the other.
# Empirical.
_PCP_MU_FACTOR = 1.2
_PCP_MAX_RESIDUAL_RATIO = 3
# The estimated noise level decreases by at most this factor in an iteration. Empirical.
_PCP_NOISE_DECAY = 0.5
# The pursuit ends when an update is below the stall ratio times the noise level, when that level is below the
# minimum times the spread of the data, or after the maximum number of iterations. Empirical.
_PCP_STALL_RATIO = 0.03
_PCP_MIN_NOISE_STD = 0.4
_PCP_MAX_PURSUIT_ITERATIONS = 50
# A refit has stalled when its step is below this fraction of its residual. Empirical.
_PCP_REFIT_STALL_RATIO = 0.005
# The refit removes a term whose norm is below this fraction of the spectral norm of the noise. Empirical.
_PCP_MIN_TERM_NORM = 0.1
# A term of high leverage must reduce the squared residual by this many noise variances for each of its
# parameters. Empirical.
_PCP_MIN_TERM_GAIN = 3


def robust_pca(
    data: ObservedLike,
    *,
    sparse_weight: float | None = None,
    plain: bool = False,
    **options: Unpack[SolverOptions],
) -> Completion[RobustLowRank]:
    r"""Decompose an incomplete matrix into a part of unknown low rank and sparse outliers.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    sparse_weight : float, optional
        Positive weight :math:`\lambda` of the sparse part. The default is :math:`1 / \sqrt{p \max(m, n)}`,
        where :math:`p` is the observed fraction [1]_.
    plain : bool, default False
        If True, return the optimum of the convex problem of [1]_, which has no noise term. On noisy data its
        rank is high, and many entries are in its sparse part.
    **options
        ``tol``, ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and ``progress``; see
        `SolverOptions`. ``tol`` is that of `robust_als`. With ``plain=True`` it bounds the relative primal
        and dual residuals, and its default is 1e-6.

    Returns
    -------
    Completion
        Its ``model`` is a `RobustLowRank`, whose rank the solver determines. ``to_dense`` and ``predict``
        give the low-rank part, and ``model.sparse`` the sparse part. ``filled`` keeps every observed value.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    See Also
    --------
    robust_als : The faster method for a known rank.

    Notes
    -----
    Principal component pursuit [1]_ minimizes :math:`\|L\|_* + \lambda \|S\|_1` subject to
    :math:`P_\Omega(L + S) = P_\Omega(M)`. The solver is the linearized alternating direction method of
    multipliers, with partial SVDs.

    Unless `plain` is True, there are three changes. The column means of :math:`L` are not penalized. The
    constraint becomes the penalty :math:`\|P_\Omega(M - L - S)\|^2 / 2 \tau` of [2]_, where :math:`\tau` is
    the spectral norm of the noise, estimated from the median residual. Finally, the sweeps of `robust_als`
    start from an approximate solution and its rank, and remove the bias that both norms cause. The pursuit
    is repeated on the residuals of that fit, until it adds no term. A term that is concentrated in one row or
    column is removed if a refit without it has about the same residual.

    ``rankfill export robust_pca`` writes this method as one standalone file.

    References
    ----------
    .. [1] E. Candès, X. Li, Y. Ma, J. Wright, "Robust principal component analysis?", Journal of the ACM
       58(3), 2011, arXiv:0912.3599.
    .. [2] Z. Zhou, X. Li, J. Wright, E. Candès, Y. Ma, "Stable principal component pursuit", ISIT 2010,
       arXiv:1001.2363.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> data[4, 5] = -9999
    >>> result = rankfill.robust_pca(data)
    >>> result.model.rank, result.model.sparse.nnz
    (2, 1)
    >>> np.allclose(result.to_dense(), truth, atol=1e-4)
    True
    """
    observed = observe_real(data, ndim=2)
    if sparse_weight is None:
        sparse_weight = 1 / sqrt(observed.density * max(observed.shape))
    elif check_number("sparse_weight", sparse_weight) == 0:
        raise ValueError("sparse_weight must be positive, got 0.")
    method = partial(_iterate_plain_pcp if plain else _iterate_refitted_pcp, sparse_weight=sparse_weight)
    default_tol = _PCP_PLAIN_DEFAULT_TOL if plain else _PCP_REFIT_DEFAULT_TOL
    return iterate(method, observed, solver_name="robust_pca", default_tol=default_tol, **options)


def _iterate_plain_pcp(
    observed: Observed, start: LowRank | None, rng: Generator, sparse_weight: float
) -> Iterator[Step[RobustLowRank]]:
    """Yield the iterates of the problem with an equality constraint, with residual balancing for mu."""
    standardized = standardize_entries(observed)
    entries = standardized.observed
    initial_model = LowRank.zeros(observed.shape) if start is None else LowRank(start.left, start.right)
    state = _PursuitState(entries, initial_model.apply_scale(1 / standardized.scale), rng, sparse_weight)
    typical_magnitude = max(float(np.median(np.abs(entries.values))), 1.0)
    mu = 1 / (typical_magnitude * observed.noise_spectral_norm)
    while True:
        state.run_iteration(mu, tau=0.0)
        is_outlier = state.is_clipped & (np.abs(state.residuals) > MIN_OUTLIER_RESIDUAL)
        model = RobustLowRank.from_outlier_mask(
            state.model.apply_scale(standardized.scale), observed, is_outlier
        )
        primal_residual = state.constraint_rms
        dual_residual = state.dual_residual
        yield Step(
            model,
            residual=primal_residual * standardized.scale * sqrt(observed.size) / observed.norm,
            change=state.change_rms,
            stopping_measure=max(primal_residual, dual_residual),
        )
        if primal_residual > _PCP_MAX_RESIDUAL_RATIO * dual_residual:
            mu *= _PCP_MU_FACTOR
        elif dual_residual > _PCP_MAX_RESIDUAL_RATIO * primal_residual:
            mu /= _PCP_MU_FACTOR


def _iterate_refitted_pcp(
    observed: Observed, start: LowRank | None, rng: Generator, sparse_weight: float
) -> Iterator[Step[RobustLowRank]]:
    """Alternate a pursuit on the residuals with a refit, until the rank no longer increases."""
    model = LowRank.zeros(observed.shape) if start is None else start
    has_rank_increased = True
    while has_rank_increased:
        previous_rank = model.rank
        extended_model = yield from _iterate_stable_pcp(observed, model, rng, sparse_weight)
        if extended_model.rank == previous_rank:
            break
        model = yield from _iterate_pruning_refit(observed, extended_model, rng)
        model = yield from _iterate_removal_trials(observed, model, rng)
        has_rank_increased = model.rank > previous_rank
    yield from iterate_robust_sweeps(observed, model, rng, min(model.rank, *observed.shape))


def _iterate_stable_pcp(
    observed: Observed, base_model: LowRank, rng: Generator, sparse_weight: float
) -> _PursuitStage:
    """Yield `base_model` plus the iterates of the problem with a noise term, for the residuals of that model.

    If `base_model` has rank 0, the column means are free. Return the last model.
    """
    residuals = compute_residual(observed, base_model.left, base_model.right)
    standardized = standardize_entries(replace(observed, values=residuals))
    entries = standardized.observed
    has_free_means = base_model.rank == 0
    if has_free_means:
        # The medians are subtracted first, so that a large offset causes no cancellation in later steps.
        entries = replace(entries, values=entries.values - standardized.column_medians[entries.cols])
    state = _PursuitState(entries, LowRank.zeros(observed.shape), rng, sparse_weight, has_free_means)
    noise_std = 1.0
    for _ in range(_PCP_MAX_PURSUIT_ITERATIONS):
        tau = noise_std * observed.noise_spectral_norm
        state.run_iteration(1 / tau, tau)
        median_residual = float(np.median(np.abs(state.residuals)))
        noise_std = max(STD_PER_MEDIAN_DEVIATION * median_residual, _PCP_NOISE_DECAY * noise_std)
        update = state.model
        if has_free_means:
            update = _add_constant_rows(update, state.column_means + standardized.column_medians)
        update = update.apply_scale(standardized.scale)
        model = LowRank(
            np.hstack([base_model.left, update.left]), np.hstack([base_model.right, update.right])
        )
        relative_scale = standardized.scale * sqrt(observed.size) / observed.norm
        yield Step(
            RobustLowRank.from_outlier_mask(model, observed, state.is_clipped),
            residual=noise_std * relative_scale,
            change=state.change_rms * relative_scale,
            can_stop=False,
        )
        if state.change_rms < _PCP_STALL_RATIO * noise_std or noise_std < _PCP_MIN_NOISE_STD:
            break
    return model


def _iterate_removal_trials(observed: Observed, model: LowRank, rng: Generator) -> _PursuitStage:
    """Yield refits without the term of the highest leverage, while it explains no more than noise would.

    Such a term fits the outliers of a few rows or columns. Return the last accepted model.
    """
    while (reduced := remove_sparse_term(model, observed, require_sparse=False)).rank < model.rank:
        trial = yield from _iterate_pruning_refit(observed, reduced, rng)
        term_size = sum(observed.shape) - model.rank
        spare_count = max(observed.size - model.rank * term_size, 1)
        max_ratio = sqrt(1 + _PCP_MIN_TERM_GAIN * term_size / spare_count)
        if _compute_median_residual(observed, trial) > max_ratio * _compute_median_residual(observed, model):
            break
        model = trial
    return model


def _compute_median_residual(observed: Observed, model: LowRank) -> float:
    """Return the median magnitude of the residuals of `model`."""
    return float(np.median(np.abs(compute_residual(observed, model.left, model.right))))


def _iterate_pruning_refit(observed: Observed, model: LowRank, rng: Generator) -> _PursuitStage:
    """Yield robust sweeps from `model` until they stall, and remove spurious terms. Return the last model."""
    steps = iterate_robust_sweeps(observed, model, rng, min(model.rank, *observed.shape))
    while True:
        step = next(steps)
        model = remove_sparse_term(step.model, observed)
        rank = min(model.rank, _count_significant_terms(step, observed))
        is_reduced = rank < step.model.rank
        # An exact fit ends the run here. A stalled one may lack terms.
        has_stalled = step.change <= _PCP_REFIT_STALL_RATIO * step.residual
        yield replace(step, can_stop=not (is_reduced or has_stalled))
        if is_reduced:
            steps = iterate_robust_sweeps(observed, model, rng, rank)
        elif has_stalled:
            return model


def _count_significant_terms(step: Step[RobustLowRank], observed: Observed) -> int:
    """Return the number of terms of ``step.model`` that are not far below the noise, and at least 1."""
    term_norms = norm(step.model.left, axis=0) * norm(step.model.right, axis=0)
    noise_std = step.residual * observed.root_mean_square
    noise_norm = noise_std * observed.noise_spectral_norm / observed.density
    return max(int(np.count_nonzero(term_norms > _PCP_MIN_TERM_NORM * noise_norm)), 1)


def _add_constant_rows(model: LowRank, row: Array) -> LowRank:
    """Return `model` with `row` added to each of its rows, as one more term."""
    return LowRank(
        np.column_stack([model.left, np.ones(len(model.left))]), np.column_stack([model.right, row])
    )


class _PursuitState:
    """The primal and dual variables of principal component pursuit.

    The sparse part is implicit: it is nonzero where the multiplier is clipped at `sparse_weight`. The
    magnitude of an outlier therefore has no effect on the iterates.

    Attributes
    ----------
    model : LowRank
        The low-rank part, without `column_means`.
    column_means : ndarray
        The unpenalized term of each column. It is zero unless `has_free_means` is True.
    residuals : ndarray
        The observed values minus the low-rank part.
    is_clipped : ndarray of bool
        The support of the sparse part.
    constraint_rms, change_rms : float
        The root mean squares on Ω of the constraint's residual, and of the last update.
    dual_residual : float
        The norm of the dual residual, relative to that of the multiplier.
    """

    def __init__(
        self,
        observed: Observed,
        start: LowRank,
        rng: Generator,
        sparse_weight: float,
        has_free_means: bool = False,
    ) -> None:
        self._observed = observed
        self._sparse_weight = sparse_weight
        self._has_free_means = has_free_means
        self._shrink = Shrinkage(start, rng)
        self._multiplier = np.zeros(observed.size)
        self._inverse_step_size = min(_PCP_INITIAL_INVERSE_STEP_FACTOR * observed.density, 1.0)
        self._update_norm = sqrt(observed.size)
        self.model = start
        self.column_means = np.zeros(observed.shape[1])
        self.residuals = compute_residual(observed, start.left, start.right)

    def run_iteration(self, mu: float, tau: float) -> None:
        """Update the multiplier and then the low-rank part, with penalty `mu` and noise term `tau`."""
        observed = self._observed
        unclipped = (self._multiplier + mu * self.residuals) / (1 + mu * tau)
        self.is_clipped = np.abs(unclipped) > self._sparse_weight
        multiplier = unclipped.clip(-self._sparse_weight, self._sparse_weight)
        multiplier_change = multiplier - self._multiplier
        self._multiplier = multiplier
        self.constraint_rms = float(norm(multiplier_change)) / (mu * sqrt(observed.size))

        self._update_low_rank(multiplier + multiplier_change, step_size=1 / (mu * self._inverse_step_size))
        previous_residuals = self.residuals
        self.residuals = compute_residual(observed, self.model.left, self.model.right)
        self.residuals -= self.column_means.take(observed.cols)
        observed_change = float(norm(self.residuals - previous_residuals))
        self.change_rms = observed_change / sqrt(observed.size)
        multiplier_norm = max(float(norm(multiplier)), FLOAT64_MIN_DENOMINATOR)
        self.dual_residual = mu * self._inverse_step_size * self._update_norm / multiplier_norm

        # The step size t is stable if 1 / t exceeds the fraction of the squared update that lies on Ω.
        if self._update_norm > 0:
            stable_value = _PCP_INVERSE_STEP_MARGIN * min(observed_change / self._update_norm, 1.0) ** 2
            self._inverse_step_size = min(
                max(_PCP_INVERSE_STEP_DECAY * self._inverse_step_size, stable_value), 1.0
            )

    def _update_low_rank(self, direction: Array, step_size: float) -> None:
        """Take a proximal step of the nuclear norm, along the sparse matrix with the entries `direction`."""
        observed = self._observed
        row_count, column_count = observed.shape
        previous_model = self.model
        entries = step_size * direction
        low_rank = previous_model
        mean_step = np.zeros(column_count)
        if self._has_free_means:
            mean_step = np.bincount(observed.cols, entries, column_count) / row_count
            mean_step += previous_model.right @ previous_model.left.mean(axis=0)
            low_rank = _add_constant_rows(previous_model, -mean_step)
        tolerance = _PCP_SHRINKAGE_ACCURACY * self._update_norm
        self.model = self._shrink(
            LowRankPlusSparse(low_rank, observed, entries), step_size, tolerance=tolerance
        )
        self.column_means += mean_step
        distance = self.model.compute_distance(previous_model)
        self._update_norm = sqrt(distance**2 + row_count * float(mean_step @ mean_step))
