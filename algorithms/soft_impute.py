"""Least squares with a nuclear-norm penalty (Mazumder, Hastie and Tibshirani, 2010)."""

from collections import abc
from collections.abc import Iterable, Iterator
from functools import partial
from math import inf, sqrt
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.factorization.als_sweeps import ALSState
from kernels.linalg.reductions import compute_norm_and_distance
from kernels.linalg.sparse_products import compute_residual, multiply_sparse, sample_product
from kernels.linalg.tall_matrices import dot
from kernels.matrix.complex_embedding import iterate_embedded
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.partial_svd import (
    KrylovEstimate,
    LowRankPlusSparse,
    SingularTriplets,
    compute_krylov_triplets,
    resize_basis,
)
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.solver.driver import SolverOptions, iterate, resolve_tol
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# The defaults of tol and max_iter. Empirical.
_SOFT_IMPUTE_DEFAULT_TOL = 5e-4
_SOFT_IMPUTE_DEFAULT_MAX_ITER = 10_000

# The width of the Lanczos block: its initial and smallest values, and its upper limit. That limit is a
# multiple of the entries per row and column, so that memory follows the data, within a range. Empirical.
_SOFT_IMPUTE_INITIAL_BLOCK_WIDTH = 16
_SOFT_IMPUTE_MIN_BLOCK_WIDTH = 4
_SOFT_IMPUTE_BLOCK_LIMIT_FACTOR = 4
_SOFT_IMPUTE_BLOCK_LIMIT_RANGE = (8, 64)
# Far from the optimum, the block shrinks if it gives fewer new terms than this fraction of it. Empirical.
_SOFT_IMPUTE_MIN_BLOCK_USAGE = 0.75

# The range of the number of Lanczos steps. Empirical.
_SOFT_IMPUTE_MIN_LANCZOS_STEPS = 3
_SOFT_IMPUTE_MAX_LANCZOS_STEPS = 30
# A singular value clearly exceeds the penalty if the relative excess is this multiple of tol. Empirical.
_SOFT_IMPUTE_CLEAR_EXCESS = 10
# The remaining increase of a Lanczos estimate is taken to be this multiple of its last increase. Empirical.
_SOFT_IMPUTE_EXTRAPOLATION_FACTOR = 10

# An iterate is far from the optimum if its residual's spectral norm exceeds this multiple of the penalty.
# Otherwise a term is added if its relative excess over the penalty is above this fraction of tol. Empirical.
_SOFT_IMPUTE_FAR_RATIO = 1.2
_SOFT_IMPUTE_MIN_EXCESS = 0.25
# The lower limit of a diagonal entry of the Hessian in the Newton step. Empirical.
_SOFT_IMPUTE_MIN_CURVATURE = 1e-12
# The full Newton step is taken if the optimal step size exceeds this. It decreases a quadratic objective from
# 0.5 on; the margin is empirical.
_SOFT_IMPUTE_FULL_STEP_THRESHOLD = 0.6

# The ALS sweeps of one round: their limit, and the number after which slow convergence ends them, with and
# without new terms. Convergence is slow if the ratio of successive changes exceeds the last value. Empirical.
_SOFT_IMPUTE_MAX_SWEEPS = 29
_SOFT_IMPUTE_MIN_SWEEPS_WITH_NEW_TERMS = 2
_SOFT_IMPUTE_MIN_SWEEPS_WITHOUT_NEW_TERMS = 12
_SOFT_IMPUTE_SLOW_CONVERGENCE_RATE = 0.4
# Scales the step tolerance of the sweeps, so that such a step changes the gap by less than tol. Empirical.
_SOFT_IMPUTE_STEP_TOLERANCE_FACTOR = 3


