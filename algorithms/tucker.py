"""Tensor completion in the Tucker format (Tucker, 1966), by alternating least squares."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, Unpack

import numpy as np

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.validation import check_integer
from kernels.runtime.memory import require_memory
from kernels.solver.driver import SolverOptions, iterate, resolve_tol
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.tensor.offsets import TUCKER_OFFSETS
from kernels.tensor.shrinkage_sweeps import SHRINKAGE_DEFAULT_TOL, ShrinkageSweeps
from kernels.tensor.tucker_als import TuckerALSState, limit_tucker_ranks
from kernels.tensor.tucker_model import Tucker

# Number of copies of the core that the memory check allows. An estimate.
_TUCKER_CORE_COPY_COUNT = 12


@reduce_offset(TUCKER_OFFSETS)
def tucker(
    data: ObservedLike, ranks: int | Sequence[int], **options: Unpack[SolverOptions]
) -> Completion[Tucker]:
    r"""Complete a tensor as a small core multiplied by one matrix along each axis (the Tucker format).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    ranks : int or sequence of int
        The shape of the core: one rank for each axis, or one integer, which is capped at each axis's length.
        A rank above the product of the others is reduced to it, which loses no generality.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the step of a sweep, relative to the data,
        is below ``tol``, or its square is below about ``30 * tol`` times the squared residual.

    Returns
    -------
    Completion
        Its ``model`` is a `Tucker`.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, the estimate diverges, the model has more parameters
        than there are observed entries, it overfits them, or it may be a local minimum.
    UndeterminedWarning
        If a slice has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    The estimate is :math:`G \times_1 U_1 \cdots \times_N U_N` [1]_. It starts from the higher-order SVD [2]_
    of the observed entries. Each sweep solves the least-squares problem of every row of every factor, and
    takes one gradient step on the core. It never forms the dense tensor.

    Those papers decompose complete tensors, without a penalty. Here each slice of the core has a ridge
    penalty: the error that the noise causes in its parameters, divided by its squared norm. The variance of
    the noise is estimated from the residual, so the penalty vanishes on exact data, and on noisy data it
    shrinks the slices that a rank too high would fit to the noise. A doubtful fit is repeated from random
    starts. If generalized cross-validation rates the result below the mean, the estimate is the mean.

    ``rankfill export tucker`` writes this method as one standalone file.

    References
    ----------
    .. [1] L. Tucker, "Some mathematical notes on three-mode factor analysis", Psychometrika 31(3), 1966.
    .. [2] L. De Lathauwer, B. De Moor, J. Vandewalle, "A multilinear singular value decomposition", SIAM
       Journal on Matrix Analysis and Applications 21(4), 2000.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.tucker(data, ranks=(1, 1, 1))
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_real(data)
    core_shape = _check_tucker_ranks(ranks, observed.shape)
    require_memory((*core_shape, _TUCKER_CORE_COPY_COUNT), "lower the ranks")
    sweeps = ShrinkageSweeps(observed, TuckerALSState(observed, core_shape))
    method = partial(sweeps.iterate_diagnosed_steps, tol=resolve_tol(options, SHRINKAGE_DEFAULT_TOL))
    return iterate(method, observed, solver_name="tucker", default_tol=SHRINKAGE_DEFAULT_TOL, **options)


def _check_tucker_ranks(ranks: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Validate `ranks`, and return one rank for each axis, at most the product of the others."""
    if np.ndim(ranks) == 0:
        max_rank = max(min(length, prod(shape) // length) for length in shape)
        rank = check_integer("each rank", ranks, 1, max_rank)
        axis_ranks = [min(rank, length) for length in shape]
    elif np.shape(ranks) == (len(shape),):
        axis_ranks = [check_integer(f"ranks[{k}]", ranks[k], 1, length) for k, length in enumerate(shape)]
    else:
        raise ValueError(f"ranks must have one integer for each of the {len(shape)} axes, got {ranks}.")
    return limit_tucker_ranks(axis_ranks)
