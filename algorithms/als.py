"""Alternating least squares (ALS) for matrix completion (Jain, Netrapalli and Sanghavi, 2013).

The objective
-------------
The entries (i, j) in a set Ω of an m x n matrix M are observed. ALS estimates M as U Vᵀ, where U has a row uᵢ
for each row of M, V has a row vⱼ for each column, and both have `rank` columns. It minimizes

    Σ (Mᵢⱼ - uᵢ·vⱼ)² + λ (‖U‖² + ‖V‖²),    with the sum over (i, j) in Ω.

The normal equations of one row
-------------------------------
The objective is not convex in U and V together. With V fixed, however, it separates into one ridge regression
for each row of U. Setting the gradient with respect to uᵢ to zero gives a `rank` x `rank` linear system,

    (Σ vⱼ vⱼᵀ + λ I) uᵢ = Σ Mᵢⱼ vⱼ,    with the sums over the observed columns j of row i.

Σ vⱼ vⱼᵀ is the row's Gram matrix. With U fixed, the same equations hold for V, on the transpose of M.

The alternation
---------------
A sweep solves for every row of U, and then for every row of V. Neither half can increase the objective. This
is the whole algorithm:

>>> import numpy as np
>>> def solve_factor(matrix, fixed_factor, ridge):
...     rank = fixed_factor.shape[1]
...     factor = np.empty((len(matrix), rank))
...     for i, row in enumerate(matrix):
...         is_observed = ~np.isnan(row)
...         design = fixed_factor[is_observed]
...         gram = design.T @ design
...         factor[i] = np.linalg.solve(gram + ridge * np.eye(rank), design.T @ row[is_observed])
...     return factor
>>> rng = np.random.default_rng(0)
>>> truth = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 15))
>>> matrix = np.where(rng.random(truth.shape) < 0.7, truth, np.nan)
>>> v = rng.normal(size=(15, 2))
>>> for sweep in range(100):
...     u = solve_factor(matrix, v, ridge=0.5)
...     v = solve_factor(matrix.T, u, ridge=0.5)

`als` finds the same minimum:

>>> np.allclose(als(matrix, rank=2, ridge=0.5, tol=1e-10).to_dense(), u @ v.T, atol=1e-3)
True

Where each part is
------------------
The refinements make ALS faster or more reliable, and leave the objective unchanged. The modules are in
``kernels/factorization/``.

=======================  ===========================  ========================================================
Module                   Definition                   Purpose
=======================  ===========================  ========================================================
als_iteration            `iterate_als_sweeps`         The loop over sweeps, and the stopping measure.
als_sweeps               `ALSState.run_sweep`         One sweep, in float32 until that limits the accuracy.
row_least_squares        `refit_rows`                 ``solve_factor`` above, compiled and parallel.
spectral_initialization  `compute_spectral_factors`   Starts from approximate singular vectors of the data.
balancing                `balance_factors`            Minimizes ‖U‖² + ‖V‖² for the current product U Vᵀ.
ridge_annealing          `RidgeAnnealing`             Adds a temporary penalty against early overfitting.
outlier_resets           `OutlierResets`              Restarts the rows that are in a local minimum.
relaxation               `AdaptiveRelaxation`         Lengthens each row's step, to need fewer sweeps.
gram_cache               `GramCache`                  Reuses Gram matrices while the factors change little.
=======================  ===========================  ========================================================

Without `ridge`, the penalty is estimated from the data, by three more modules.

=======================  ===========================  ========================================================
Module                   Definition                   Purpose
=======================  ===========================  ========================================================
regularization           `iterate_regularized`        Decides whether the data is exact or noisy.
factor_prior             `PriorEstimator`             Estimates the noise, and a Gaussian prior for U and V.
prior_sweeps             `iterate_prior_sweeps`       Sweeps with those priors in place of λ I.
=======================  ===========================  ========================================================
"""

from collections.abc import Iterator
from functools import partial
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import build_csr_and_csc
from kernels.data.conversion import ObservedLike, observe
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.data.weights import align_entry_weights
from kernels.factorization.als_iteration import (
    ALS_DEFAULT_TOL,
    compute_als_stopping_measure,
    compute_initial_estimate,
    iterate_als_sweeps,
)
from kernels.factorization.als_sweeps import ALSState, compute_weighted_norm, summarize_sweep
from kernels.factorization.regularization import iterate_regularized
from kernels.factorization.row_least_squares import MAX_ROW_RIDGE, RowProblem, refit_rows
from kernels.factorization.spectral_initialization import compute_zero_filled_svd
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.matrix.complex_embedding import embed_weights, iterate_embedded
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step


