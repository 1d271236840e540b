"""Alternating least squares for ratings, with biases (Koren, Bell and Volinsky, 2009)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from math import sqrt
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.factorization.balancing import balance_factors
from kernels.factorization.row_least_squares import MAX_ROW_RIDGE
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.matrix.model import LowRank
from kernels.recommender.model import Ratings, build_biased_factors, compute_mean_and_range
from kernels.recommender.row_gradient_step import RowStepResult, step_rows
from kernels.runtime.array_types import Array
from kernels.runtime.simd import allocate_aligned
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# The default bound on the stopping measure. Empirical.
_BIASED_ALS_DEFAULT_TOL = 1e-4

# The standard deviation of the initial item factor, relative to the root of that of the ratings. Empirical.
_BIASED_ALS_INITIAL_SCALE = 0.1

# With a given ridge penalty, the factors are balanced once in this many sweeps. Empirical.
_BIASED_ALS_BALANCING_INTERVAL = 3

# The initial and minimum estimates of the noise, relative to the standard deviation of the ratings, and the
# minimum fraction of the entries that are counted as residual degrees of freedom. Empirical.
_BIASED_ALS_INITIAL_NOISE = 0.5
_BIASED_ALS_MIN_NOISE = 1e-7
_BIASED_ALS_MIN_RESIDUAL_FRACTION = 0.2

# After this many sweeps the default penalties are frozen, so that the fit converges, unless the relative
# noise is below the given level. Empirical.
_BIASED_ALS_ADAPTIVE_SWEEPS = 60
_BIASED_ALS_LOW_NOISE = 0.05

# The default penalty of a weak term is the given fraction of the noise's spectral norm, and that of a strong
# term is half the prior gain times the penalty of its Gaussian prior. The biases are assumed to explain the
# inverse of the variance ratio of the ratings' variance. Empirical.
_BIASED_ALS_NOISE_NORM_FRACTION = 0.9
_BIASED_ALS_PRIOR_GAIN = 3.4
_BIASED_ALS_BIAS_VARIANCE_RATIO = 6

# The biases' fraction of the variance is at most the given multiple of its estimate from the user and item
# means, which has the given floor. Empirical: the limit is inactive on data with typical biases.
_BIASED_ALS_BIAS_FRACTION_MARGIN = 2
_BIASED_ALS_MIN_BIAS_FRACTION = 0.002

# Added to a row's entry count to prevent 0/0 for an empty row. It is negligible beside 1.
_BIASED_ALS_COUNT_SHIFT = 1e-9


def biased_als(
    data: ObservedLike, rank: int, *, ridge: float | None = None, **options: Unpack[SolverOptions]
) -> Completion[Ratings]:
    r"""Predict ratings as the sum of the mean, a user bias, an item bias and a product of factors.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Ratings :math:`M`, with users as rows. NaN marks a missing entry; see `observe` for the other formats.
    rank : int
        Number of latent factors, from 1 to ``min(m, n)``.
    ridge : float, optional
        Positive penalty :math:`\lambda`, for the ratings in their given units. By default, the factors and
        the biases have separate penalties that depend on the noise, as estimated by generalized
        cross-validation.
    **options
        ``tol`` (default 1e-4), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run has converged when the relative residual is below ``tol``,
        or the step of a sweep is below ``sqrt(tol)`` times the residual.

    Returns
    -------
    Completion
        Its ``model`` is a `Ratings`. Predictions are clipped to the range of the observed ratings.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    The estimate minimizes the objective of [1]_,

    .. math::
        \sum_{(i,j) \in \Omega} (M_{ij} - \mu - b_i - c_j - u_i^T v_j)^2
        + \lambda (\|U\|^2 + \|V\|^2 + \|b\|^2 + \|c\|^2),

    with one preconditioned, over-relaxed gradient step for each row in each sweep. `bayesian_ratings` is more
    accurate, but slower.

    ``rankfill export biased_als`` writes this method as one standalone file.

    References
    ----------
    .. [1] Y. Koren, R. Bell, C. Volinsky, "Matrix factorization techniques for recommender systems", Computer
       42(8), 2009.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> ratings = [[5, 4, 2, 1], [5, np.nan, 2, 1], [4, 4, np.nan, 1]]
    >>> rankfill.biased_als(ratings, rank=1, ridge=0.5).filled().round()
    array([[5., 4., 2., 1.],
           [5., 4., 2., 1.],
           [4., 4., 2., 1.]])
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    if ridge is not None:
        ridge = check_number("ridge", ridge, strict=True)
    method = partial(_iterate_biased_als, rank=rank, ridge=ridge)
    return iterate(method, observed, solver_name="biased_als", default_tol=_BIASED_ALS_DEFAULT_TOL, **options)


