"""Bayesian matrix factorization (Salakhutdinov and Mnih, 2008), with priors that depend on the pattern."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import NamedTuple, Unpack

import numpy as np
from numpy.linalg import cholesky, inv
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc, partition_rows
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.linalg.row_accumulation import HALF_LANES, get_gram_shape
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.fold_in import compute_covariance_root
from kernels.matrix.partial_svd import LowRankPlusSparse, compute_leading_triplets
from kernels.recommender.gibbs_sampling import sample_posterior_rows
from kernels.recommender.model import SampledRatings, build_biased_factors, compute_mean_and_range
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks
from kernels.runtime.simd import allocate_aligned, pad_columns
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# The largest accepted rank. The cost of an entry grows with the square of the rank.
_GIBBS_MAX_RANK = 200

# The number of windows in which samples are averaged, and the number of samples per burn-in sweep. Empirical.
_SAMPLE_WINDOW_COUNT = 8
_GIBBS_SAMPLES_PER_BURN_IN_SWEEP = 5

# The initial state of the chain, for standardized ratings: the standard deviations of the factors and of the
# noise, and the relative precision of the feature coefficients. Empirical.
_GIBBS_INITIAL_FACTOR_STD = 0.1
_GIBBS_INITIAL_NOISE_STD = 0.7
_GIBBS_INITIAL_COEFFICIENT_PRECISION = 0.3

# The penalties of the ridge sweeps that precede sampling, relative to the spectral norm of noise with unit
# variance. Empirical.
_GIBBS_WARM_UP_RIDGES = np.geomspace(0.7, 0.3, 15)

# Hyperparameters: the inverse scale of the Wishart prior, and the variance per entry that the prior adds to
# the squared residuals. Empirical.
_GIBBS_WISHART_INVERSE_SCALE = 0.1
_GIBBS_PRIOR_NOISE_VARIANCE = 1e-4

# The relative diagonal shift that keeps a scatter matrix of float32 sums positive definite. Empirical.
_GIBBS_SCATTER_SHIFT = 1e-5

# The fixed cost of a row, in entries per column, for partitioning rows among threads. Empirical.
_GIBBS_ROW_COST = 3

# The pattern features have one block of singular vectors for each multiple of the given number of entries per
# user and item, within the given limits. Their memory is thus proportional to the entry count. Empirical.
_PATTERN_FEATURE_BLOCK_SIZE = 32
_PATTERN_ENTRIES_PER_FEATURE_BLOCK = 8
_PATTERN_MIN_FEATURE_COUNT = 4
_PATTERN_MAX_FEATURE_COUNT = 96

# The iteration count of the pattern's partial SVD, and the divisor of the logarithmic count. Empirical.
_PATTERN_SVD_ITERATIONS = 6
_PATTERN_LOG_COUNT_DIVISOR = 4


def bayesian_ratings(
    data: ObservedLike, rank: int = 15, *, samples: int = 200, **options: Unpack[SolverOptions]
) -> Completion[SampledRatings]:
    r"""Predict ratings and their uncertainty by Gibbs sampling, with no hyperparameter to tune.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Ratings, with users as rows. NaN marks a missing entry; see `observe` for the other formats.
    rank : int, default 15
        Maximum number of latent factors, from 1 to 200. The priors shrink unsupported factors to zero.
    samples : int, default 200
        Number of sweeps that are averaged, at least 8. A fifth as many burn-in sweeps precede them.
    **options
        ``max_iter`` (default ``2 * samples``), ``start``, ``seed``, ``callback`` and ``progress``; see
        `SolverOptions`. The run has converged when it has all its samples, so ``tol`` has no effect.

    Returns
    -------
    Completion
        Its ``model`` is a `SampledRatings`. Its ``std`` includes the rating noise.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before all samples are drawn.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    A rating is the sum of the mean, a user bias, an item bias, a product of factors and Gaussian noise. As in
    [1]_, the covariances of the priors are sampled too. As in [2]_, the mean of a prior is linear in side
    information: here the leading singular vectors of the observed pattern, and the logarithm of the number of
    ratings.

    The samples are averaged in 8 windows, and the last draw of each is kept for ``std``. The model thus holds
    about ``16 * (rank + 2)`` numbers for each user and item, for any number of samples.

    ``rankfill export bayesian_ratings`` writes this method as one standalone file.

    References
    ----------
    .. [1] R. Salakhutdinov, A. Mnih, "Bayesian probabilistic matrix factorization using Markov chain Monte
       Carlo", ICML 2008.
    .. [2] J. Simm et al., "Macau: scalable Bayesian multi-relational factorization with side information
       using MCMC", 2015, arXiv:1509.04610.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> ratings = np.tile([1.0, 2.0, 3.0, 4.0, 5.0], (20, 2))
    >>> ratings[0, 3] = np.nan
    >>> fit = rankfill.bayesian_ratings(ratings, rank=2, samples=40)
    >>> round(float(fit.predict(0, 3)))
    4
    >>> bool(fit.std(0, 3) < 0.5)
    True
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, _GIBBS_MAX_RANK)
    samples = check_integer("samples", samples, _SAMPLE_WINDOW_COUNT)
    method = partial(_iterate_bayesian_ratings, rank=rank, sample_count=samples)
    return iterate(method, observed, solver_name="bayesian_ratings", default_max_iter=2 * samples, **options)


