"""The inexact augmented Lagrange multiplier method (Lin, Chen and Ma, 2010)."""

from collections.abc import Iterator
from functools import partial
from math import sqrt
from typing import Unpack

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.linalg.reductions import compute_norm_and_distance
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import add_scaled_array, dot
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.partial_svd import LowRankPlusSparse, estimate_spectral_norm
from kernels.matrix.standardization import standardize_columns
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.spectral.thresholding import Shrinkage

# The default of tol. Empirical.
_IALM_DEFAULT_TOL = 1e-6
# The error allowed in a shrinkage, relative to the norm of the residual. Empirical.
_IALM_SHRINKAGE_ACCURACY = 0.1
# The upper limit of mu under a fixed growth factor. Empirical.
_IALM_MAX_MU = 1e12
# Residual balancing: mu is multiplied by the factor if the dual residual is below the first multiple of the
# primal residual, and divided by it if the dual residual is above the second multiple. Empirical.
_IALM_MU_FACTOR = 1.2
_IALM_MIN_DUAL_RATIO = 2
_IALM_MAX_DUAL_RATIO = 10
# The inverse step size 1 / t: its initial value relative to the sampling density, its smallest ratio to the
# previous value, and its safety factor over the observed fraction of an update. Empirical.
_IALM_INITIAL_INVERSE_STEP_FACTOR = 10
_IALM_INVERSE_STEP_DECAY = 0.9
_IALM_INVERSE_STEP_MARGIN = 1.5


@standardize_columns(disabled_by=("plain",))
@reduce_offset(FREE_RANK_OFFSETS)
def ialm(
    data: ObservedLike, *, growth: float | None = None, plain: bool = False, **options: Unpack[SolverOptions]
) -> Completion[LowRank]:
    r"""Find the matrix of minimum nuclear norm that agrees with the observed entries.

    The method is the inexact augmented Lagrange multiplier method (IALM). It needs no rank, and it
    interpolates any noise in the data.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    growth : float, optional
        If given, keep :math:`t = 1`, multiply :math:`\mu` by this factor in every iteration, and test only
        the primal residual. That is fast, but can end at a feasible matrix that is not optimal. By default
        :math:`\mu` adapts to the ratio of the primal and dual residuals [2]_, and both are tested.
    plain : bool, default False
        If True, minimize the nuclear norm of `data` as given, without standardizing the columns of a table.
    **options
        ``tol`` (default 1e-6, on those relative residuals), ``max_iter`` (default 2000), ``start``, ``seed``,
        ``callback`` and ``progress``; see `SolverOptions`.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank`, whose rank the solver determines.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    With :math:`D_\tau` subtracting :math:`\tau` from every singular value, each iteration computes

    .. math::
        X \gets D_{t/\mu}(X + t P_\Omega(M - X + \Lambda / \mu)), \qquad
        \Lambda \gets \Lambda + \mu P_\Omega(M - X).

    [1]_ has :math:`t = 1`, with which the iterates oscillate for many iterations at a low sampling density.
    Here :math:`t` is as large as the sampling allows.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `plain` is True. The objective and ``history`` then refer to those columns.

    ``rankfill export ialm`` writes this method as one standalone file.

    References
    ----------
    .. [1] Z. Lin, M. Chen, Y. Ma, "The augmented Lagrange multiplier method for exact recovery of corrupted
       low-rank matrices", 2010, arXiv:1009.5055.
    .. [2] S. Boyd et al., "Distributed optimization and statistical learning via the alternating direction
       method of multipliers", 2011, section 3.4.1.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.ialm(data)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    if growth is not None:
        growth = check_number("growth", growth, 1)
    method = partial(_iterate_ialm, growth=growth)
    return iterate(method, observed, solver_name="ialm", default_tol=_IALM_DEFAULT_TOL, **options)


def _iterate_ialm(
    observed: Observed, start: LowRank | None, rng: Generator, growth: float | None
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of `ialm`. In its formula, Λ is `multiplier` and 1 / t is `inverse_step_size`."""
    model = LowRank.zeros(observed.shape) if start is None else start
    shrink = Shrinkage(model, rng)
    residuals = compute_residual(observed, model.left, model.right)
    spectral_norm = estimate_spectral_norm(LowRankPlusSparse.from_sparse(observed, observed.values), rng)
    mu = _divide_by_ialm_norm(1.0, spectral_norm)
    if growth is None:
        # The optimal multiplier has spectral norm 1. A small mu keeps the rank of the early iterates low.
        multiplier = mu * observed.values.astype(float)
        mu *= observed.density
        inverse_step_size = min(_IALM_INITIAL_INVERSE_STEP_FACTOR * observed.density, 1.0)
    else:
        multiplier = np.zeros(observed.size)
        inverse_step_size = 1.0

    while True:
        previous_model = model
        previous_residuals = residuals

        # The shrinkage is homogeneous, so apply it to the gradient step divided by t, and multiply by t.
        gradient_step = LowRankPlusSparse(
            LowRank(inverse_step_size * model.left, model.right),
            observed,
            add_scaled_array(residuals, 1 / mu, multiplier),
        )
        tolerance = _IALM_SHRINKAGE_ACCURACY * inverse_step_size * sqrt(dot(residuals, residuals))
        model = shrink(gradient_step, 1 / mu, tolerance=tolerance)
        model = LowRank(model.left / inverse_step_size, model.right)
        residuals = compute_residual(observed, model.left, model.right)
        multiplier = add_scaled_array(multiplier, mu, residuals)

        update_norm = model.compute_distance(previous_model)
        change = _divide_by_ialm_norm(update_norm, float(norm(model.left)))
        primal_residual, observed_change = compute_norm_and_distance(
            residuals, previous_residuals, observed.norm
        )
        dual_residual = _divide_by_ialm_norm(
            mu * inverse_step_size * update_norm, sqrt(dot(multiplier, multiplier))
        )
        stopping_measure = max(primal_residual, dual_residual) if growth is None else primal_residual
        yield Step(model, residual=primal_residual, change=change, stopping_measure=stopping_measure)

        if growth is None:
            mu = _balance_ialm_residuals(mu, primal_residual, dual_residual)
            if update_norm != 0:
                observed_fraction = (observed_change * observed.norm / update_norm) ** 2
                inverse_step_size = _adapt_ialm_inverse_step(inverse_step_size, observed_fraction)
        else:
            mu = min(growth * mu, _IALM_MAX_MU)


def _divide_by_ialm_norm(value: float, reference_norm: float) -> float:
    """Return `value` relative to `reference_norm`, or `value` itself if that norm is zero."""
    if reference_norm == 0:
        return value
    return value / reference_norm


def _balance_ialm_residuals(mu: float, primal_residual: float, dual_residual: float) -> float:
    """Return the next `mu`. A larger value reduces the primal residual, and increases the dual residual."""
    if primal_residual > dual_residual / _IALM_MIN_DUAL_RATIO:
        return mu * _IALM_MU_FACTOR
    if primal_residual < dual_residual / _IALM_MAX_DUAL_RATIO:
        return mu / _IALM_MU_FACTOR
    return mu


def _adapt_ialm_inverse_step(inverse_step_size: float, observed_fraction: float) -> float:
    """Return the next 1 / t.

    It is stable if it is at least `observed_fraction`, the fraction of the squared update that lies on Ω.
    """
    stable_value = _IALM_INVERSE_STEP_MARGIN * observed_fraction
    return min(max(_IALM_INVERSE_STEP_DECAY * inverse_step_size, stable_value), 1.0)