@reduce_offset(FIXED_RANK_OFFSETS)
def als(
    data: ObservedLike,
    rank: int,
    *,
    ridge: float | None = None,
    weights: ObservedLike | None = None,
    plain: bool = False,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Complete a matrix of known rank by alternating least squares (ALS).

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real or complex matrix :math:`M`. NaN marks a missing entry; see `observe` for the other formats.
    rank : int
        Rank of the estimate, from 1 to ``min(m, n)``.
    ridge : float, optional
        Penalty :math:`\lambda`, in the units of `data`; 0 gives the least-squares fit. If `rank` is high
        enough, it is equivalent to the penalty of `soft_impute`. By default the regularization is estimated
        from the data, and is zero for exact data; see Notes.
    weights : array_like, sparse array, DataFrame or Observed, of shape (m, n), optional
        Weight :math:`w_{ij} \ge 0` of every observed entry of `data`. The default is 1.
    plain : bool, default False
        If True, start from the leading singular vectors of the zero-filled data and solve every row exactly,
        with no relaxation and no annealing. There is no penalty unless `ridge` is given.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run has converged when the relative residual is below
        ``tol / 2``, or the step of a sweep is below ``sqrt(tol) / 10`` times the residual. Under
        estimated priors, the bound on the step is ``sqrt(tol)`` times the residual.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank` with factors of shapes (m, rank) and (n, rank), or a `ComplexLowRank`
        for complex data.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    For a given `ridge`, the estimate :math:`U V^T` minimizes

    .. math:: \sum_{(i,j) \in \Omega} w_{ij} (M_{ij} - u_i^T v_j)^2 + \lambda (\|U\|^2 + \|V\|^2).

    Each sweep fixes :math:`V` and solves the normal equations of every row :math:`u_i` of :math:`U`,

    .. math:: \Big(\sum_j w_{ij} v_j v_j^T + \lambda I\Big) u_i = \sum_j w_{ij} M_{ij} v_j,

    where :math:`j` ranges over the observed columns of row :math:`i`. It then fixes :math:`U` and solves for
    :math:`V` in the same way.

    Unlike in [1]_, every sweep uses all entries and is over-relaxed, and above rank 20 a row takes a few
    conjugate gradient steps. An additional ridge penalty starts large and is annealed to zero as the fit
    converges. Without it, sweeps stall on very sparse data, and an overestimated rank gives large errors on
    the missing entries.

    Without `ridge`, the sweeps first run with :math:`\lambda = 0`, which recovers exact data. If they stall,
    the residual is noise, and they continue with a Gaussian prior on the rows of each factor. The mean and
    the covariance of each prior, and the noise variance, are estimated from the fit (empirical Bayes). Weak
    terms thus shrink more than strong ones, terms below the noise level vanish, and an offset is not
    penalized. Priors that would shrink nothing by more than 2% are omitted.

    ``rankfill export als`` writes this method as one standalone file.

    References
    ----------
    .. [1] P. Jain, P. Netrapalli, S. Sanghavi, "Low-rank matrix completion using alternating minimization",
       STOC 2013, arXiv:1212.0467.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.als([[1, 2, 3], [2, 4, np.nan], [3, np.nan, 9]], rank=1).filled().round(2)
    array([[1., 2., 3.],
           [2., 4., 6.],
           [3., 6., 9.]])
    """
    observed = observe(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    relative_weights, mean_weight = align_entry_weights(observed, weights)
    # The iteration works on data divided by observed.scale, and on weights divided by their mean.
    scaled_ridge = 0.0 if ridge is None else check_number("ridge", ridge) / (observed.scale * mean_weight)
    # A complex matrix of rank r is solved as a real matrix of rank 2r.
    real_rank = 2 * rank if observed.is_complex else rank
    real_weights = embed_weights(observed, relative_weights) if observed.is_complex else relative_weights
    steps = _iterate_plain_als if plain else _iterate_als
    method = partial(steps, rank=real_rank, ridge=scaled_ridge, weights=real_weights)
    if ridge is None and not plain:
        method = partial(iterate_regularized, steps=method, rank=real_rank, weights=real_weights)
    if observed.is_complex:
        method = partial(iterate_embedded, method)
    return iterate(method, observed, solver_name="als", default_tol=ALS_DEFAULT_TOL, **options)


def _iterate_als(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int, ridge: float, weights: Array | None
) -> Iterator[Step[LowRank]]:
    """Initialize both factors, and yield the estimate after each sweep."""
    als_state = ALSState(observed, weights)
    initial_estimate = compute_initial_estimate(als_state, start, rank, rng)
    yield from iterate_als_sweeps(als_state, observed, initial_estimate, ridge, is_cold_start=start is None)


def _iterate_plain_als(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int, ridge: float, weights: Array | None
) -> Iterator[Step[LowRank]]:
    """Yield the estimate after each exact solution for U and then V, in float64."""
    if start is None:
        weighted_values = observed.values if weights is None else weights * observed.values
        start = compute_zero_filled_svd(observed, weighted_values, rank, rng)
    start = start.balance_factors(rank).pad_with_noise(rank, rng)
    u = pad_columns(start.left, HALF_LANES)
    v = pad_columns(start.right, HALF_LANES)
    csr, csc = build_csr_and_csc(observed, weights, float)
    problem = RowProblem(rank, np.full(u.shape[1], min(ridge, MAX_ROW_RIDGE)), 1.0, False)
    norm = compute_weighted_norm(observed, weights)
    while True:
        u_statistics = refit_rows(csr, u, v, problem, max_gram_rank=rank)
        v_statistics = refit_rows(csc, v, u, problem, max_gram_rank=rank)
        residual, change = summarize_sweep(u_statistics, v_statistics, norm)
        model = LowRank(u[:, :rank].copy(), v[:, :rank].copy())
        stopping_measure = compute_als_stopping_measure(residual, change, has_final_ridge=True)
        yield Step(model, residual=residual, change=change, stopping_measure=stopping_measure)