def _iterate_bayesian_ratings(
    observed: Observed, start: SampledRatings | None, rng: Generator, rank: int, sample_count: int
) -> Iterator[Step[SampledRatings]]:
    """Yield after each Gibbs sweep on the standardized ratings. The model changes once per window."""
    mean, bounds = compute_mean_and_range(observed)
    rating_std = float(observed.values.std(dtype=float))
    scale = rating_std if rating_std != 0 else 1.0
    standardized = replace(observed, values=(observed.values - mean) / scale)
    user_factor, item_factor = _initialize_gibbs_factors(observed, start, rank, mean, rating_std, rng)
    by_user, by_item = build_csr_and_csc(standardized, None, np.float32)
    users = _FactorSampler(by_user, observed.shape[1], user_factor, rng)
    items = _FactorSampler(by_item, observed.shape[0], item_factor, rng)
    if start is None:
        # The priors would concentrate around small initial factors, and delay the fit by hundreds of sweeps.
        for ridge in _GIBBS_WARM_UP_RIDGES * observed.noise_spectral_norm:
            users.fit_ridge(items.draw, ridge)
            items.fit_ridge(users.draw, ridge)

    average_windows = partial(_average_windows, rank=rank, mean=mean, rating_std=rating_std, bounds=bounds)
    noise_std = _GIBBS_INITIAL_NOISE_STD
    model = average_windows([_SampleWindow(users.draw, items.draw, users.draw, items.draw, noise_std)])
    relative_scale = rating_std * sqrt(observed.size) / observed.norm
    windows: list[_SampleWindow] = []
    for window_length in _compute_window_lengths(sample_count):
        user_sum = np.zeros(users.draw.shape)
        item_sum = np.zeros(items.draw.shape)
        for sweep in range(window_length):
            users.draw_sample(items.draw, noise_std)
            user_sum += users.means
            items.draw_sample(users.draw, noise_std)
            item_sum += items.means
            previous_noise_std = noise_std
            noise_std = _draw_noise_std(
                standardized, users.draw[:, : rank + 1], items.draw[:, : rank + 1], rng
            )
            if sweep == window_length - 1:
                user_mean = user_sum / window_length
                item_mean = item_sum / window_length
                windows.append(_SampleWindow(user_mean, item_mean, users.draw, items.draw, noise_std))
                # The first window is the burn-in, which is used only until there is another.
                model = average_windows(windows[1:] if len(windows) > 1 else windows)
            yield Step(
                model,
                residual=noise_std * relative_scale,
                change=abs(noise_std - previous_noise_std) * relative_scale,
                is_finished=len(windows) > _SAMPLE_WINDOW_COUNT,
            )


def _initialize_gibbs_factors(
    observed: Observed,
    start: SampledRatings | None,
    rank: int,
    mean: float,
    rating_std: float,
    rng: Generator,
) -> tuple[Array, Array]:
    """Return standardized user and item factors with the bias last: random, or the last draw of `start`."""
    user_count, item_count = observed.shape
    user_factor = _GIBBS_INITIAL_FACTOR_STD * rng.standard_normal((user_count, rank + 1))
    item_factor = _GIBBS_INITIAL_FACTOR_STD * rng.standard_normal((item_count, rank + 1))
    if start is not None and rating_std != 0:
        scaled_start = start.apply_scale(1 / rating_std)
        user_draw = scaled_start.left_draws[-1]
        item_draw = scaled_start.right_draws[-1]
        common_rank = min(rank, user_draw.shape[1] - 2)
        user_factor[:, :common_rank] = user_draw[:, :common_rank]
        item_factor[:, :common_rank] = item_draw[:, :common_rank]
        user_factor[:, -1] = user_draw[:, -2] - mean / rating_std
        item_factor[:, -1] = item_draw[:, -1]
    return user_factor, item_factor


