"""Simultaneous tensor decomposition and completion, STDC (Chen, Hsu and Liao, 2014)."""

from collections.abc import Iterator
from functools import partial, reduce
from math import sqrt
from typing import Unpack

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.conversion import ObservedLike
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.mean_shrinkage import iterate_with_mean_shrinkage
from kernels.tensor.mode_products import multiply_axes, multiply_axis, unfold_axis
from kernels.tensor.unfolding_admm import observe_dense
from kernels.tensor.unfolding_shrinkage import shrink_matrices

_STDC_DEFAULT_TOL = 1e-3  # Empirical.
# The first threshold of the factors' singular values (tau in the authors' code, with this default).
_STDC_INITIAL_THRESHOLD = 0.1
# The weight of the core's penalty (omega in the authors' code). Tuned on a color image and a rank-2 matrix.
_STDC_CORE_WEIGHT = 1.0
# Upper limit of rho, relative to its initial value. Empirical.
_STDC_MAX_RHO_RATIO = 1e12
# An axis is ordered if adjacent entries differ by less than this fraction of the mean squared difference of
# entries half its length apart, over at least the given number of pairs. Empirical.
_STDC_ORDERED_RATIO = 0.4
_STDC_MIN_PAIR_COUNT = 20
# Shorter axes, such as colors, are never treated as ordered. Empirical.
_STDC_MIN_ORDERED_LENGTH = 8
# Number of square matrices of the longest axis that the memory check allows. An estimate.
_STDC_FACTOR_COPY_COUNT = 16


