"""Damped Gauss-Newton on both factors, with the rank increased in stages: this project's own method."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from math import sqrt
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.conversion import ObservedLike, observe
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.factorization.balancing import balance_factors
from kernels.factorization.gauss_newton_step import build_entry_index, compute_newton_step
from kernels.factorization.regularization import select_regularization
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import dot
from kernels.matrix.complex_embedding import iterate_embedded
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.matrix.partial_svd import LowRankPlusSparse, compute_leading_triplets
from kernels.matrix.rank_continuation import iterate_with_rank_continuation
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.simd import pad_columns
from kernels.solver.damping import DampingParameters, DampingSchedule
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, iterate_until_stalled, make_descent_step

# The default bound on the stopping measure. Empirical.
_GAUSS_NEWTON_DEFAULT_TOL = 1e-9

# The damping in units of the root mean square residual. The floor only prevents underflow, so it is far below
# any value that affects a step. The other constants are empirical.
_GAUSS_NEWTON_DAMPING = DampingParameters(floor=1e-100, ceiling=1e8, decrease_divisor=3, increase_factor=5)
_GAUSS_NEWTON_INITIAL_DAMPING = 1.0

# Added to the damping, so that it is positive if the residual is zero. It is too small to affect a step.
_GAUSS_NEWTON_DAMPING_SHIFT = 1e-100

# The rank increases after a step that is below this multiple of the residual. Each increase adds one term,
# and one more for each multiple of the divisor in the rank. Empirical.
_GAUSS_NEWTON_STAGE_STALL_RATIO = 0.1
_GAUSS_NEWTON_RANK_GROWTH_DIVISOR = 8

# The effort of finding new terms: the number of residuals from which their median is estimated, and the block
# size and iteration count of the partial SVD. Empirical.
_GAUSS_NEWTON_MEDIAN_SAMPLE_SIZE = 100_000
_GAUSS_NEWTON_SVD_BLOCK_SIZE = 4
_GAUSS_NEWTON_SVD_ITERATIONS = 8

# At the target rank, a row reset is tried after a step that is below the stall ratio times the residual, up
# to the maximum number of resets. Empirical.
_GAUSS_NEWTON_RESET_STALL_RATIO = 0.05
_GAUSS_NEWTON_MAX_RESETS = 3

# The trial after a reset ends after the maximum number of steps, or when the residual has decreased by the
# success ratio. It is accepted if the residual has decreased by the acceptance ratio. Empirical.
_GAUSS_NEWTON_TRIAL_MAX_STEPS = 30
_GAUSS_NEWTON_TRIAL_SUCCESS_RATIO = 0.1
_GAUSS_NEWTON_TRIAL_ACCEPTANCE_RATIO = 0.95


@reduce_offset(FIXED_RANK_OFFSETS)
def gauss_newton(
    data: ObservedLike, rank: int, *, ridge: float | None = None, **options: Unpack[SolverOptions]
) -> Completion[LowRank]:
    r"""Complete a matrix of known rank from very few entries, or with a large condition number.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real or complex matrix :math:`M`. NaN marks a missing entry; see `observe` for the other formats.
    rank : int
        Rank of the estimate, from 1 to ``min(m, n)``. Memory use grows as ``(m + n) * rank**2``.
    ridge : {None, 0}, default None
        If None, noisy data is regularized as in `als`: once the iteration stalls, sweeps of `als` under
        priors estimated from the data finish the fit. If 0, the result is the least-squares fit.
    **options
        ``tol`` (default 1e-9), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run has converged when the step on the observed entries is
        below ``tol`` times the norm of the data, or ``sqrt(tol)`` times the norm of the residual.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank` with factors of shapes (m, rank) and (n, rank), or a `ComplexLowRank`
        for complex data.

    Raises
    ------
    MemoryError
        If the ``rank`` x ``rank`` matrices of all rows and columns exceed the available memory.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    Each step minimizes the residual, linearized in both factors,

    .. math:: \|P_\Omega(M - U V^T - \Delta U V^T - U \Delta V^T)\|^2 + \mu (\|\Delta U\|^2 + \|\Delta V\|^2),

    by conjugate gradients. The damping :math:`\mu` is a multiple of the root mean square residual, so it
    vanishes as the fit becomes exact. The rank increases in stages. With many entries, `als` is faster.

    ``rankfill export gauss_newton`` writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.gauss_newton([[1, 2], [2, np.nan]], rank=1).filled().round(3)
    array([[1., 2.],
           [2., 4.]])
    """
    observed = observe(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    require_memory(
        (sum(observed.shape), rank, rank + HALF_LANES), "use als, which needs no matrix for each row"
    )
    # A complex matrix of rank r is solved as a real matrix of rank 2r.
    real_rank = 2 * rank if observed.is_complex else rank
    method = select_regularization(partial(_iterate_gauss_newton, rank=real_rank), real_rank, ridge)
    if observed.is_complex:
        method = partial(iterate_embedded, method)
    return iterate(
        method, observed, solver_name="gauss_newton", default_tol=_GAUSS_NEWTON_DEFAULT_TOL, **options
    )


def _iterate_gauss_newton(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of all stages, up to `rank`."""
    iterate_stage = partial(
        _iterate_with_row_resets, entry_index=build_entry_index(observed), target_rank=rank
    )
    yield from iterate_with_rank_continuation(
        observed,
        start,
        rng,
        steps=iterate_stage,
        rank=rank,
        stall_ratio=_GAUSS_NEWTON_STAGE_STALL_RATIO,
        select_terms=_find_clipped_residual_terms,
    )


def _find_clipped_residual_terms(
    observed: Observed, residuals: Array, rank: int, max_term_count: int, rng: Generator
) -> LowRank:
    """Return leading singular pairs of `residuals`, clipped so that a few large ones cannot dominate them."""
    odd_stride = (residuals.size // _GAUSS_NEWTON_MEDIAN_SAMPLE_SIZE) | 1
    median = np.median(np.abs(residuals[::odd_stride]))
    limit = median if median != 0 else np.inf
    clipped = LowRankPlusSparse.from_sparse(observed, residuals.clip(-limit, limit))
    triplets = compute_leading_triplets(
        clipped, _GAUSS_NEWTON_SVD_BLOCK_SIZE, _GAUSS_NEWTON_SVD_ITERATIONS, rng
    )
    return triplets.to_low_rank(min(1 + rank // _GAUSS_NEWTON_RANK_GROWTH_DIVISOR, max_term_count))


def _iterate_with_row_resets(
    observed: Observed,
    start: LowRank,
    rng: Generator,
    entry_index: tuple[CSRMatrix, CSRMatrix],
    target_rank: int,
) -> Iterator[Step[LowRank]]:
    """Yield Levenberg-Marquardt iterates. If they stall at `target_rank`, try a reset of the largest row.

    A row with barely enough entries can diverge and stall the fit. From zero, it can converge.
    """
    steps = _iterate_levenberg_marquardt(observed, start, entry_index)
    max_resets = _GAUSS_NEWTON_MAX_RESETS if start.rank == target_rank else 0
    for _ in range(max_resets):
        for step in iterate_until_stalled(steps, _GAUSS_NEWTON_RESET_STALL_RATIO):
            # Only an exact fit may end the run before the reset has been tried.
            yield replace(step, stopping_measure=step.residual, can_stop=True)
        trial_start = _reset_largest_row(step.model, target_rank)
        trial_steps = _iterate_levenberg_marquardt(observed, trial_start, entry_index)
        *_, trial = iterate_until_stalled(
            islice(trial_steps, _GAUSS_NEWTON_TRIAL_MAX_STEPS),
            _GAUSS_NEWTON_RESET_STALL_RATIO,
            min_residual=_GAUSS_NEWTON_TRIAL_SUCCESS_RATIO * step.residual,
        )
        if trial.residual > _GAUSS_NEWTON_TRIAL_ACCEPTANCE_RATIO * step.residual:
            break
        steps = trial_steps
    yield from steps


def _reset_largest_row(model: LowRank, rank: int) -> LowRank:
    """Return balanced factors in which the row that is largest relative to its factor is set to zero."""

    def compute_peak_ratio(squared_norms: Array) -> float:
        mean = squared_norms.mean()
        return squared_norms.max() / mean if mean != 0 else 0.0

    balanced = model.balance_factors().pad_with_zeros(rank)
    left_squared_norms = np.einsum("ik,ik->i", balanced.left, balanced.left)
    right_squared_norms = np.einsum("ik,ik->i", balanced.right, balanced.right)
    if compute_peak_ratio(right_squared_norms) > compute_peak_ratio(left_squared_norms):
        balanced.right[right_squared_norms.argmax()] = 0
    else:
        balanced.left[left_squared_norms.argmax()] = 0
    return balanced


def _iterate_levenberg_marquardt(
    observed: Observed, start: LowRank, entry_index: tuple[CSRMatrix, CSRMatrix]
) -> Iterator[Step[LowRank]]:
    """Yield an iterate after each damped Gauss-Newton step, at the rank of `start`."""
    rank = start.rank
    u = pad_columns(start.left, HALF_LANES)
    v = pad_columns(start.right, HALF_LANES)
    residuals = compute_residual(observed, start.left, start.right)
    schedule = DampingSchedule(_GAUSS_NEWTON_INITIAL_DAMPING, _GAUSS_NEWTON_DAMPING)
    while True:
        balance_factors(u, v, rank)
        previous_residuals = residuals
        cost = dot(residuals, residuals)
        for relative_damping in schedule.iterate_trials():
            damping = relative_damping * sqrt(cost / observed.size) + _GAUSS_NEWTON_DAMPING_SHIFT
            du, dv = compute_newton_step(*entry_index, u, v, rank, residuals, damping)
            trial_residuals = compute_residual(observed, (u + du)[:, :rank], (v + dv)[:, :rank])
            if schedule.record_trial(dot(trial_residuals, trial_residuals), cost):
                u += du
                v += dv
                residuals = trial_residuals
                break
        model = LowRank(u[:, :rank].copy(), v[:, :rank].copy())
        step = make_descent_step(model, observed, residuals, previous_residuals)
        yield replace(step, can_stop=False) if schedule.has_failed else step
