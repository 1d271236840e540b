"""Scaled gradient descent on two factors (Tong, Ma and Chi, 2021)."""

from collections import deque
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
from kernels.linalg.sparse_products import compute_residual, multiply_sparse, multiply_sparse_transposed
from kernels.linalg.tall_matrices import dot
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.matrix.rank_continuation import iterate_with_rank_continuation
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step

# A stage of the rank continuation ends at a step below this fraction of the residual. Empirical.
_SCALED_GD_STALL_RATIO = 0.05
# The initial step size, times the sampling density. Empirical.
_SCALED_GD_INITIAL_STEP_FACTOR = 0.5
# The nonmonotone line search: the number of trials, the number of recent costs whose maximum a step must
# improve on, and the Armijo coefficient of that improvement. Empirical.
_SCALED_GD_MAX_LINE_SEARCH_TRIALS = 40
_SCALED_GD_COST_WINDOW = 5
_SCALED_GD_ARMIJO_FRACTION = 1e-4
# Eigenvalues of a Gram matrix below this fraction of the largest are treated as zero. Empirical.
_SCALED_GD_GRAM_CUTOFF = 1e-14
# The step size of the plain method, times the density and the largest singular value of the start. With all
# entries observed, the iteration is stable up to 1.
_PLAIN_GD_STEP_FACTOR = 0.5
# The number of step sizes that one plain step tries, each half the previous one. Empirical.
_PLAIN_GD_MAX_TRIALS = 40


@reduce_offset(FIXED_RANK_OFFSETS)
def gradient_descent(
    data: ObservedLike,
    rank: int,
    *,
    plain: bool = False,
    ridge: float | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Complete a matrix of known rank by scaled gradient descent on the factors of :math:`X = U V^T`.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    rank : int
        Rank :math:`r` of the estimate, from 1 to ``min(m, n)``.
    plain : bool, default False
        If True, take unscaled, unregularized gradient steps of constant size, from the leading singular
        triplets of the zero-filled data divided by its density; see Notes. By default the gradients are
        scaled and the rank increases in stages, which data with a nonzero mean or a large condition number
        needs.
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
    With the residual :math:`E = P_\Omega(M - X)`, a step moves :math:`U` along :math:`E V (V^T V)^{-1}` and
    :math:`V` along :math:`E^T U (U^T U)^{-1}`. That scaling makes the convergence rate independent of the
    condition number [1]_. Unlike in [1]_, the step size is the Barzilai-Borwein one, halved until the
    residual is below its recent maximum.

    With ``plain=True``, a step is :math:`U \gets U + \eta E V` and :math:`V \gets V + \eta E^T U`, from
    balanced factors. Here :math:`\eta = 1 / (2 p \sigma_1)`, for the sampling density :math:`p` and the
    largest singular value :math:`\sigma_1` of the start. It is halved if a step would increase the residual.

    ``rankfill export gradient_descent`` writes this method as one standalone file.

    References
    ----------
    .. [1] T. Tong, C. Ma, Y. Chi, "Accelerating ill-conditioned low-rank matrix estimation via scaled
       gradient descent", JMLR 22, 2021, arXiv:2005.08898.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.gradient_descent(data, rank=2)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    if plain:
        method = partial(_iterate_plain_gradient_descent, rank=rank)
    else:
        method = partial(
            iterate_with_rank_continuation,
            steps=_iterate_scaled_gradient_descent,
            rank=rank,
            stall_ratio=_SCALED_GD_STALL_RATIO,
        )
    return iterate(
        select_regularization(method, rank, ridge, plain), observed, solver_name="gradient_descent", **options
    )


def _iterate_plain_gradient_descent(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int
) -> Iterator[Step[LowRank]]:
    """Yield the unscaled iterates from `start`, by default the SVD of the rescaled zero-filled data."""
    if start is None:
        spectral_start = compute_zero_filled_svd(observed, observed.values, rank, rng)
        model = spectral_start.balance_factors().pad_with_zeros(rank)
    else:
        model = start.balance_factors(rank).pad_with_noise(rank, rng)
    largest_singular_value = max(dot(model.left[:, 0], model.left[:, 0]), FLOAT64_MIN_DENOMINATOR)
    step_size = _PLAIN_GD_STEP_FACTOR / (observed.density * largest_singular_value)
    residuals = compute_residual(observed, model.left, model.right)
    while True:
        left_direction = multiply_sparse(observed, residuals, model.right)
        right_direction = multiply_sparse_transposed(observed, residuals, model.left)
        previous_residuals = residuals
        for _ in range(_PLAIN_GD_MAX_TRIALS):
            trial = LowRank(
                model.left + step_size * left_direction, model.right + step_size * right_direction
            )
            residuals = compute_residual(observed, trial.left, trial.right)
            if dot(residuals, residuals) <= dot(previous_residuals, previous_residuals):
                break
            step_size /= 2
        model = trial
        yield make_descent_step(model, observed, residuals, previous_residuals)


def _iterate_scaled_gradient_descent(
    observed: Observed, start: LowRank, rng: Generator
) -> Iterator[Step[LowRank]]:
    """Yield the iterates from `start`, at its rank."""
    balanced = start.balance_factors().pad_with_zeros(start.rank)
    left = balanced.left
    right = balanced.right
    residuals = compute_residual(observed, left, right)
    step_size = _SCALED_GD_INITIAL_STEP_FACTOR / observed.density
    recent_costs = deque([dot(residuals, residuals)], maxlen=_SCALED_GD_COST_WINDOW)
    while True:
        left_negative_gradient = multiply_sparse(observed, residuals, right)
        right_negative_gradient = multiply_sparse_transposed(observed, residuals, left)
        left_direction = left_negative_gradient @ _invert_gram(right)
        right_direction = right_negative_gradient @ _invert_gram(left)
        decrease_rate = dot(left_negative_gradient, left_direction)
        decrease_rate += dot(right_negative_gradient, right_direction)

        previous_residuals = residuals
        for _ in range(_SCALED_GD_MAX_LINE_SEARCH_TRIALS):
            residuals = compute_residual(
                observed, left + step_size * left_direction, right + step_size * right_direction
            )
            cost = dot(residuals, residuals)
            if cost <= max(recent_costs) - _SCALED_GD_ARMIJO_FRACTION * step_size * decrease_rate:
                break
            step_size /= 2
        left = left + step_size * left_direction
        right = right + step_size * right_direction
        recent_costs.append(cost)
        step = make_descent_step(LowRank(left, right), observed, residuals, previous_residuals)
        yield step

        # The Barzilai-Borwein step size is the one that would have been optimal for this direction.
        squared_update_norm = (step.change * observed.norm) ** 2
        if squared_update_norm != 0:
            step_size = step_size * step_size * decrease_rate / squared_update_norm


def _invert_gram(factor: Array) -> Array:
    """Return the pseudoinverse of ``factor.T @ factor``."""
    return np.linalg.pinv(factor.T @ factor, rcond=_SCALED_GD_GRAM_CUTOFF, hermitian=True)
