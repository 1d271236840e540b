"""Damped variable projection, or the damped Wiberg method, in the form RW2 (Hong and Fitzgibbon, 2015)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from math import inf
from typing import NamedTuple, Unpack

import numpy as np
from numba import get_num_threads
from numpy.random import Generator
from scipy.linalg import cho_solve

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.factorization.wiberg import build_wiberg_system, project_columns
from kernels.linalg.tall_matrices import orthonormalize_columns
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.parallel import map_in_threads
from kernels.solver.damping import DampingParameters, DampingSchedule
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, iterate_until_stalled, make_descent_step

# The default bound on the stopping measure. Empirical.
_WIBERG_DEFAULT_TOL = 1e-10

# The damping in units of the squared norm of the data per row of U. The constants are empirical.
_WIBERG_DAMPING = DampingParameters(floor=1e-14, ceiling=1e12, decrease_divisor=10, increase_factor=10)
_WIBERG_INITIAL_DAMPING = 0.01

# For the memory check: the approximate number of arrays of the system matrix's size that a thread holds.
_WIBERG_MATRICES_PER_THREAD = 4

# A restart ends after the maximum number of steps, after a step that is below the stall ratio times the
# residual, or at a relative residual that counts as an exact fit. Empirical.
_MAX_STEPS_PER_RESTART = 300
_RESTART_STALL_RATIO = 3e-4
_RESTART_EXACT_RESIDUAL = 1e-11

# A restart agrees with the best one if its residual is at most this multiple of the best. Empirical.
_RESTART_AGREEMENT_RATIO = 1.0001

# By default, the search ends when the first restarts all agree, when a few agree and the budget of
# multiply-adds is spent (a few seconds), or after the maximum number of restarts. Empirical.
_RESTART_UNANIMOUS_COUNT = 8
_RESTART_MIN_AGREEING_COUNT = 3
_RESTART_COST_BUDGET = 5e10
_MAX_RESTARTS = 200

# The cost model, in multiply-adds: a pair of entries in a column costs ``2 (rank + overhead)²``, a step has a
# fixed overhead, and a batch of restarts is assumed to take the given number of steps. Empirical.
_WIBERG_PAIR_RANK_OVERHEAD = 4
_WIBERG_STEP_OVERHEAD = 1e7
_RESTART_EXPECTED_STEP_COUNT = 50


@reduce_offset(FIXED_RANK_OFFSETS, disabled_by=("offsets",))
def variable_projection(
    data: ObservedLike,
    rank: int,
    *,
    offsets: bool = False,
    restarts: int | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Find the least-squares fit of a given rank on a difficult pattern, such as banded feature tracks.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other formats.
    rank : int
        Rank of the estimate, from 1 (2 with `offsets`) to ``min(m, n)``.
    offsets : bool, default False
        If True, fix the last column of :math:`V` at 1, which gives each row an offset. :math:`V` is then
        eliminated even if it is the shorter factor.
    restarts : int, optional
        Number of random starts. By default they continue until a fit is exact, or the first eight agree, or
        three have found the best minimum after a few seconds of work, up to 200 starts. With ``start``, there
        is no random start.
    **options
        ``tol`` (default 1e-10), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run has converged when the step on the observed entries is
        below ``tol`` times the norm of the data, or ``sqrt(tol)`` times the norm of the residual. Each step
        of the first start and of the final refinement counts as an iteration, as does each other start.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank` with factors of shapes (m, rank) and (n, rank).

    Raises
    ------
    MemoryError
        If the dense normal equations exceed the available memory.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    As in [1]_, the longer factor :math:`V` is eliminated, and the other takes Levenberg-Marquardt steps on

    .. math:: f(U) = \min_V \|P_\Omega(M - U V^T)\|^2.

    This reaches the best minimum from far more starting points than `als` does. Random starts run in
    parallel, and the best is kept. The cost of a step is cubic in ``rank * min(m, n)``, so that product
    should stay below a few thousand.

    ``rankfill export variable_projection`` writes this method as one standalone file.

    References
    ----------
    .. [1] J. H. Hong, A. Fitzgibbon, "Secrets of matrix factorization: approximations, numerics, manifold
       optimization and random restarts", ICCV 2015.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.variable_projection([[1, 2], [2, np.nan]], rank=1).filled().round(3)
    array([[1., 2.],
           [2., 4.]])
    """
    observed = observe_real(data, ndim=2)
    fixed_count = 1 if offsets else 0
    rank = check_integer("rank", rank, 1 + fixed_count, min(observed.shape))
    if restarts is not None:
        restarts = check_integer("restarts", restarts, 1)
    row_count, column_count = observed.shape
    is_transposed = row_count > column_count and not offsets
    unknown_count = rank * (column_count if is_transposed else row_count)
    matrix_count = _WIBERG_MATRICES_PER_THREAD * get_num_threads()
    require_memory(
        (unknown_count, unknown_count, matrix_count), "use gauss_newton, which needs no dense matrix"
    )
    method = partial(
        _iterate_multistart,
        rank=rank,
        free_count=rank - fixed_count,
        is_transposed=is_transposed,
        restarts=restarts,
    )
    return iterate(
        method, observed, solver_name="variable_projection", default_tol=_WIBERG_DEFAULT_TOL, **options
    )


