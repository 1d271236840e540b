"""Rank estimation by rank-one terms: Algorithm 1 of Liu, Liu, Huang and Su (2019)."""

from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from math import sqrt
from typing import Any, Unpack

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.fixed_rank_manifold import iterate_riemannian_cg
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.partial_svd import LowRankPlusSparse, SingularTriplets, compute_leading_triplets
from kernels.matrix.rank_continuation import append_terms, find_residual_terms
from kernels.matrix.rank_one_updates import run_rank_sweep
from kernels.matrix.standardization import standardize_columns
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, iterate_until_stalled, make_descent_step

# The tolerance τ₂ of the sweeps, and the default of max_iter. Empirical.
SWEEP_TOLERANCE = 1e-5
RANK_ESTIMATION_DEFAULT_MAX_ITER = 20_000
# With a given threshold: the default initial rank, and the number of additional basis vectors and of subspace
# iterations in the initial SVD. Empirical.
_RANK_ESTIMATION_INITIAL_RANK = 50
_RANK_ESTIMATION_OVERSAMPLING = 4
_RANK_ESTIMATION_INITIAL_PASSES = 8
# The default threshold, relative to the spectral norm of noise with the variance of the residual. Empirical.
_RANK_ESTIMATION_NOISE_FRACTION = 0.8

# A relative residual below this value contains no further term. Empirical.
_PILOT_NEGLIGIBLE_RESIDUAL = 1e-7
# A fit at one rank ends at a step below this fraction of the residual, or at the iteration limit. Empirical.
_PILOT_STALL_RATIO = 0.01
_PILOT_MAX_FIT_ITERATIONS = 300
# The fraction of the entries in the validation set, and the smallest usable size of that set. Empirical.
_PILOT_VALIDATION_FRACTION = 0.08
_PILOT_MIN_VALIDATION_SIZE = 20
# A higher rank is better if it reduces the validation error by this many standard errors. Empirical.
_PILOT_SIGNIFICANCE = 2
# A rank overfits if its squared validation error exceeds this multiple of the best one. The search ends after
# this many consecutive such ranks. Empirical.
_PILOT_OVERFITTING_RATIO = 1.06
_PILOT_MAX_OVERFITTING_COUNT = 2
# The number of candidate terms is the rank over the divisor, and at least the minimum. Empirical.
_PILOT_CANDIDATE_DIVISOR = 3
_PILOT_MIN_CANDIDATES = 2
# The number of subspace iterations for the candidate terms. Empirical.
_PILOT_PASSES = 12
# The signal-to-noise ratios required of the leading candidate, and of each further one. Empirical.
_PILOT_MIN_LEADING_SIGNAL_TO_NOISE = 1.06
_PILOT_MIN_FURTHER_SIGNAL_TO_NOISE = 1.1
# The exponent of the correction of those ratios for the dimensions that the fit has used. Empirical.
_PILOT_DIMENSION_EXPONENT = 0.25

# A generator that yields the iterates of a fit, and returns its result.
type _FitGenerator[Result] = abc.Generator[Step[LowRank], None, Result]


def estimate_rank(
    data: ObservedLike,
    *,
    threshold: float | None = None,
    penalty: float = 0.0,
    max_rank: int | None = None,
    **options: Unpack[SolverOptions],
) -> int:
    r"""Estimate the rank of a matrix with missing entries.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    threshold : float, optional
        The weight :math:`\sqrt{2 \alpha}` that a term must exceed, in the units of the data. If it is given,
        there is no pilot fit: the sweeps start from the SVD of the zero-filled data, as in [1]_.
    penalty : float, default 0
        The penalty :math:`\mu` on the weights of the terms, in the units of the data.
    max_rank : int, optional
        The largest rank to consider, by default ``min(m, n)``. With `threshold` it is the initial rank, by
        default ``min(m, n, 50)``.
    **options
        ``tol`` (default 1e-5, on the update of a sweep, measured as in `svp`), ``max_iter`` (default 20000),
        ``start``, ``seed``, ``callback`` and ``progress``; see `SolverOptions`.

    Returns
    -------
    int
        The estimated rank, which is at least 1.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    Algorithm 1 of [1]_ sweeps over rank-one terms with unit vectors to minimize

    .. math:: \mu \sum_{r \le k} |w_r| + \|A - \sum_{r \le k} w_r u_r v_r^T\|^2 / 2 + \alpha k,

    where :math:`A` is :math:`M` with the current estimate in its missing entries. The rank :math:`k`
    decreases until every weight :math:`w_r` is above :math:`\sqrt{2 \alpha}`.

    The paper gives no rule for :math:`\alpha` or for the initial :math:`k`, so a pilot fit determines both.
    It adds terms while they exceed the noise in the residual and do not increase the error on a validation
    set. The threshold is then the weight that such noise would reach.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `threshold` or `penalty` is given. The objective and ``history`` then refer
    to those columns.

    ``rankfill export estimate_rank`` writes this method as one standalone file.

    References
    ----------
    .. [1] J. Liu, H. Liu, K. Huang, L. Su, "Automatic rank estimation based Riemannian optimization matrix
       completion algorithm and application to image completion", J. Electron. Inf. Technol. 41(11), 2019,
       doi:10.11999/JEIT181076.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> rankfill.estimate_rank(data)
    2
    """
    result = _fit_rank_one_terms(data, threshold=threshold, penalty=penalty, max_rank=max_rank, **options)
    return result.model.rank


