"""High-accuracy low-rank tensor completion, HaLRTC (Liu, Musialski, Wonka and Ye, 2013)."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from kernels.data.conversion import ObservedLike
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.offsets import HALRTC_OFFSETS
from kernels.tensor.unfolding_admm import (
    UNFOLDING_ADMM_DEFAULT_TOL,
    check_axis_weights,
    iterate_unfolding_admm,
    observe_dense,
)


@reduce_offset(HALRTC_OFFSETS)
def halrtc(
    data: ObservedLike,
    *,
    weights: Sequence[float] | None = None,
    rho: float | None = None,
    growth: float = 1.05,
    **options: Unpack[SolverOptions],
) -> Completion[DenseTensor]:
    r"""Complete a tensor by minimizing the nuclear norms of its unfoldings (HaLRTC).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    weights : sequence of float, optional
        The weight :math:`w_k` of each axis, equal by default. For a color image, try ``(1, 1, 1e-3)``.
    rho : float, optional
        The initial :math:`\rho`, in the inverse of the data's units. The default is 1 over the data's norm.
    growth : float, default 1.05
        Multiplies :math:`\rho` before each iteration.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the change of :math:`Z` relative to the norm of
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
    It minimizes :math:`\sum_k w_k \|X_{(k)}\|_*` over the tensors that agree with the observed entries [1]_.
    With :math:`D_\tau^k` reducing the singular values of unfolding :math:`k` by :math:`\tau`, it repeats

    .. math::
        X_k = D^k_{w_k / \rho}(Z - Y_k / \rho), \quad Z = \text{mean}_k (X_k + Y_k / \rho) \text{ off }
        \Omega, \quad Y_k \gets Y_k + \rho (X_k - Z).

    It needs no rank, and stores several dense copies of the tensor. ``rankfill export halrtc`` writes this
    method as one standalone file.

    References
    ----------
    .. [1] J. Liu, P. Musialski, P. Wonka, J. Ye, "Tensor completion for estimating missing values in visual
       data", IEEE TPAMI 35(1), 2013.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.halrtc(data)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_dense(data)
    order = len(observed.shape)
    method = partial(
        iterate_unfolding_admm,
        weights=check_axis_weights(weights, order),
        unpenalized_counts=[0] * order,
        rho=rho,
        growth=growth,
        average_primals=False,
    )
    return iterate(method, observed, solver_name="halrtc", default_tol=UNFOLDING_ADMM_DEFAULT_TOL, **options)
