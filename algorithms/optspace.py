"""OptSpace: descent on two Grassmann manifolds (Keshavan and Oh, 2009)."""

from collections.abc import Iterator
from functools import partial
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.factorization.regularization import select_regularization
from kernels.factorization.spectral_initialization import compute_zero_filled_svd
from kernels.linalg.sparse_products import (
    multiply_sparse,
    multiply_sparse_transposed,
    sample_product,
)
from kernels.linalg.tall_matrices import add_scaled_array, dot, orthonormalize_columns
from kernels.matrix.fixed_rank_manifold import ManifoldPoint, initialize_cg_state, take_cg_step
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.matrix.rank_continuation import iterate_with_rank_continuation
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step

# Trimming zeroes the rows and columns with more than this multiple of the mean entry count (Keshavan and Oh).
_OPTSPACE_TRIMMING_RATIO = 2
# The reduction of the squared gradient norm at which the fit of the core matrix stops: by default, which is
# empirical, and in the plain method, which solves for it to rounding error.
_OPTSPACE_CORE_TOLERANCE = 1e-2
_OPTSPACE_PLAIN_CORE_TOLERANCE = 1e-26
# The plain line search: the first step size times the density and the squared spectral norm of S, the number
# of trials, and the fraction of the predicted decrease that a step must achieve. Empirical.
_OPTSPACE_PLAIN_STEP_FACTOR = 2.0
_OPTSPACE_PLAIN_MAX_TRIALS = 20
_OPTSPACE_PLAIN_ARMIJO_FRACTION = 0.5