def _iterate_biased_als(
    observed: Observed, start: Ratings | None, rng: Generator, rank: int, ridge: float | None
) -> Iterator[Step[Ratings]]:
    """Yield the model after each sweep. Index `rank` of the factors and the ridges is for the bias."""
    mean, bounds = compute_mean_and_range(observed)
    centered_values = np.subtract(observed.values, mean, out=np.empty(observed.size, np.float32))
    centered = replace(observed, values=centered_values)
    by_user, by_item = build_csr_and_csc(centered, None, np.float32)
    user_counts = np.diff(by_user.indptr)
    item_counts = np.diff(by_item.indptr)
    rating_std = centered.norm / sqrt(observed.size)
    u, v = _initialize_biased_factors(centered, mean, rating_std, start, rank, rng)

    # The spectral norm of noise with unit variance on this pattern. Uneven entry counts increase it.
    noise_gain = sum(sqrt(counts @ counts / observed.size) for counts in (user_counts, item_counts))
    noise_std = _BIASED_ALS_INITIAL_NOISE * rating_std
    u_mean_squares = np.zeros(rank + 1)
    v_mean_squares = np.zeros(rank + 1)
    ridges = np.zeros(rank + 1)
    if ridge is None:
        bias_variance_ratio = _estimate_bias_variance_ratio(by_user, by_item, rating_std)
    else:
        ridges[:rank] = min(ridge / observed.scale, MAX_ROW_RIDGE)
        ridges[rank] = min(ridge, MAX_ROW_RIDGE)

    for sweep in count():
        is_adapting = sweep < _BIASED_ALS_ADAPTIVE_SWEEPS or noise_std < _BIASED_ALS_LOW_NOISE * rating_std
        if ridge is None and is_adapting:
            term_stds = np.sqrt(v_mean_squares * u_mean_squares)[:rank]
            ridges[:rank] = _compute_default_factor_ridges(term_stds, noise_std, noise_gain)
            ridges[rank] = bias_variance_ratio * (noise_std / rating_std) ** 2

        user_result = _step_rows_with_bias(by_user, u, v, ridges)
        item_result = _step_rows_with_bias(by_item, v, u, ridges)
        v_mean_squares[:] = user_result.mean_squares
        u_mean_squares[:] = item_result.mean_squares
        if ridge is None or sweep % _BIASED_ALS_BALANCING_INTERVAL == 0:
            balance_factors(u, v, rank)

        rmse = sqrt(item_result.squared_residual / observed.size)
        fitted_fraction = 0.0
        if ridge is None:
            fitted_fraction += (
                _estimate_degrees_of_freedom(user_counts, v_mean_squares, ridges) / observed.size
            )
            fitted_fraction += (
                _estimate_degrees_of_freedom(item_counts, u_mean_squares, ridges) / observed.size
            )
        noise_std = _estimate_rating_noise(rmse, fitted_fraction, rating_std)

        rms_step = sqrt(abs(user_result.squared_step + item_result.squared_step) / observed.size)
        stopping_measure = min(rmse / rating_std, (rms_step / rmse) ** 2) if rmse != 0 else 0.0
        inverse_rms_rating = sqrt(observed.size) / observed.norm
        yield Step(
            _build_ratings_model(u, v, mean, bounds, ridges, noise_std),
            residual=rmse * inverse_rms_rating,
            change=rms_step * inverse_rms_rating,
            stopping_measure=stopping_measure,
        )


