"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import build_csr_and_csc
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.factorization.balancing import balance_factors
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.tall_matrices import compute_tall_gram
from kernels.matrix.model import LowRank
from kernels.recommender.model import Preferences, compute_confidence_terms
from kernels.recommender.row_gradient_step import step_rows
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# The default bound on the stopping measure. Empirical.
_IMPLICIT_ALS_DEFAULT_TOL = 1e-4

# By default, alpha times the mean strength has this value. Empirical.
_IMPLICIT_ALS_DEFAULT_MEAN_WEIGHT = 2

# The initial factors are uniformly distributed between minus and plus this value. Empirical.
_IMPLICIT_ALS_INITIAL_RANGE = 0.1

# The number of interactions on which the reported residual is computed. It does not affect the fit.
_IMPLICIT_ALS_RESIDUAL_SAMPLE_SIZE = 2000


def implicit_als(
    data: ObservedLike,
    rank: int,
    *,
    alpha: float | None = None,
    ridge: float = 10.0,
    **options: Unpack[SolverOptions],
) -> Completion[Preferences]:
    r"""Estimate user preferences from implicit feedback, such as clicks, plays or purchases.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Interaction strengths :math:`s \ge 0`, with users as rows; see `observe`. Every observed entry is an
        interaction, even a zero. A dense array must therefore have NaN, not 0, where there is none.
    rank : int
        Number of latent factors, from 1 to ``min(m, n)``.
    alpha : float, optional
        Confidence :math:`\alpha` per unit of strength. The default is 2 divided by the mean strength.
    ridge : float, default 10
        Positive penalty :math:`\lambda`.
    **options
        ``tol`` (default 1e-4), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the decrease of the objective in a sweep, relative
        to the objective of zero factors.

    Returns
    -------
    Completion
        Its ``model`` is a `Preferences`, whose items `recommend` ranks. The residual in its ``history`` is
        the root mean square difference from 1 of the scores of a sample of the interactions.

    Raises
    ------
    ValueError
        If a strength is negative, if `alpha` times a strength exceeds 1e9, or if `data` has zeros and no
        missing entry.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.

    Notes
    -----
    An interaction of strength :math:`s` has the target :math:`t = 1` and the weight :math:`c = 1 + \alpha s`.
    Every other entry has :math:`t = 0` and :math:`c = 1`. The estimate minimizes

    .. math:: \sum_{i,j} c_{ij} (t_{ij} - u_i^T v_j)^2 + \lambda (\|U\|^2 + \|V\|^2).

    Unlike in [1]_, the factors are transformed so that the Gram matrix that all rows share is diagonal, and
    each row then takes one preconditioned, over-relaxed gradient step.

    ``rankfill export implicit_als`` writes this method as one standalone file.

    References
    ----------
    .. [1] Y. Hu, Y. Koren, C. Volinsky, "Collaborative filtering for implicit feedback datasets", ICDM 2008.

    Examples
    --------
    User 1 resembles user 0, who has also played item 1.

    >>> import numpy as np
    >>> import rankfill
    >>> plays = np.full((4, 4), np.nan)
    >>> plays[0, :2] = 3
    >>> plays[1, 0] = 3
    >>> plays[2:, 2:] = 3
    >>> fit = rankfill.implicit_als(plays, rank=2, ridge=0.5)
    >>> rankfill.recommend(fit, users=1, n=1)
    array([1])
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    ridge = check_number("ridge", ridge, strict=True)
    if observed.density == 1 and not observed.values.all():
        raise ValueError(
            "data has no missing entry, so its zeros count as interactions. Mark the absence of an "
            "interaction with NaN, or pass a sparse array."
        )
    if alpha is None:
        mean_strength = float(observed.values.mean())
        if mean_strength == 0:
            mean_strength = 1.0
        alpha = _IMPLICIT_ALS_DEFAULT_MEAN_WEIGHT / mean_strength / observed.scale
    method = partial(_iterate_implicit_als, rank=rank, alpha=check_number("alpha", alpha), ridge=ridge)
    return iterate(
        method, observed, solver_name="implicit_als", default_tol=_IMPLICIT_ALS_DEFAULT_TOL, **options
    )


def _iterate_implicit_als(
    observed: Observed, start: Preferences | None, rng: Generator, rank: int, alpha: float, ridge: float
) -> Iterator[Step[Preferences]]:
    """Yield the model after each sweep."""
    weights, targets = compute_confidence_terms(observed, alpha)
    by_user, by_item = build_csr_and_csc(replace(observed, values=targets), weights, np.float32)
    objective_at_zero = observed.size * (1 + float(weights.mean()))
    u = _draw_preference_factor(observed.shape[0], rank, rng)
    v = _draw_preference_factor(observed.shape[1], rank, rng)
    if start is not None:
        initial_estimate = LowRank(start.left, start.right).balance_factors(rank).pad_with_noise(rank, rng)
        u[:, :rank] = initial_estimate.left
        v[:, :rank] = initial_estimate.right
    sample_size = min(observed.size, _IMPLICIT_ALS_RESIDUAL_SAMPLE_SIZE)
    sample_indices = np.linspace(0, observed.size - 1, sample_size).astype(int)
    sample_users = observed.indptr.searchsorted(sample_indices, "right") - 1
    sample_items = observed.cols[sample_indices]
    while True:
        # The unit weight of all entries adds the other factor's Gram matrix to each row's penalty. Balancing
        # makes VᵀV diagonal, and UᵀU is still nearly diagonal after the users' step.
        item_gram_diagonal = balance_factors(u, v, rank)
        user_result = step_rows(by_user, u, v, item_gram_diagonal + ridge)
        user_gram = compute_tall_gram(u)[:rank, :rank]
        item_result = step_rows(by_item, v, u, user_gram + ridge * np.eye(rank))

        model = Preferences(u[:, :rank].copy(), v[:, :rank].copy(), alpha, ridge)
        residual = sqrt(np.mean((1 - np.vecdot(u[sample_users], v[sample_items])) ** 2))
        relative_decrease = abs(user_result.squared_step + item_result.squared_step) / objective_at_zero
        yield Step(
            model, residual=residual, change=sqrt(relative_decrease), stopping_measure=relative_decrease
        )


def _draw_preference_factor(row_count: int, rank: int, rng: Generator) -> Array:
    """Return a padded float32 factor with small, uniformly distributed elements."""
    uniform = rng.random((row_count, rank), np.float32)
    factor = 2 * _IMPLICIT_ALS_INITIAL_RANGE * uniform - _IMPLICIT_ALS_INITIAL_RANGE
    return pad_columns(factor, HALF_LANES, np.float32)