@reduce_offset(FIXED_RANK_OFFSETS)
def optspace(
    data: ObservedLike,
    rank: int,
    *,
    plain: bool = False,
    ridge: float | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Complete a matrix of known rank by descent on its column and row spaces (OptSpace).

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    rank : int
        Rank :math:`r` of the estimate, from 1 to ``min(m, n)``.
    plain : bool, default False
        If True, use unscaled, unregularized steepest descent from the SVD of the trimmed data, as in [1]_.
        By default the rank increases in stages and the directions are scaled and conjugate, which data with a
        nonzero mean or few entries needs.
    ridge : {None, 0}, default None
        If None, noisy data is regularized as in `als`: once the iteration stalls, sweeps of `als` under
        priors estimated from the data finish the fit. If 0, the result is the least-squares fit.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the update on the observed entries relative to the
        data or, if that is smaller, the squared update relative to the squared residual.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank` with factors of shapes (m, rank) and (n, rank).

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    The objective is :math:`F(U, V) = \min_S \|P_\Omega(U S V^T - M)\|^2 / 2`, for orthonormal :math:`U` and
    :math:`V`. With the residual :math:`E = P_\Omega(M - U S V^T)`, a step moves :math:`U` along
    :math:`E V S^{-1}` and :math:`V` along :math:`E^T U S^{-T}`, with an Armijo line search.

    Unlike in [1]_, the gradients are scaled by :math:`S^{-1}`, which makes the convergence rate independent
    of the condition number, and :math:`S` is computed by conjugate gradients, at :math:`O(|\Omega| r)` per
    step instead of :math:`O(|\Omega| r^4)`.

    With ``plain=True``, :math:`U` moves along :math:`E V S^T` and :math:`V` along :math:`E^T U S`, and
    :math:`S` is solved to rounding error at every trial point. The step size starts at
    :math:`2 / (p \|S\|_2^2)` for the sampling density :math:`p`, and is halved until :math:`F` decreases by
    half of its linear prediction.

    ``rankfill export optspace`` writes this method as one standalone file.

    References
    ----------
    .. [1] R. Keshavan, S. Oh, "A gradient descent algorithm on the Grassman manifold for matrix completion",
       2009, arXiv:0910.5260.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.optspace(data, rank=2)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    if plain:
        method = partial(_iterate_plain_optspace, rank=rank)
    else:
        method = partial(iterate_with_rank_continuation, steps=_iterate_optspace, rank=rank)
    return iterate(
        select_regularization(method, rank, ridge, plain), observed, solver_name="optspace", **options
    )


def _compute_trimmed_svd(observed: Observed, rank: int, rng: Generator) -> LowRank:
    """Return the leading terms of the zero-filled data, without its overrepresented rows and columns."""
    trimmed_values = observed.values.astype(float)
    for indices, length in zip(observed.indices, observed.shape, strict=True):
        max_entry_count = _OPTSPACE_TRIMMING_RATIO * observed.size / length
        trimmed_values[np.bincount(indices)[indices] > max_entry_count] = 0
    return compute_zero_filled_svd(observed, trimmed_values, rank, rng)


def _iterate_plain_optspace(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int
) -> Iterator[Step[LowRank]]:
    """Yield the steepest descent iterates from `start`, by default the SVD of the trimmed data."""
    if start is None:
        start = _compute_trimmed_svd(observed, rank, rng)
    start = start.balance_factors(rank).pad_with_noise(rank, rng)
    point = _fit_core_matrix(observed, start.left, start.right)
    while True:
        previous = point
        point = _take_grassmann_step(observed, point)
        yield make_descent_step(LowRank(point.left, point.v), observed, point.residuals, previous.residuals)


def _take_grassmann_step(observed: Observed, point: ManifoldPoint) -> ManifoldPoint:
    """Return the point after a gradient step on U and V, or `point` if no step size decreases F enough."""
    core = point.u.T @ point.left
    # At the optimal S, these are orthogonal to U and V, so they need no projection on the tangent spaces.
    u_direction = multiply_sparse(observed, point.residuals, point.v) @ core.T
    v_direction = multiply_sparse_transposed(observed, point.residuals, point.u) @ core
    decrease_rate = dot(u_direction, u_direction) + dot(v_direction, v_direction)
    if decrease_rate == 0:
        return point
    cost = dot(point.residuals, point.residuals) / 2
    step_size = _OPTSPACE_PLAIN_STEP_FACTOR / (observed.density * np.linalg.norm(core, 2) ** 2)
    for _ in range(_OPTSPACE_PLAIN_MAX_TRIALS):
        trial = _fit_core_matrix(
            observed, point.u + step_size * u_direction, point.v + step_size * v_direction
        )
        decrease = cost - dot(trial.residuals, trial.residuals) / 2
        if decrease >= _OPTSPACE_PLAIN_ARMIJO_FRACTION * step_size * decrease_rate:
            return trial
        step_size /= 2
    return point


def _fit_core_matrix(observed: Observed, left: Array, right: Array) -> ManifoldPoint:
    """Return the least-squares fit whose column and row spaces are spanned by `left` and `right`."""
    u = orthonormalize_columns(left)
    zero_point = ManifoldPoint(
        np.zeros_like(u), u, orthonormalize_columns(right), observed.values.astype(float)
    )
    return _refit_core_matrix(observed, zero_point, _OPTSPACE_PLAIN_CORE_TOLERANCE)


def _iterate_optspace(observed: Observed, start: LowRank, rng: Generator) -> Iterator[Step[LowRank]]:
    """Yield the iterates from `start`, at its rank, with scaled conjugate directions."""
    state = initialize_cg_state(observed, start.left, start.right)
    point = _refit_core_matrix(observed, state.x)
    while True:
        # At the optimal S, the scaled gradients are the two components of the Riemannian gradient on the
        # fixed-rank manifold.
        state = take_cg_step(observed, state._replace(x=point))
        previous_residuals = point.residuals
        point = _refit_core_matrix(observed, state.x)
        yield make_descent_step(LowRank(point.left, point.v), observed, point.residuals, previous_residuals)


def _refit_core_matrix(
    observed: Observed, point: ManifoldPoint, reduction: float = _OPTSPACE_CORE_TOLERANCE
) -> ManifoldPoint:
    """Refit S in X = U S Vᵀ by conjugate gradients, until ‖gradient‖² falls by the factor `reduction`."""
    left, u, v, residuals = point
    negative_gradient = u.T @ multiply_sparse(observed, residuals, v)
    squared_norm = dot(negative_gradient, negative_gradient)
    tolerance = reduction * squared_norm
    direction = negative_gradient
    for _ in range(negative_gradient.size):
        if squared_norm <= tolerance:
            break
        left_direction = u @ direction
        sampled_direction = sample_product(observed, left_direction, v)
        step_size = squared_norm / dot(sampled_direction, sampled_direction)
        left = left + step_size * left_direction
        residuals = add_scaled_array(residuals, -step_size, sampled_direction)

        previous_squared_norm = squared_norm
        negative_gradient = u.T @ multiply_sparse(observed, residuals, v)
        squared_norm = dot(negative_gradient, negative_gradient)
        direction = negative_gradient + squared_norm / previous_squared_norm * direction
    return ManifoldPoint(left, u, v, residuals)