def _initialize_biased_factors(
    centered: Observed, mean: float, rating_std: float, start: Ratings | None, rank: int, rng: Generator
) -> tuple[Array, Array]:
    """Return padded user and item factors, with `rank` latent columns, the bias and one workspace column."""
    user_count, item_count = centered.shape
    width = -(-(rank + 2) // HALF_LANES) * HALF_LANES
    u = allocate_aligned((user_count, width), np.float32)
    v = allocate_aligned((item_count, width), np.float32)
    if start is not None:
        latent = (
            LowRank(start.left[:, :-2], start.right[:, :-2]).balance_factors(rank).pad_with_noise(rank, rng)
        )
        u[:, :rank] = latent.left
        v[:, :rank] = latent.right
        u[:, rank] = start.left[:, -2] - mean
        v[:, rank] = start.right[:, -1]
    elif centered.values.any():  # For constant ratings, zero factors are the solution.
        factor_std = _BIASED_ALS_INITIAL_SCALE * sqrt(rating_std)
        v[:, :rank] = factor_std * rng.standard_normal((item_count, rank), np.float32)
    return u, v


def _step_rows_with_bias(rows: CSRMatrix, factor: Array, fixed_factor: Array, ridges: Array) -> RowStepResult:
    """Update the latent columns and the bias of `factor` in place."""
    bias_column = len(ridges) - 1
    workspace_column = bias_column + 1
    # `step_rows` does not change the workspace column. Each bias is paired with a 1 in the other factor, so
    # that the product of two rows includes both biases.
    factor[:, workspace_column] = 1
    fixed_factor[:, workspace_column] = fixed_factor[:, bias_column]
    fixed_factor[:, bias_column] = 1
    result = step_rows(rows, factor, fixed_factor, ridges)
    fixed_factor[:, bias_column] = fixed_factor[:, workspace_column]
    return result


def _compute_default_factor_ridges(term_stds: Array, noise_std: float, noise_gain: float) -> Array:
    """Return the penalty of each rank-one term, given the standard deviation of its entries.

    A strong term gets the penalty of a Gaussian prior of its own size, and a weak one nearly the spectral
    norm of the noise. The transition is smooth, because weak terms could not grow past a kink.
    """
    max_ridge = _BIASED_ALS_NOISE_NORM_FRACTION * noise_std * noise_gain
    strengths = max_ridge * term_stds / (_BIASED_ALS_PRIOR_GAIN * noise_std**2)
    return max_ridge / (np.hypot(1, strengths) + strengths)


def _estimate_bias_variance_ratio(by_user: CSRMatrix, by_item: CSRMatrix, rating_std: float) -> float:
    """Return the prior ratio of the variance of the centered ratings to that of a bias.

    It exceeds the default if the user and item means vary no more than they would without biases.
    """
    max_fraction = _BIASED_ALS_MIN_BIAS_FRACTION
    for rows in by_user, by_item:
        counts = np.diff(rows.indptr)
        is_nonempty = counts > 0
        sums = np.add.reduceat(rows.values, rows.indptr[:-1][is_nonempty]) / np.float64(rating_std)
        # Without biases, each row contributes 1 to this sum in expectation.
        explained = float(np.sum(sums**2 / counts[is_nonempty])) - (sums.size - 1)
        max_fraction = max(max_fraction, explained / counts.sum())
    return max(_BIASED_ALS_BIAS_VARIANCE_RATIO, 1 / (_BIASED_ALS_BIAS_FRACTION_MARGIN * max_fraction))


def _estimate_degrees_of_freedom(entry_counts: Array, mean_squares: Array, ridges: Array) -> float:
    """Estimate the total degrees of freedom of one factor's ridge regressions.

    `entry_counts` are those of its rows, and `mean_squares` those of the columns of the other factor.
    """
    unique_counts, multiplicities = np.unique(entry_counts, return_counts=True)
    curvatures = np.outer(unique_counts, mean_squares)
    row_dofs = (curvatures / (curvatures + ridges)).sum(axis=1)
    # A smooth minimum limits a row's degrees of freedom to its entry count.
    limited_dofs = row_dofs * unique_counts / np.hypot(row_dofs, unique_counts + _BIASED_ALS_COUNT_SHIFT)
    return float(multiplicities @ limited_dofs)


def _estimate_rating_noise(rmse: float, fitted_fraction: float, rating_std: float) -> float:
    """Return the generalized cross-validation error, given the degrees of freedom per entry."""
    noise_std = rmse / max(1 - fitted_fraction, _BIASED_ALS_MIN_RESIDUAL_FRACTION)
    return max(min(noise_std, rating_std), _BIASED_ALS_MIN_NOISE * rating_std)


def _build_ratings_model(
    u: Array, v: Array, mean: float, bounds: Array, ridges: Array, noise_std: float
) -> Ratings:
    """Return the model of the padded factors, with the Gaussian prior that is equivalent to `ridges`."""
    rank = len(ridges) - 1
    left, right = build_biased_factors(u[:, : rank + 1], v[:, : rank + 1], mean)
    prior_mean = np.r_[np.zeros(rank), mean, 1]
    prior_covariance_root = np.eye(rank + 1, rank + 2) * noise_std / np.sqrt(ridges[:, None])
    return Ratings(left, right, bounds, prior_mean, prior_covariance_root, noise_std)