def _compute_window_lengths(sample_count: int) -> list[int]:
    """Return the numbers of sweeps in the burn-in and in each window."""
    burn_in_length = sample_count // _GIBBS_SAMPLES_PER_BURN_IN_SWEEP + 1
    window_bounds = np.linspace(0, sample_count, _SAMPLE_WINDOW_COUNT + 1).astype(int)
    return [burn_in_length, *np.diff(window_bounds).tolist()]


def _draw_noise_std(standardized: Observed, user_factor: Array, item_factor: Array, rng: Generator) -> float:
    """Draw the standard deviation of the noise, whose variance has a scaled inverse chi-squared posterior."""
    residuals = compute_residual(standardized, *build_biased_factors(user_factor, item_factor, 0))
    sum_of_squares = residuals @ residuals + _GIBBS_PRIOR_NOISE_VARIANCE * standardized.size
    return sqrt(sum_of_squares / rng.chisquare(standardized.size + 1))


def _compute_pattern_features(rows: CSRMatrix, column_count: int, rng: Generator) -> Array:
    """Return each row's features: singular vectors of the pattern, its logarithmic entry count, and 1."""
    entry_counts = np.diff(rows.indptr)
    pattern = Observed.from_csr(
        shape=(entry_counts.size, column_count),
        indptr=rows.indptr,
        trailing_indices=(rows.cols,),
        values=np.repeat(entry_counts.clip(1) ** -0.5, entry_counts),  # Each row has unit norm.
    )
    block_count = pattern.size // (_PATTERN_ENTRIES_PER_FEATURE_BLOCK * sum(pattern.shape))
    feature_count = int(
        np.clip(
            block_count * _PATTERN_FEATURE_BLOCK_SIZE, _PATTERN_MIN_FEATURE_COUNT, _PATTERN_MAX_FEATURE_COUNT
        )
    )
    operator = LowRankPlusSparse.from_sparse(pattern, pattern.values)
    vectors, singular_values, _ = compute_leading_triplets(
        operator, feature_count, _PATTERN_SVD_ITERATIONS, rng
    )
    log_counts = np.log(entry_counts.clip(1)) / _PATTERN_LOG_COUNT_DIVISOR
    return np.column_stack([vectors * singular_values, log_counts, np.ones(entry_counts.size)])