def stdc(
    data: ObservedLike, *, smoothness: float = 1.6, growth: float = 1.1, **options: Unpack[SolverOptions]
) -> Completion[DenseTensor]:
    r"""Complete a tensor as a Tucker model with low-rank, smooth factors (STDC).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    smoothness : float, default 1.6
        Weight :math:`\kappa` of the graph penalty along the ordered axes. 0 disables it.
    growth : float, default 1.1
        Multiplies :math:`\rho` after each iteration.
    **options
        ``tol`` (default 1e-3), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the violation of the constraint and the change of
        :math:`X`, relative to the norm of :math:`X` about the mean.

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
    With square factors :math:`V_k` and graph Laplacians :math:`L_k`, the method of [1]_ minimizes

    .. math:: \sum_k \big(\|V_k\|_* + \text{tr}(V_k^T L_k V_k)\big) + \gamma \|Z\|^2

    subject to :math:`X = Z \times_1 V_1 \cdots \times_N V_N`, where :math:`X` agrees with the observed
    entries. Each iteration of its augmented Lagrangian method takes a proximal gradient step on every factor,
    solves for :math:`Z`, and increases the penalty :math:`\rho`. The problem is not convex: convergence means
    that the constraint holds and :math:`X` no longer changes, not that :math:`X` is a minimum.

    Unlike in [1]_, the mean is subtracted, and :math:`Z` is solved exactly instead of by conjugate gradients.
    The graphs are not an input: an axis gets the weights :math:`e^{-|i - j|}` if its adjacent observed
    entries are similar, and no graph joins several axes. Since an exact fit also reproduces noise, a
    preliminary run without a tenth of the entries measures how far the filled values should shrink toward the
    mean.

    ``rankfill export stdc`` writes this method as one standalone file.

    References
    ----------
    .. [1] Y.-L. Chen, C.-T. Hsu, H.-Y. M. Liao, "Simultaneous tensor decomposition and completion using
       factor priors", IEEE TPAMI 36(3), 2014.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.stdc(data)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_dense(data)
    max_length = max(observed.shape)
    require_memory(
        (max_length, max_length, _STDC_FACTOR_COPY_COUNT), "use tt_als, which has no square factors"
    )
    steps = partial(
        _iterate_stdc,
        smoothness=check_number("smoothness", smoothness),
        growth=check_number("growth", growth, 1),
    )
    method = partial(iterate_with_mean_shrinkage, steps)
    return iterate(method, observed, solver_name="stdc", default_tol=_STDC_DEFAULT_TOL, **options)


def _is_ordered_axis(incomplete: Array, axis: int) -> bool:
    """Return whether observed entries adjacent along `axis` are much more similar than distant ones."""
    fibers = unfold_axis(incomplete, axis)
    if len(fibers) < _STDC_MIN_ORDERED_LENGTH:
        return False
    mean_squares = []
    for lag in (1, len(fibers) // 2):
        differences = fibers[lag:] - fibers[:-lag]
        differences = differences[~np.isnan(differences)]
        if differences.size < _STDC_MIN_PAIR_COUNT:
            return False
        mean_squares.append(np.mean(differences**2))
    return bool(mean_squares[0] < _STDC_ORDERED_RATIO * mean_squares[1])


def _build_chain_laplacian(length: int) -> Array:
    """Return the Laplacian of the weights exp(-|i - j|), scaled to a spectral norm of 1."""
    weights = np.exp(-np.abs(np.subtract.outer(np.arange(length), np.arange(length))))
    weights[weights < np.finfo(float).eps] = 0  # Subnormal numbers would slow every product.
    laplacian = np.diag(weights.sum(axis=1)) - weights
    return laplacian / np.linalg.eigvalsh(laplacian)[-1]


def _update_stdc_factor(
    core: Array,
    factors: list[Array],
    axis: int,
    target: Array,
    laplacian: Array,
    graph_weight: float,
    rho: float,
) -> Array:
    """Return factor `axis` after a proximal gradient step on the augmented Lagrangian."""
    partial_product = core
    for other_axis, factor in enumerate(factors):
        if other_axis != axis:
            partial_product = multiply_axis(partial_product, factor, other_axis)
    design = unfold_axis(partial_product, axis)
    gram = design @ design.T
    gradient = rho * (factors[axis] @ gram - unfold_axis(target, axis) @ design.T)
    gradient += graph_weight * (laplacian @ factors[axis])
    lipschitz = rho * np.linalg.eigvalsh(gram)[-1] + graph_weight + FLOAT32_MIN_DENOMINATOR
    return shrink_matrices((factors[axis] - gradient / lipschitz)[None], 1 / lipschitz)[0]


def _solve_stdc_core(factors: list[Array], target: Array, ridge: float) -> Array:
    """Return the core that minimizes ``‖target - multiply_axes(core, factors)‖² + ridge ‖core‖²``."""
    eigenvalues, bases = zip(*(np.linalg.eigh(factor.T @ factor) for factor in factors), strict=True)
    rotated = multiply_axes(
        target, [(factor @ basis).T for factor, basis in zip(factors, bases, strict=True)]
    )
    return multiply_axes(rotated / (np.abs(reduce(np.multiply.outer, eigenvalues)) + ridge), bases)


def _iterate_stdc(
    observed: Observed, start: DenseTensor | None, rng: Generator, smoothness: float, growth: float
) -> Iterator[Step[DenseTensor]]:
    """Yield X after each iteration. The parameters are scaled by the data as in the authors' code."""
    incomplete, is_observed = observed.to_dense_with_mask(np.nan)
    mean = float(np.mean(observed.values, dtype=float))
    estimate = np.where(is_observed, incomplete - mean, 0 if start is None else start.to_dense() - mean)
    squared_norm = float(np.vdot(estimate, estimate))
    if squared_norm == 0:
        yield Step(DenseTensor(estimate + mean), residual=0.0, change=0.0, is_finished=True)
        return
    factors = [np.eye(length) for length in observed.shape]
    graph_weights = [0.0] * len(factors)
    laplacians = list(factors)
    for axis, length in enumerate(observed.shape):
        if _is_ordered_axis(incomplete, axis):
            graph_weights[axis] = smoothness**2 / _STDC_INITIAL_THRESHOLD
            laplacians[axis] = _build_chain_laplacian(length)
    gamma = _STDC_CORE_WEIGHT / _STDC_INITIAL_THRESHOLD / squared_norm
    rho = 1 / (_STDC_INITIAL_THRESHOLD * float(norm(unfold_axis(estimate, 0), 2)) ** 2)
    max_rho = _STDC_MAX_RHO_RATIO * rho
    core = estimate
    multiplier = np.zeros(observed.shape)
    while True:
        target = estimate + multiplier / rho
        for axis, laplacian in enumerate(laplacians):
            factors[axis] = _update_stdc_factor(
                core, factors, axis, target, laplacian, graph_weights[axis], rho
            )
        core = _solve_stdc_core(factors, target, 2 * gamma / rho)
        product = multiply_axes(core, factors)
        previous = estimate
        estimate = np.where(is_observed, previous, product)  # The multiplier is zero at the missing entries.
        violation = estimate - product
        multiplier += rho * violation
        rho = min(growth * rho, max_rho)
        residual = float(norm(violation))
        change = float(norm(estimate - previous))
        yield Step(
            DenseTensor(estimate + mean),
            residual=residual / observed.norm,
            change=change / observed.norm,
            stopping_measure=max(residual, change) / sqrt(np.vdot(estimate, estimate)),
        )