@standardize_columns(disabled_by=("threshold", "penalty"))
@reduce_offset(FREE_RANK_OFFSETS, disabled_by=("threshold",))
def _fit_rank_one_terms(
    data: ObservedLike,
    *,
    threshold: float | None,
    penalty: float,
    max_rank: int | None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    """Return the fit whose rank `estimate_rank` reports."""
    observed = observe_real(data, ndim=2)
    return iterate(
        make_rank_estimator(observed, threshold, penalty, max_rank),
        observed,
        solver_name="estimate_rank",
        default_tol=SWEEP_TOLERANCE,
        default_max_iter=RANK_ESTIMATION_DEFAULT_MAX_ITER,
        **options,
    )


def make_rank_estimator(
    observed: Observed, threshold: float | None, penalty: float, max_rank: int | None
) -> Callable[[Observed, Any, Generator], Iterator[Step[LowRank]]]:
    """Validate the arguments of `estimate_rank`, and return Algorithm 1 as a method for `iterate`."""
    if threshold is not None:
        threshold = check_number("threshold", threshold) / observed.scale
    mu = check_number("penalty", penalty) / observed.scale
    if max_rank is not None:
        max_rank = check_integer("max_rank", max_rank, 1, min(observed.shape))
    elif threshold is None:
        max_rank = min(observed.shape)
    else:
        max_rank = min(*observed.shape, _RANK_ESTIMATION_INITIAL_RANK)
    return partial(_iterate_rank_estimation, threshold=threshold, mu=mu, max_rank=max_rank)


def _iterate_rank_estimation(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    threshold: float | None,
    mu: float,
    max_rank: int,
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of the pilot fit if `threshold` is None, and then the sweeps of Algorithm 1."""
    if threshold is None:
        model = yield from _iterate_pilot_fit(observed, start, max_rank, rng)
    elif start is not None:
        model = start
    else:
        zero_filled = LowRankPlusSparse.from_sparse(observed, observed.values / observed.density)
        width = max_rank + _RANK_ESTIMATION_OVERSAMPLING
        triplets = compute_leading_triplets(zero_filled, width, _RANK_ESTIMATION_INITIAL_PASSES, rng)
        model = triplets.to_low_rank(max_rank)

    # The sweeps need at least one term, and unit columns in the right factor.
    model = SingularTriplets(*model.svd()).to_low_rank(max_rank)
    if model.rank == 0:
        model = LowRank.zeros(observed.shape).pad_with_zeros(1)
    residuals = compute_residual(observed, model.left, model.right)
    if threshold is None:
        threshold = _compute_noise_threshold(observed, residuals)
    alpha = threshold**2 / 2

    while True:
        previous_rank = model.rank
        previous_residuals = residuals
        left, right = run_rank_sweep(observed, model.left, model.right, residuals, mu, alpha)
        model = LowRank(left, right)
        residuals = compute_residual(observed, left, right)
        step = make_descent_step(model, observed, residuals, previous_residuals)
        if model.rank != previous_rank:
            step = replace(step, can_stop=False)
        yield step


def _compute_noise_threshold(observed: Observed, residuals: Array) -> float:
    """Return the weight that a term would reach by fitting noise of the size of `residuals`."""
    residual_norm = max(float(norm(residuals)), _PILOT_NEGLIGIBLE_RESIDUAL * observed.norm)
    noise_std = residual_norm / sqrt(observed.size)
    dimension_factor = sqrt(observed.shape[0]) + sqrt(observed.shape[1])
    return _RANK_ESTIMATION_NOISE_FRACTION * noise_std * dimension_factor / sqrt(observed.density)


def _iterate_pilot_fit(
    observed: Observed, start: LowRank | None, max_rank: int, rng: Generator
) -> _FitGenerator[LowRank]:
    """Fit the lowest rank whose residual is only noise or, if that overfits, the best validated rank."""
    model = LowRank.zeros(observed.shape) if start is None else start.balance_factors(max_rank)
    is_validation = rng.random(observed.size) < _PILOT_VALIDATION_FRACTION
    if _PILOT_MIN_VALIDATION_SIZE <= is_validation.sum() < observed.size:
        training = observed.select_entries(~is_validation)
        validation = observed.select_entries(is_validation)
        model, max_rank = yield from _iterate_validated_ranks(training, validation, model, max_rank, rng)

    # On all entries, add terms until the residual is only noise.
    if model.rank > 0:
        model = yield from _iterate_fixed_rank_fit(observed, model, rng)
    while higher_rank_model := _append_significant_terms(observed, model, max_rank, rng):
        model = yield from _iterate_fixed_rank_fit(observed, higher_rank_model, rng)

    # Remove terms for as long as the residual remains only noise.
    while model.rank > 1:
        truncated_model = model.balance_factors(model.rank - 1)
        lower_rank_model = yield from _iterate_fixed_rank_fit(observed, truncated_model, rng)
        if _append_significant_terms(observed, lower_rank_model, max_rank, rng) is not None:
            break
        model = lower_rank_model
    return model


def _iterate_validated_ranks(
    training: Observed, validation: Observed, model: LowRank, max_rank: int, rng: Generator
) -> _FitGenerator[tuple[LowRank, int]]:
    """Increase the rank on `training`. Return a fit, and `max_rank` reduced to its rank if more overfits."""
    best_model = model
    best_squared_errors = compute_residual(validation, model.left, model.right) ** 2
    overfitting_count = 0
    while overfitting_count < _PILOT_MAX_OVERFITTING_COUNT:
        higher_rank_model = _append_significant_terms(training, model, max_rank, rng)
        if higher_rank_model is None:
            break
        model = yield from _iterate_fixed_rank_fit(training, higher_rank_model, rng)
        squared_errors = compute_residual(validation, model.left, model.right) ** 2
        improvements = best_squared_errors - squared_errors
        min_improvement = _PILOT_SIGNIFICANCE * improvements.std() / sqrt(improvements.size)
        if best_model.rank == 0 or improvements.mean() > min_improvement:
            best_model = model
            best_squared_errors = squared_errors
        if squared_errors.sum() > _PILOT_OVERFITTING_RATIO * best_squared_errors.sum():
            overfitting_count += 1
        else:
            overfitting_count = 0
    if overfitting_count > 0:
        # The further terms are significant, but there are too few entries to estimate them.
        return best_model, best_model.rank
    return model, max_rank


def _iterate_fixed_rank_fit(observed: Observed, start: LowRank, rng: Generator) -> _FitGenerator[LowRank]:
    """Yield Riemannian conjugate gradient iterates from `start` until they stall, and return the last one."""
    steps = iterate_riemannian_cg(observed, start, rng)
    steps = iterate_until_stalled(steps, _PILOT_STALL_RATIO, _PILOT_NEGLIGIBLE_RESIDUAL)
    for step in islice(steps, _PILOT_MAX_FIT_ITERATIONS):
        yield replace(step, can_stop=False)
    return step.model


def _append_significant_terms(
    observed: Observed, model: LowRank, max_rank: int, rng: Generator
) -> LowRank | None:
    """Return `model` with further terms, or None if it has `max_rank` or its residual is only noise.

    A model of rank 0 always gets a term.
    """
    rank = model.rank
    residuals = compute_residual(observed, model.left, model.right)
    if rank > 0 and (rank == max_rank or norm(residuals) <= _PILOT_NEGLIGIBLE_RESIDUAL * observed.norm):
        return None
    candidate_count = min(max(rank // _PILOT_CANDIDATE_DIVISOR, _PILOT_MIN_CANDIDATES), max_rank - rank)
    terms, signal_to_noise = find_residual_terms(observed, residuals, candidate_count, _PILOT_PASSES, rng)

    # The residual of a fit is confined to fewer dimensions, which inflates its singular values.
    row_count, column_count = observed.shape
    free_fraction = (row_count - rank) * (column_count - rank) / (row_count * column_count)
    signal_to_noise *= free_fraction**_PILOT_DIMENSION_EXPONENT
    if rank > 0 and signal_to_noise[0] < _PILOT_MIN_LEADING_SIGNAL_TO_NOISE:
        return None

    # The sampling noise of a large term inflates the others, so add only those of comparable size.
    threshold = max(_PILOT_MIN_FURTHER_SIGNAL_TO_NOISE, (1 + signal_to_noise[0]) / 2)
    count = 1 + int(np.sum(signal_to_noise[1:] > threshold))
    return append_terms(observed, model, residuals, terms, count)