def _iterate_multistart(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    rank: int,
    free_count: int,
    is_transposed: bool,
    restarts: int | None,
) -> Iterator[Step[LowRank]]:
    """Yield the progress of the random starts, and then the iterates from the best one or from `start`."""
    csr, csc = build_csr_and_csc(observed, None, float)
    columns = csr if is_transposed else csc
    columns = columns._replace(values=columns.values.astype(float))
    row_count = observed.shape[1] if is_transposed else observed.shape[0]

    def iterate_from(u: Array) -> Iterator[Step[LowRank]]:
        """Yield the iterates from `u`, in the orientation of the data."""
        for step in _iterate_wiberg(observed, columns, u, free_count):
            if is_transposed:
                yield replace(step, model=LowRank(step.model.right, step.model.left))
            else:
                yield step

    if start is None:
        step_cost = _estimate_wiberg_step_cost(columns, row_count, rank)
        final_steps: list[Step[LowRank]] = []
        total_cost = 0.0
        for steps in _run_random_starts(iterate_from, (row_count, rank), step_cost, rng):
            final_steps.append(steps[-1])
            total_cost += len(steps) * step_cost
            best_step = min(final_steps, key=lambda step: step.residual)
            reported_steps = steps if len(final_steps) == 1 else [best_step]
            for step in reported_steps:
                yield replace(step, can_stop=False)
            if _is_multistart_finished([step.residual for step in final_steps], total_cost, restarts):
                break
        start = best_step.model
    if start.rank != rank:
        start = start.balance_factors(rank).pad_with_noise(rank, rng)
    yield from iterate_from(start.right if is_transposed else start.left)


def _estimate_wiberg_step_cost(columns: CSRMatrix, row_count: int, rank: int) -> float:
    """Return the number of multiply-adds that it takes to build and factorize the system of one step."""
    cholesky_cost = (row_count * rank) ** 3 / 6
    pair_count = np.sum(np.diff(columns.indptr) ** 2.0)
    assembly_cost = 2 * (_WIBERG_PAIR_RANK_OVERHEAD + rank) ** 2 * pair_count
    return cholesky_cost + assembly_cost + _WIBERG_STEP_OVERHEAD


