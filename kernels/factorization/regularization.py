"""The default regularization of the fixed-rank solvers: none for exact data, and empirical Bayes for noisy.

A solver first runs its own, unregularized iteration. If that fits more entries than the model has degrees of
freedom, the data is exact. If it stalls instead, the residual is noise, and `iterate_prior_sweeps` continues
from the last iterate, unless the priors would have a negligible effect.
"""

from collections import abc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.factorization.als_iteration import (
    compute_initial_estimate,
    is_feasible_start,
    iterate_als_sweeps,
)
from kernels.factorization.als_sweeps import ALSState
from kernels.factorization.factor_prior import PriorEstimator
from kernels.factorization.prior_sweeps import balance_model, iterate_prior_sweeps
from kernels.factorization.stagnation import StagnationDetector
from kernels.matrix.complex_embedding import RealSolver
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.solver.steps import Step, iterate_until_stalled

# A fit is exact if its residual is below this fraction of the standard deviation of the data. It is about 10
# times the float32 machine epsilon, so rounding the input to float32 is not noise.
_EXACT_FIT_RESIDUAL = 1e-6

# The unregularized iteration has stalled after this many consecutive steps below the ratio times the
# residual. Empirical.
_UNREGULARIZED_STALL_RATIO = 3e-3
_UNREGULARIZED_STALL_COUNT = 3

# If the priors shrink no coordinate by more than this fraction, they are not applied. They would reduce the
# error by at most about the same fraction.
_NEGLIGIBLE_SHRINKAGE = 0.02

# They are always applied if a row or column has fewer entries than this multiple of the rank. Such a row can
# diverge, which inflates the estimated prior variances. Empirical.
_UNREGULARIZED_MIN_ROW_OVERSAMPLING = 2

# An iterate has diverged if a row or column has this root mean square: twice the bound on the scaled data.
_UNREGULARIZED_MAX_MAGNITUDE = 4.0

# Below this number of entries per degree of freedom, an unregularized fit almost interpolates the noise, so
# the sweeps do not start from it. Empirical.
_PRIOR_START_MIN_OVERSAMPLING = 1.25

# An estimate is near a fixed point if a sweep's step is below this multiple of the residual. The annealed
# sweeps that provide a start end there, or at the maximum number. Empirical.
_PRIOR_START_STALL_RATIO = 0.03
_PRIOR_START_MAX_SWEEPS = 30


def select_regularization(
    steps: RealSolver, rank: int, ridge: float | None, plain: bool = False
) -> RealSolver:
    """Return the solver `steps`, which has no penalty of its own, as the options `ridge` and `plain` ask."""
    if ridge is not None and check_number("ridge", ridge) != 0:
        raise ValueError(f"ridge must be None or 0, got {ridge}. Use als for a fixed positive penalty.")
    if ridge is None and not plain:
        return partial(iterate_regularized, steps=steps, rank=rank)
    return steps


def iterate_regularized(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    *,
    steps: RealSolver,
    rank: int,
    weights: Array | None = None,
    nonnegative: bool = False,
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of the unregularized solver `steps`, and then regularized ones if the data is noisy.

    `rank`, `weights` and `nonnegative` must be those of `steps`.
    """
    estimator = PriorEstimator(observed, rank, weights)
    iterate_sweeps = partial(iterate_prior_sweeps, observed, weights=weights, nonnegative=nonnegative)

    def needs_priors(model: LowRank) -> bool:
        if estimator.min_entry_count < _UNREGULARIZED_MIN_ROW_OVERSAMPLING * rank:
            return True
        estimator.initialize_priors(balance_model(model, nonnegative))
        return estimator.compute_max_shrinkage() > _NEGLIGIBLE_SHRINKAGE

    # A start that is already regularized must not be refitted without its priors.
    if start is not None and is_feasible_start(start, rank, nonnegative) and needs_priors(start):
        sweeps = iterate_sweeps(start)
        step = next(sweeps)
        if step.change < _PRIOR_START_STALL_RATIO * step.residual:
            yield from chain([step], sweeps)
        del sweeps  # Release its copies of the entries.

    # With fewer entries than degrees of freedom, noisy data has an exact fit too.
    if estimator.oversampling >= 1:
        unregularized_steps = steps(observed, start, rng)
        model = yield from _iterate_until_noise_level(observed, unregularized_steps)
        if not needs_priors(model):
            yield from unregularized_steps
        del unregularized_steps
    if (
        estimator.oversampling < _PRIOR_START_MIN_OVERSAMPLING
        or model.compute_magnitude() > _UNREGULARIZED_MAX_MAGNITUDE
    ):
        model = yield from _iterate_annealed_start(observed, start, rng, rank, weights, nonnegative)
        # With very few entries, the annealed penalty removes every term, including an offset.
        constant_model = _fit_constant(observed, weights).pad_with_noise(rank, rng)
        model = min(model, constant_model, key=estimator.compute_squared_residual)
    yield from iterate_sweeps(model)


def _iterate_until_noise_level(
    observed: Observed, steps: Iterator[Step[LowRank]]
) -> abc.Generator[Step[LowRank], None, LowRank]:
    """Yield `steps` until they stall at an inexact fit, and return the last model."""
    mean_fraction = observed.values.sum(dtype=float) ** 2 / (observed.size * observed.norm**2)
    exact_residual = _EXACT_FIT_RESIDUAL * np.sqrt(max(1 - mean_fraction, 0))
    stagnation = StagnationDetector()
    stall_count = 0
    for step in steps:
        if step.residual <= exact_residual:
            yield step
            continue
        yield _require_small_residual(step)
        stall_count = stall_count + 1 if _is_stalled(step) else 0
        if stagnation.record_residual(step.residual) or stall_count == _UNREGULARIZED_STALL_COUNT:
            break
    return step.model


def _is_stalled(step: Step[LowRank]) -> bool:
    """Return whether `step` is small, and belongs to the last stage of its solver.

    Before that stage, the rank is lower or the penalty is not yet zero, and the stopping measure is at least
    ``min(residual, 1)``.
    """
    is_last_stage = step.stopping_measure is not None and step.stopping_measure < min(step.residual, 1)
    return is_last_stage and step.change < _UNREGULARIZED_STALL_RATIO * step.residual


def _iterate_annealed_start(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    rank: int,
    weights: Array | None,
    nonnegative: bool,
) -> abc.Generator[Step[LowRank], None, LowRank]:
    """Yield the sweeps of ALS under its initial, large penalty, and return the last model."""
    als_state = ALSState(observed, weights, nonnegative)
    estimate = compute_initial_estimate(als_state, start, rank, rng, nonnegative)
    sweeps = iterate_als_sweeps(als_state, observed, estimate, 0.0, is_cold_start=True)
    for step in islice(iterate_until_stalled(sweeps, _PRIOR_START_STALL_RATIO), _PRIOR_START_MAX_SWEEPS):
        yield replace(step, can_stop=False)
    return step.model


def _fit_constant(observed: Observed, weights: Array | None) -> LowRank:
    """Return the matrix of rank 1 whose entries all equal the weighted mean of `observed`."""
    row_count, column_count = observed.shape
    mean = np.average(observed.values, weights=weights)
    return LowRank(np.full((row_count, 1), mean, float), np.ones((column_count, 1)))


def _require_small_residual(step: Step[LowRank]) -> Step[LowRank]:
    """Return `step`, changed so that it meets a tolerance only if its residual does."""
    if step.stopping_measure is None:
        return step
    return replace(step, stopping_measure=max(step.stopping_measure, step.residual))