class _FactorSampler:
    """The Gibbs sampler of one factor, that of the users or of the items, and of its prior.

    The prior of a row is Gaussian. Its mean is the row's features times a matrix of coefficients.

    Attributes
    ----------
    draw : numpy.ndarray
        The current padded factor, with the bias after the latent columns. Each update creates a new array.
    means : numpy.ndarray
        The conditional means from which `draw` was sampled.
    """

    def __init__(self, rows: CSRMatrix, column_count: int, initial_factor: Array, rng: Generator) -> None:
        self._rows = rows
        self._rng = rng
        self._dimension = initial_factor.shape[1]
        self._block_bounds = partition_rows(rows, _GIBBS_ROW_COST * self._dimension, self._dimension**2)
        features = _compute_pattern_features(rows, column_count, rng)
        # With orthogonal features, the posterior of the coefficients has independent rows.
        eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
        self._features = (features @ eigenvectors).astype(np.float32)
        self._feature_squared_norms = eigenvalues[:, None].clip(0)
        self._coefficient_precision = _GIBBS_INITIAL_COEFFICIENT_PRECISION
        self.draw = pad_columns(initial_factor, HALF_LANES, np.float32)
        self.means = self.draw

    def fit_ridge(self, fixed_factor: Array, ridge: float) -> None:
        """Set `draw` to the solution of ridge regression: a sample with a zero prior mean and no noise."""
        self.means, self.draw = allocate_aligned((2, *self.draw.shape), np.float32)
        self._update_rows(fixed_factor, ridge * np.eye(self._dimension))

    def draw_sample(self, fixed_factor: Array, noise_std: float) -> None:
        """Sample the prior given `draw`, and then a new `draw` given the prior and the ratings."""
        coefficients, precision_root = self._draw_prior()
        self.means = self._features @ pad_columns(coefficients, HALF_LANES, np.float32)
        self.draw = allocate_aligned(self.draw.shape, np.float32)
        noise_shape = (len(self.draw), self._dimension)
        self.draw[:, : self._dimension] = noise_std * self._rng.standard_normal(noise_shape, np.float32)
        self._update_rows(fixed_factor, noise_std**2 * precision_root @ precision_root.T)

    def _draw_prior(self) -> tuple[Array, Array]:
        """Sample the hyperparameters. Return the coefficients, and R for which R Rᵀ is a row's precision."""
        dimension = self._dimension
        rng = self._rng
        coefficient_variances = 1 / (self._feature_squared_norms + self._coefficient_precision)
        cross_products = (self._features.T @ self.draw)[:, :dimension]
        coefficients = coefficient_variances * cross_products
        gram = (self.draw.T @ self.draw)[:dimension, :dimension]
        scatter = _GIBBS_WISHART_INVERSE_SCALE * np.eye(dimension) + gram - cross_products.T @ coefficients
        scatter_root = cholesky(scatter + _GIBBS_SCATTER_SHIFT * np.diag(scatter.diagonal()))

        # Bartlett's decomposition gives a root of the Wishart-distributed precision.
        below_diagonal = np.tril(rng.standard_normal((dimension, dimension)), -1)
        diagonal = np.sqrt(rng.chisquare(len(self.draw) + dimension - np.arange(dimension)))
        precision_root = inv(scatter_root).T @ (below_diagonal + np.diag(diagonal))

        scaled_noise = np.sqrt(coefficient_variances) * rng.standard_normal(coefficients.shape)
        coefficients += scaled_noise @ inv(precision_root)
        whitened_squared_norm = np.sum((coefficients @ precision_root) ** 2)
        self._coefficient_precision = rng.chisquare(coefficients.size + 1) / (whitened_squared_norm + 1)
        return coefficients, precision_root

    def _update_rows(self, fixed_factor: Array, prior_precision: Array) -> None:
        """Apply `sample_posterior_rows` to `means` and `draw`, for the ratings less the fixed biases."""
        dimension = self._dimension
        rows = self._rows
        padded_precision = np.zeros(get_gram_shape(dimension), np.float32)
        padded_precision[:dimension, :dimension] = prior_precision
        design = pad_columns(fixed_factor[:, :dimension], HALF_LANES, np.float32)
        design[:, dimension - 1] = 1  # The regressor of this factor's bias.
        fixed_biases = fixed_factor[:, dimension - 1].copy()
        targets = np.empty_like(rows.values)

        def subtract_fixed_biases(chunk: slice) -> None:
            np.subtract(rows.values[chunk], fixed_biases.take(rows.cols[chunk]), out=targets[chunk])

        map_chunks(subtract_fixed_biases, targets.size)
        target_rows = rows._replace(values=targets)
        sample_posterior_rows(
            self._block_bounds, target_rows, design, dimension, padded_precision, self.means, self.draw
        )


class _SampleWindow(NamedTuple):
    """The mean factors over consecutive sweeps, and the draws of the last one, for standardized ratings."""

    user_mean: Array
    item_mean: Array
    user_draw: Array
    item_draw: Array
    noise_std: float


def _average_windows(
    windows: list[_SampleWindow], rank: int, mean: float, rating_std: float, bounds: Array
) -> SampledRatings:
    """Return the model whose ratings are the average over `windows`, with the standardization undone.

    The factors rotate as the chain runs, so only their products can be averaged. Concatenation does that.
    """

    def concatenate_factors(factors: list[Array]) -> Array:
        latent_scale = sqrt(rating_std / len(factors))
        latent_blocks = [factor[:, :rank] * latent_scale for factor in factors]
        bias = rating_std * np.mean([factor[:, rank] for factor in factors], axis=0)
        return np.column_stack([*latent_blocks, bias])

    user_factor = concatenate_factors([window.user_mean for window in windows])
    item_factor = concatenate_factors([window.item_mean for window in windows])
    left, right = build_biased_factors(user_factor, item_factor, mean)

    column_scales = np.r_[np.full(rank, sqrt(rating_std)), rating_std]
    left_draws = []
    right_draws = []
    for window in windows:
        user_draw = window.user_draw[:, : rank + 1] * column_scales
        item_draw = window.item_draw[:, : rank + 1] * column_scales
        left_draw, right_draw = build_biased_factors(user_draw, item_draw, mean)
        left_draws.append(left_draw)
        right_draws.append(right_draw)

    prior_mean = left.mean(axis=0)
    return SampledRatings(
        left=left,
        right=right,
        bounds=bounds,
        prior_mean=prior_mean,
        prior_covariance_root=compute_covariance_root(left - prior_mean, len(left)),
        noise_std=rating_std * float(np.mean([window.noise_std for window in windows])),
        left_draws=np.array(left_draws),
        right_draws=np.array(right_draws),
    )