def soft_impute(data: ObservedLike, penalty: float, **options: Unpack[SolverOptions]) -> Completion[LowRank]:
    r"""Complete a matrix by least squares with a nuclear norm penalty.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real or complex matrix :math:`M`. NaN marks a missing entry; see `observe` for the other formats.
    penalty : float
        The positive weight :math:`\lambda`, in the units of the data. For noise with standard deviation
        :math:`\sigma` at sampling density :math:`p`, try :math:`\sigma \sqrt{p} (\sqrt{m} + \sqrt{n})`.
        `soft_impute_path` fits several values.
    **options
        ``tol`` (default 5e-4, on the relative duality gap), ``max_iter`` (default 10000), ``start``,
        ``seed``, ``callback`` and ``progress``; see `SolverOptions`.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank`, or a `ComplexLowRank` for complex data. `penalty` determines the rank.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    The objective is :math:`\|P_\Omega(X - M)\|^2 / 2 + \lambda \|X\|_*`. A matrix :math:`X` is optimal when
    its residual :math:`R` has :math:`\|R\|_2 \le \lambda`, with equality on the singular vectors of
    :math:`X`. Each round adds the singular vectors of :math:`R` that violate this bound, removes the terms
    that do not attain it, and then runs sweeps of `als` with ridge :math:`\lambda`, which has the same
    minimizer [2]_. That replaces the thresholded SVD of [1]_, which needs hundreds of iterations. The duality
    gap needs :math:`\|R\|_2`, which is estimated by block Lanczos.

    ``rankfill export soft_impute`` writes this method as one standalone file.

    References
    ----------
    .. [1] R. Mazumder, T. Hastie, R. Tibshirani, "Spectral regularization algorithms for learning large
       incomplete matrices", JMLR 11, 2010.
    .. [2] T. Hastie, R. Mazumder, J. Lee, R. Zadeh, "Matrix completion and low-rank SVD via fast alternating
       least squares", JMLR 16, 2015, arXiv:1410.2596.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.soft_impute(data, penalty=0.1)
    >>> result.model.rank
    2
    >>> np.allclose(result.filled(), truth, atol=0.2)
    True
    """
    observed = observe(data, ndim=2)
    penalty = check_number("penalty", penalty, strict=True)
    return _solve_soft_impute(observed, penalty, "soft_impute", **options)


def soft_impute_path(
    data: ObservedLike, penalties: Iterable[float], **options: Unpack[SolverOptions]
) -> list[Completion[LowRank]]:
    """Run `soft_impute` at several penalties, each warm-started from the next larger one.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real or complex matrix. NaN marks a missing entry; see `observe` for the other input formats.
    penalties : iterable of float
        Positive penalties, in the units of the data and in any order.
    **options
        ``tol`` (default 5e-4, on the relative duality gap), ``max_iter`` (default 10000), ``start``,
        ``seed``, ``callback`` and ``progress``; see `SolverOptions`. ``start`` applies to the largest
        penalty, and the others to each fit.

    Returns
    -------
    list of Completion
        One result for each of `penalties`, in the same order.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> results = rankfill.soft_impute_path(data, penalties=[1, 1000])
    >>> [result.model.rank for result in results]
    [2, 0]
    """
    observed = observe(data, ndim=2)
    checked_penalties = [check_number("penalty", penalty, strict=True) for penalty in penalties]
    results = {}
    for penalty in sorted(set(checked_penalties), reverse=True):
        results[penalty] = _solve_soft_impute(observed, penalty, "soft_impute_path", **options)
        options["start"] = results[penalty]
    return [results[penalty] for penalty in checked_penalties]


@reduce_offset(FREE_RANK_OFFSETS)
def _solve_soft_impute(
    observed: Observed, penalty: float, solver_name: str, /, **options: Unpack[SolverOptions]
) -> Completion[LowRank]:
    """Fit one `penalty`, in the units of the data. An unknown keyword is reported against `solver_name`."""
    tol = resolve_tol(options, _SOFT_IMPUTE_DEFAULT_TOL)
    method = partial(_iterate_soft_impute, penalty=penalty / observed.scale, tol=tol)
    if observed.is_complex:
        method = partial(iterate_embedded, method)
    return iterate(
        method,
        observed,
        solver_name=solver_name,
        default_tol=_SOFT_IMPUTE_DEFAULT_TOL,
        default_max_iter=_SOFT_IMPUTE_DEFAULT_MAX_ITER,
        **options,
    )


