"""Low-rank tensor completion with truncated nuclear norms, LRTC-TNN (Chen, Yang and Sun, 2020)."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Unpack

from kernels.data.conversion import ObservedLike
from kernels.data.validation import check_number
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.offsets import DENSE_TENSOR_OFFSETS
from kernels.tensor.unfolding_admm import (
    UNFOLDING_ADMM_DEFAULT_TOL,
    check_axis_weights,
    iterate_unfolding_admm,
    observe_dense,
)


@reduce_offset(DENSE_TENSOR_OFFSETS)
def lrtc_tnn(
    data: ObservedLike,
    *,
    theta: float = 0.1,
    weights: Sequence[float] | None = None,
    rho: float | None = None,
    growth: float = 1.05,
    **options: Unpack[SolverOptions],
) -> Completion[DenseTensor]:
    r"""Complete a tensor by minimizing the truncated nuclear norms of its unfoldings (LRTC-TNN).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    theta : float, default 0.1
        The truncation fraction :math:`\theta`, at least 0 and below 1.
    weights : sequence of float, optional
        The weight :math:`w_k` of each axis, equal by default.
    rho : float, optional
        The initial :math:`\rho`, in the inverse of the data's units. The default is 1 over the data's norm.
    growth : float, default 1.05
        Multiplies :math:`\rho` before each iteration.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the change of the estimate relative to the norm of
        the data.

    Returns
    -------
    Completion
        Its ``model`` is a `DenseTensor`.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a slice has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    This is the iteration of `halrtc`, except that along an axis of length :math:`I`, the leading
    :math:`\lceil \theta I \rceil` singular values are not reduced once they exceed the threshold [1]_. The
    estimate is :math:`\sum_k w_k X_k`. It suits traffic counts by location, day and time.
    ``rankfill export lrtc_tnn`` writes this method as one standalone file.

    References
    ----------
    .. [1] X. Chen, J. Yang, L. Sun, "A nonconvex low-rank tensor completion model for spatiotemporal traffic
       data imputation", Transportation Research Part C 117, 2020, arXiv:2003.10271.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.lrtc_tnn(data)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_dense(data)
    if check_number("theta", theta) >= 1:
        raise ValueError(f"theta must be below 1, got {theta}.")
    method = partial(
        iterate_unfolding_admm,
        weights=check_axis_weights(weights, len(observed.shape)),
        unpenalized_counts=[ceil(theta * axis_length) for axis_length in observed.shape],
        rho=rho,
        growth=growth,
        average_primals=True,
    )
    return iterate(
        method, observed, solver_name="lrtc_tnn", default_tol=UNFOLDING_ADMM_DEFAULT_TOL, **options
    )