def _run_random_starts(
    iterate_from: Callable[[Array], Iterator[Step[LowRank]]],
    shape: tuple[int, int],
    step_cost: float,
    rng: Generator,
) -> Iterator[list[Step[LowRank]]]:
    """Return an endless iterator over the steps from each random factor of the given `shape`.

    Starts run on demand, in batches of one per thread. The caller must stop at the first exact fit.
    """
    exact_indices = [inf]  # Shared by the threads: the batch indices of the starts that have an exact fit.

    def run_start(indexed_rng: tuple[int, Generator]) -> list[Step[LowRank]]:
        index, start_rng = indexed_rng
        iterates = iterate_from(start_rng.standard_normal(shape))
        iterates = iterate_until_stalled(iterates, _RESTART_STALL_RATIO, _RESTART_EXACT_RESIDUAL)
        steps = []
        for step in islice(iterates, _MAX_STEPS_PER_RESTART):
            steps.append(step)
            if step.residual < _RESTART_EXACT_RESIDUAL:
                exact_indices.append(index)
            if min(exact_indices) < index:
                break  # An earlier start ends the search, so this one will not be read.
        return steps

    batch_size = get_num_threads()
    batch_cost = _RESTART_EXPECTED_STEP_COUNT * step_cost
    batches = (map_in_threads(run_start, enumerate(rng.spawn(batch_size)), batch_cost) for _ in count())
    return chain.from_iterable(batches)


def _is_multistart_finished(final_residuals: list[float], total_cost: float, restarts: int | None) -> bool:
    """Return whether the search ends, given the final relative residual of each start so far."""
    best_residual = min(final_residuals)
    start_count = len(final_residuals)
    if best_residual < _RESTART_EXACT_RESIDUAL:
        return True
    if restarts is not None:
        return start_count == restarts
    agreeing_count = sum(residual <= _RESTART_AGREEMENT_RATIO * best_residual for residual in final_residuals)
    is_unanimous = agreeing_count == start_count == _RESTART_UNANIMOUS_COUNT
    is_confirmed = agreeing_count >= _RESTART_MIN_AGREEING_COUNT and total_cost > _RESTART_COST_BUDGET
    return is_unanimous or is_confirmed or start_count == _MAX_RESTARTS


class _WibergIterate(NamedTuple):
    """A factor U, and the results of `project_columns` for it."""

    u: Array
    v: Array
    bases: Array
    residuals: Array


def _eliminate_right_factor(columns: CSRMatrix, u: Array, free_count: int) -> _WibergIterate:
    """Orthonormalize the first `free_count` columns of `u`, project them out of the others, and fit V."""
    basis = orthonormalize_columns(u[:, :free_count])
    offsets = u[:, free_count:] - basis @ (basis.T @ u[:, free_count:])
    u = np.ascontiguousarray(np.hstack([basis, offsets]))
    v = np.ones((columns.indptr.size - 1, u.shape[1]))
    bases = np.empty((free_count + 1, columns.values.size))
    residuals = np.empty(columns.values.size)
    project_columns(columns, u, free_count, v, bases, residuals)
    return _WibergIterate(u, v, bases, residuals)


def _iterate_wiberg(
    observed: Observed, columns: CSRMatrix, u: Array, free_count: int
) -> Iterator[Step[LowRank]]:
    """Yield an iterate after each Levenberg-Marquardt step from `u`."""
    current = _eliminate_right_factor(columns, u, free_count)
    matrix = np.zeros((u.size, u.size))
    rhs = np.empty(u.shape)
    schedule = DampingSchedule(_WIBERG_INITIAL_DAMPING, _WIBERG_DAMPING)
    while True:
        build_wiberg_system(
            columns, current.u, free_count, current.v, current.bases, current.residuals, matrix, rhs
        )
        previous_residuals = current.residuals
        cost = float(current.residuals @ current.residuals)
        diagonal = matrix.diagonal().copy()
        for damping in schedule.iterate_trials():
            np.fill_diagonal(matrix, diagonal + damping * observed.norm**2 / len(u))
            try:
                du = cho_solve((np.linalg.cholesky(matrix).T, False), rhs.ravel(), check_finite=False)
            except np.linalg.LinAlgError:
                trial_cost = inf
            else:
                trial = _eliminate_right_factor(columns, current.u + du.reshape(u.shape), free_count)
                trial_cost = float(trial.residuals @ trial.residuals)
            if schedule.record_trial(trial_cost, cost):
                current = trial
                break
        step = make_descent_step(
            LowRank(current.u, current.v), observed, current.residuals, previous_residuals
        )
        yield replace(step, can_stop=False) if schedule.has_failed else step
