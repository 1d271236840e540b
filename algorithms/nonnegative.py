"""Completion with non-negative factors, by alternating non-negative least squares."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
from numpy.random import Generator

from algorithms.als import als
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.factorization.als_iteration import ALS_DEFAULT_TOL, compute_initial_estimate, iterate_als_sweeps
from kernels.factorization.als_sweeps import ALSState
from kernels.factorization.nonnegative_model import NonnegativeLowRank
from kernels.factorization.nonnegative_offsets import NONNEGATIVE_OFFSETS
from kernels.factorization.regularization import iterate_regularized
from kernels.factorization.row_least_squares import NONNEGATIVE_FLOOR
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step


@reduce_offset(NONNEGATIVE_OFFSETS, disabled_by=("ridge",), reduced_solver=als)
def nonnegative(
    data: ObservedLike, rank: int, *, ridge: float | None = None, **options: Unpack[SolverOptions]
) -> Completion[LowRank]:
    r"""Complete a matrix as :math:`U V^T` with :math:`U \ge 0` and :math:`V \ge 0`.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix. NaN marks a missing entry; see `observe` for the other formats. Noisy entries may be
        negative.
    rank : int
        Number of columns in each factor, from 1 to ``min(m, n)``.
    ridge : float, optional
        Penalty on the squared norms of the factors, in the units of `data`, as in `als`. By default the
        regularization is estimated from the data, also as in `als`. 0 gives the least-squares fit.
    **options
        ``tol`` (default 1e-6, with the stopping test of `als`), ``max_iter`` (default 2000), ``start``,
        ``seed``, ``callback`` and ``progress``; see `SolverOptions`.

    Returns
    -------
    Completion
        Its ``model`` is a `NonnegativeLowRank` with factors of shapes (m, rank) and (n, rank).

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    The objective and the sweeps are those of `als`, but each row takes a projected Newton step, followed by
    coordinate descent. The starting point is the larger one-signed part of each leading pair of singular
    vectors. The problem has local minima, and its factors are not unique.

    ``rankfill export nonnegative`` writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> fit = rankfill.nonnegative([[1, 2, 3], [2, 4, np.nan], [3, np.nan, 9]], rank=1)
    >>> fit.filled().round(2)
    array([[1., 2., 3.],
           [2., 4., 6.],
           [3., 6., 9.]])
    >>> bool(fit.model.left.min() >= 0)
    True
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    scaled_ridge = None if ridge is None else check_number("ridge", ridge) / observed.scale
    method = partial(_iterate_nonnegative, rank=rank, ridge=scaled_ridge)
    return iterate(method, observed, solver_name="nonnegative", default_tol=ALS_DEFAULT_TOL, **options)


def _iterate_at_fixed_ridge(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int, ridge: float
) -> Iterator[Step[LowRank]]:
    """Initialize non-negative factors, and yield the estimate after each sweep."""
    als_state = ALSState(observed, nonnegative=True)
    initial_estimate = compute_initial_estimate(als_state, start, rank, rng, nonnegative=True)
    yield from iterate_als_sweeps(als_state, observed, initial_estimate, ridge, is_cold_start=start is None)


def _iterate_nonnegative(
    observed: Observed, start: LowRank | None, rng: Generator, rank: int, ridge: float | None
) -> Iterator[Step[LowRank]]:
    """Yield the estimates as `NonnegativeLowRank`. If `ridge` is None, estimate the regularization."""
    method = partial(_iterate_at_fixed_ridge, rank=rank, ridge=0.0 if ridge is None else ridge)
    if ridge is None:
        method = partial(iterate_regularized, steps=method, rank=rank, nonnegative=True)
    for step in method(observed, start, rng):
        model = NonnegativeLowRank(
            _round_floor_to_zero(step.model.left), _round_floor_to_zero(step.model.right)
        )
        yield replace(step, model=model)


def _round_floor_to_zero(factor: Array) -> Array:
    """Return `factor` with zeros for the elements near `NONNEGATIVE_FLOOR`, which represent zero."""
    return np.where(factor > 2 * NONNEGATIVE_FLOOR, factor, 0)