def _iterate_soft_impute(
    observed: Observed, start: LowRank | None, rng: Generator, penalty: float, tol: float
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of each round: an optimality check, an update of the terms, and ALS sweeps."""
    als_state = ALSState(observed)
    model = LowRank.zeros(observed.shape) if start is None else start
    width_limit = _SOFT_IMPUTE_BLOCK_LIMIT_FACTOR * observed.size / sum(observed.shape)
    max_block_width = int(np.clip(width_limit, *_SOFT_IMPUTE_BLOCK_LIMIT_RANGE))
    block_width = min(max_block_width, _SOFT_IMPUTE_INITIAL_BLOCK_WIDTH)
    block = resize_basis(model.right[:, :0], block_width, observed.shape, rng)
    should_stop = partial(_has_estimate_converged, penalty=penalty, tol=tol)
    previous_residuals = None
    while True:
        # Check optimality: find the leading singular triplets of the residual outside those of the model.
        triplets = SingularTriplets(*model.svd())
        residuals = compute_residual(observed, model.left, model.right)
        residual_matrix = LowRankPlusSparse.from_sparse(observed, residuals)
        spectrum = compute_krylov_triplets(residual_matrix, triplets, block, should_stop)
        if previous_residuals is not None:
            residual, change = compute_norm_and_distance(residuals, previous_residuals, observed.norm)
            gap = _compute_duality_gap(observed, residuals, triplets.s.sum(), spectrum.spectral_norm, penalty)
            yield Step(model, residual=residual, change=change, stopping_measure=gap)
        previous_residuals = residuals

        is_far_from_optimum = spectrum.spectral_norm > _SOFT_IMPUTE_FAR_RATIO * penalty
        new_triplets = _select_violating_triplets(spectrum, penalty, tol, is_far_from_optimum)
        new_count = new_triplets.s.size
        model = _update_singular_values(observed, triplets, spectrum.deflated_diagonal, new_triplets, penalty)

        if model.rank > 0:
            step_tolerance = (
                _SOFT_IMPUTE_STEP_TOLERANCE_FACTOR * tol * penalty / (observed.norm * sqrt(observed.density))
            )
            model = yield from _iterate_ridge_sweeps(als_state, model, penalty, new_count > 0, step_tolerance)

        # Warm-start half of the next Lanczos block from the singular vectors that were not added.
        if is_far_from_optimum and new_count < _SOFT_IMPUTE_MIN_BLOCK_USAGE * block.shape[1]:
            block_width = new_count // 2
        else:
            block_width = 2 * new_count
        block_width = min(max(block_width, _SOFT_IMPUTE_MIN_BLOCK_WIDTH), max_block_width)
        unused_vectors = spectrum.triplets.v[:, new_count : new_count + block_width // 2]
        block = resize_basis(unused_vectors, block_width, observed.shape, rng)


def _has_estimate_converged(estimates: list[float], penalty: float, tol: float) -> bool:
    """Return whether increasing `estimates` of a singular value clearly exceed `penalty`, or never will."""
    if len(estimates) < _SOFT_IMPUTE_MIN_LANCZOS_STEPS:
        return False
    if len(estimates) >= _SOFT_IMPUTE_MAX_LANCZOS_STEPS:
        return True
    if estimates[-1] > penalty * (1 + _SOFT_IMPUTE_CLEAR_EXCESS * tol):
        return True
    remaining_increase = _SOFT_IMPUTE_EXTRAPOLATION_FACTOR * (estimates[-1] - estimates[-2])
    return remaining_increase <= max(penalty - estimates[-1], tol * penalty)


def _compute_duality_gap(
    observed: Observed, residuals: Array, nuclear_norm: float, spectral_norm: float, penalty: float
) -> float:
    """Return the relative duality gap, given the model's `nuclear_norm` and the residual's `spectral_norm`.

    The dual point is the best multiple of the residual whose spectral norm is at most `penalty`.
    """
    squared_norm = dot(residuals, residuals)
    if squared_norm == 0:
        return 1.0 if nuclear_norm > 0 else 0.0
    inner_product = dot(residuals, observed.values)
    max_feasible_scale = penalty / spectral_norm if spectral_norm != 0 else 1.0
    scale = min(max_feasible_scale, inner_product / squared_norm)
    primal_objective = squared_norm / 2 + penalty * nuclear_norm
    dual_objective = scale * inner_product - scale * scale * squared_norm / 2
    return 1 - dual_objective / primal_objective


def _select_violating_triplets(
    spectrum: KrylovEstimate, penalty: float, tol: float, is_far_from_optimum: bool
) -> SingularTriplets:
    """Return the triplets of the residual that exceed `penalty` by enough to be added to the model."""
    if is_far_from_optimum:
        # The sampling noise of a large term inflates the others, so select only those of comparable size.
        threshold = (penalty + spectrum.spectral_norm) / 2
    else:
        threshold = penalty * (1 + _SOFT_IMPUTE_MIN_EXCESS * tol)
    u, s, v = spectrum.triplets
    count = int(np.sum(s > threshold))
    return SingularTriplets(u[:, :count], s[:count], v[:, :count])


def _update_singular_values(
    observed: Observed,
    triplets: SingularTriplets,
    residual_diagonal: Array,
    new_triplets: SingularTriplets,
    penalty: float,
) -> LowRank:
    """Take a projected Newton step in the singular values, which ALS changes only slowly near zero.

    `residual_diagonal` is the diagonal of Uᵀ R V, for the residual R and the model's `triplets`. The terms of
    `new_triplets` start at zero. Terms that end at zero are removed.
    """
    u = np.hstack([triplets.u, new_triplets.u])
    v = np.hstack([triplets.v, new_triplets.v])
    s = np.r_[triplets.s, np.zeros_like(new_triplets.s)]
    if s.size == 0:
        return LowRank(u, v)
    negative_gradient = np.r_[residual_diagonal, new_triplets.s] - penalty
    curvatures = np.einsum("ik,ik->k", u * u, multiply_sparse(observed, np.ones(observed.size), v * v))
    step = np.maximum(negative_gradient / np.maximum(curvatures, _SOFT_IMPUTE_MIN_CURVATURE), -s)

    sampled_step = sample_product(observed, u * step, v)
    step_curvature = max(dot(sampled_step, sampled_step), FLOAT64_MIN_DENOMINATOR)
    optimal_step_size = dot(step, negative_gradient) / step_curvature
    if optimal_step_size > _SOFT_IMPUTE_FULL_STEP_THRESHOLD:
        s += step
    else:
        s += optimal_step_size * step
    is_positive = s > 0
    roots = np.sqrt(s[is_positive])
    return LowRank(u[:, is_positive] * roots, v[:, is_positive] * roots)


def _iterate_ridge_sweeps(
    als_state: ALSState, model: LowRank, ridge: float, has_new_terms: bool, step_tolerance: float
) -> abc.Generator[Step[LowRank], None, LowRank]:
    """Yield ALS sweeps from `model`, and return the last iterate.

    They end when the predicted next change is at most `step_tolerance`, or when convergence becomes slow.
    """
    if has_new_terms:
        min_sweeps = _SOFT_IMPUTE_MIN_SWEEPS_WITH_NEW_TERMS
    else:
        min_sweeps = _SOFT_IMPUTE_MIN_SWEEPS_WITHOUT_NEW_TERMS
    als_state.reset_factors(model)
    previous_change = inf
    for sweep_count in range(1, _SOFT_IMPUTE_MAX_SWEEPS + 1):
        residual, change = als_state.run_sweep(ridge)
        model = als_state.get_model()
        yield Step(model, residual=residual, change=change, can_stop=False)

        predicted_change = change
        if sweep_count > 1:
            predicted_change = change * min(change / previous_change, 1)
        is_slow = change > _SOFT_IMPUTE_SLOW_CONVERGENCE_RATE * previous_change
        if predicted_change <= step_tolerance or (is_slow and sweep_count >= min_sweeps):
            break
        previous_change = change
    return model
