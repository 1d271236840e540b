"""Choose the rank of a matrix factorization by its validation error."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from math import inf

import numpy as np
from numpy.random import Generator

from algorithms.gauss_newton import gauss_newton
from kernels.data.observed import Observed
from kernels.factorization.als_iteration import iterate_als_sweeps
from kernels.factorization.als_sweeps import ALSState
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import LowRank
from kernels.matrix.rank_continuation import append_terms, select_significant_terms
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import ROUNDING_RESIDUAL
from kernels.solver.early_stopping import EarlyStopping
from kernels.solver.exceptions import capture_warnings
from kernels.solver.steps import Step, iterate_until_stalled

# The validation error of a model, which is 0 if the fit is exact.
type ErrorFunction = Callable[[LowRank], float]

# All constants in this module are empirical.

# Upper limit of the rank.
_MAX_RANK = 300
# One increase of the rank adds at most the current rank plus this many components.
_EXTRA_COMPONENT_COUNT = 5
# The search ends after this many increases without an improvement. One suffices if there are more than the
# given number of entries per factor element, since the sweeps are then reliable.
_MAX_FAILURES = 2
_RELIABLE_ENTRIES_PER_PARAMETER = 10

# At each rank, sweeps run in batches. The next batch runs only if the validation error has fallen to this
# fraction of its previous value, and up to the given number of batches.
_BATCH_IMPROVEMENT_RATIO = 0.95
_MAX_BATCH_COUNT = 40
# The maximum number of sweeps in a batch.
_BATCH_SWEEP_COUNT = 8
# The sweeps have stalled if their relative change is below this fraction of the relative residual.
_STALL_RATIO = 0.05
# With fewer entries per factor element, the sweeps plateau until their ridge penalty is annealed. The stall
# test is then disabled, and the batches are longer.
_UNDERSAMPLED_ENTRIES_PER_PARAMETER = 4.5
_UNDERSAMPLED_BATCH_SWEEP_COUNT = 12
# A relative training residual below this value ends the sweeps and the Gauss-Newton iteration.
_EXACT_RESIDUAL = 1e-6

# The oversampling ratio of a rank is the number of entries over its degrees of freedom. Gauss-Newton is tried
# if the ratio at the rank that the sweeps found is below the first value, or the fit is inexact and the ratio
# at the next rank is below the second, or the error is above the given fraction of that of a zero model.
_LOW_OVERSAMPLING = 2
_LOW_NEXT_OVERSAMPLING = 2.5
_POOR_FIT_ERROR_RATIO = 0.3
# Gauss-Newton tries the ranks whose oversampling ratio is between these values.
_GAUSS_NEWTON_MIN_OVERSAMPLING = 1.2
_GAUSS_NEWTON_MAX_OVERSAMPLING = 3
# These limits bound the cost of Gauss-Newton: on the entries, the identifiable ranks and the iterations.
_GAUSS_NEWTON_MAX_ENTRIES = 1e5
_GAUSS_NEWTON_MAX_RANK_COUNT = 8
_GAUSS_NEWTON_MAX_ITERATIONS = 120


def run_until_stalled(
    steps: Iterator[Step[LowRank]],
    stall_ratio: float,
    max_step_count: int,
    exact_residual: float = ROUNDING_RESIDUAL,
) -> Step[LowRank]:
    """Advance `steps` until they stall, at most `max_step_count` times, and return the last step."""
    limited_steps = islice(iterate_until_stalled(steps, stall_ratio, exact_residual), max_step_count)
    return deque(limited_steps, maxlen=1).pop()


def reduce_rank(model: LowRank, is_acceptable: Callable[[LowRank], bool]) -> LowRank:
    """Drop the smallest component of `model` for as long as the result `is_acceptable`."""
    model = model.balance_factors()
    while model.rank > 1:
        truncated = LowRank(model.left[:, :-1], model.right[:, :-1])
        if not is_acceptable(truncated):
            break
        model = truncated
    return model


def search_rank(training: Observed, compute_error: ErrorFunction, rng: Generator) -> LowRank:
    """Add components, with ALS sweeps after each addition, until the validation error stops falling."""
    als_state = ALSState(training)
    model = LowRank.zeros(training.shape)
    dimension_sum = sum(training.shape)
    max_rank = int(np.clip(training.size / dimension_sum + 1, 1, min(*training.shape, _MAX_RANK)))
    stopping = EarlyStopping(model, _MAX_FAILURES, keep_marginal_improvements=True)
    while model.rank < max_rank and not stopping.should_stop and stopping.best_error > 0:
        residuals = compute_residual(training, model.left, model.right)
        max_new_components = min(max_rank - model.rank, _EXTRA_COMPONENT_COUNT + model.rank)
        components = select_significant_terms(training, residuals, model.rank, max_new_components, rng)
        model = append_terms(training, model, residuals, components)
        model, error = _fit_at_fixed_rank(als_state, training, model, compute_error)
        is_reliable = training.size > _RELIABLE_ENTRIES_PER_PARAMETER * model.rank * dimension_sum
        stopping.record_error(model, error, failure_weight=_MAX_FAILURES if is_reliable else 1)
    return stopping.best_model


def _fit_at_fixed_rank(
    als_state: ALSState, training: Observed, start: LowRank, compute_error: ErrorFunction
) -> tuple[LowRank, float]:
    """Run batches of sweeps from `start`. Return the best model and its validation error."""
    if training.size < _UNDERSAMPLED_ENTRIES_PER_PARAMETER * start.rank * sum(training.shape):
        stall_ratio = 0.0
        sweep_count = _UNDERSAMPLED_BATCH_SWEEP_COUNT
    else:
        stall_ratio = _STALL_RATIO
        sweep_count = _BATCH_SWEEP_COUNT
    steps = iterate_als_sweeps(als_state, training, start, 0, is_cold_start=True)
    best_model = start
    best_error = inf
    for _ in range(_MAX_BATCH_COUNT):
        # A batch ends at twice the stall ratio, so that the error is checked before the sweeps stall.
        step = run_until_stalled(steps, 2 * stall_ratio, sweep_count, _EXACT_RESIDUAL)
        previous_error = best_error
        error = compute_error(step.model)
        if error <= best_error:
            best_model = step.model
            best_error = error
        is_exact = step.residual < _EXACT_RESIDUAL or best_error == 0
        has_stalled = step.change < stall_ratio * step.residual
        if is_exact or has_stalled or best_error > _BATCH_IMPROVEMENT_RATIO * previous_error:
            break
    return best_model, best_error


def find_exact_fit(training: Observed, als_model: LowRank, compute_error: ErrorFunction) -> LowRank | None:
    """Return an exact fit by Gauss-Newton, or None if there is none or the attempt is not worth its cost.

    With few entries, ALS can miss an exact fit, or reach it only above the minimal rank.
    """
    ranks = np.arange(1, min(training.shape) + 1)
    oversampling = training.size / (ranks * (sum(training.shape) - ranks))
    is_identifiable = oversampling > _GAUSS_NEWTON_MIN_OVERSAMPLING
    if training.size > _GAUSS_NEWTON_MAX_ENTRIES or is_identifiable.sum() > _GAUSS_NEWTON_MAX_RANK_COUNT:
        return None
    if not _is_als_unreliable(als_model, oversampling, compute_error):
        return None
    for rank in ranks[is_identifiable & (oversampling < _GAUSS_NEWTON_MAX_OVERSAMPLING)]:
        with capture_warnings():
            fit = gauss_newton(
                training,
                rank,
                ridge=0,
                tol=_EXACT_RESIDUAL,
                max_iter=_GAUSS_NEWTON_MAX_ITERATIONS,
                progress=False,
            )
        if compute_error(fit.model) == 0:
            return fit.model
    return None


def _is_als_unreliable(model: LowRank, oversampling: Array, compute_error: ErrorFunction) -> bool:
    """Return whether ALS may have missed an exact fit. ``oversampling[k]`` is the ratio at rank k + 1."""
    if oversampling[model.rank - 1] < _LOW_OVERSAMPLING:
        return True
    error = compute_error(model)
    next_oversampling = oversampling[min(model.rank, oversampling.size - 1)]
    if error != 0 and next_oversampling < _LOW_NEXT_OVERSAMPLING:
        return True
    return error > _POOR_FIT_ERROR_RATIO * compute_error(LowRank.zeros(model.shape))
