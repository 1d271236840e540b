"""Tensor completion by the tensor nuclear norm of the t-SVD (Zhang and Aeron, 2017)."""

from collections.abc import Iterator
from functools import partial
from math import prod, sqrt
from typing import Unpack

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator
from scipy.fft import irfftn, rfftn

from kernels.data.conversion import ObservedLike
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.mean_shrinkage import iterate_with_mean_shrinkage
from kernels.tensor.unfolding_admm import observe_dense
from kernels.tensor.unfolding_shrinkage import shrink_matrices

_TSVD_DEFAULT_TOL = 1e-4  # Empirical.
# The threshold 1 / rho, relative to the spectral norm of a Fourier slice of noise like the data. Empirical.
_TSVD_THRESHOLD_FRACTION = 0.15
# Over-relaxation factor of the ADMM. Boyd et al. (2011) recommend 1.5 to 1.8.
_TSVD_RELAXATION = 1.6


def tsvd_nuclear(
    data: ObservedLike, *, plain: bool = False, **options: Unpack[SolverOptions]
) -> Completion[DenseTensor]:
    r"""Complete a tensor by minimizing the tensor nuclear norm of its t-SVD.

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats. The first two axes longer than 1 form the matrices, so put colors or time after them.
    plain : bool, default False
        If True, solve the problem of [1]_, without the offset and the shrinkage toward the mean.
    **options
        ``tol`` (default 1e-4), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the primal and dual residuals of the ADMM, relative
        to the norm of the data about its offset.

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
    Let :math:`\hat X` be the Fourier transform of :math:`X` along all axes after the second. The method of
    [1]_ minimizes :math:`\sum_k \|\hat X_{:,:,k}\|_*` over the tensors that agree with the observed entries.
    For a matrix, that is the nuclear norm. An over-relaxed ADMM with a fixed :math:`\rho` alternates between
    thresholding the singular values of every slice and restoring the observed entries.

    Unlike in [1]_, the norm is that of :math:`X - \mu`, with a free constant :math:`\mu`. And since an exact
    fit also reproduces noise, a preliminary run without a tenth of the entries measures how far the filled
    values should shrink toward the mean.

    It needs no rank, and stores several dense copies of the tensor. ``rankfill export tsvd_nuclear`` writes
    this method as one standalone file.

    References
    ----------
    .. [1] Z. Zhang, S. Aeron, "Exact tensor completion using t-SVD", IEEE Transactions on Signal Processing
       65(6), 2017, arXiv:1502.04689.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.tsvd_nuclear(data, plain=True)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_dense(data)
    method = partial(_iterate_tsvd_nuclear, has_offset=not plain)
    if not plain:
        method = partial(iterate_with_mean_shrinkage, method)
    return iterate(method, observed, solver_name="tsvd_nuclear", default_tol=_TSVD_DEFAULT_TOL, **options)


def _shrink_fourier_slices(tensor: Array, threshold: float) -> Array:
    """Soft-threshold the singular values of each slice of the unitary Fourier transform of `tensor`."""
    if tensor.ndim == 2:
        return shrink_matrices(tensor[None], threshold)[0]
    axes = tuple(range(tensor.ndim - 2))
    spectrum = rfftn(np.moveaxis(tensor, (0, 1), (-2, -1)), axes=axes, norm="ortho")
    slices = shrink_matrices(spectrum.reshape(-1, *tensor.shape[:2]), threshold)
    shrunk = irfftn(slices.reshape(spectrum.shape), tensor.shape[2:], axes=axes, norm="ortho")
    return np.ascontiguousarray(np.moveaxis(shrunk, (-2, -1), (0, 1)))


def _iterate_tsvd_nuclear(
    observed: Observed, start: DenseTensor | None, rng: Generator, has_offset: bool
) -> Iterator[Step[DenseTensor]]:
    """Yield the ADMM iterates. `constrained` is X - μ, and the scaled dual is zero at the missing entries."""
    values = np.asarray(observed.values, float)
    entries = np.ravel_multi_index(observed.indices, observed.shape)
    offset = values.mean() if has_offset else 0.0
    data_norm = float(norm(values - offset)) or 1.0
    shape = tuple(length for length in observed.shape if length > 1)
    if len(shape) < 2:
        shape = (prod(shape), 1)
    slice_norm = (sqrt(shape[0]) + sqrt(shape[1])) * data_norm / sqrt(observed.size)
    threshold = _TSVD_THRESHOLD_FRACTION * slice_norm
    constrained = np.zeros(prod(observed.shape)) if start is None else start.to_dense().ravel() - offset
    constrained[entries] = values - offset
    dual = np.zeros(observed.size)
    while True:
        shifted = constrained.copy()
        shifted[entries] -= dual
        low_rank = _shrink_fourier_slices(shifted.reshape(shape), threshold).ravel()
        previous = constrained
        constrained = previous + _TSVD_RELAXATION * (low_rank - previous)
        dual += constrained[entries]
        if has_offset:
            offset = np.mean(values - dual)
        constrained[entries] = values - offset
        dual -= values - offset
        primal_residual = float(norm(low_rank - constrained))
        dual_residual = float(norm(constrained - previous))
        yield Step(
            DenseTensor((constrained + offset).reshape(observed.shape)),
            residual=float(norm(low_rank[entries] + offset - values)) / observed.norm,
            change=dual_residual / observed.norm,
            stopping_measure=max(primal_residual, dual_residual) / data_norm,
        )
