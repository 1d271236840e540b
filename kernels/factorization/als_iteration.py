"""The outer loop of alternating least squares (ALS), its starting point, and its stopping measure."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.factorization.als_sweeps import ALSState
from kernels.factorization.outlier_resets import OutlierResets
from kernels.factorization.ridge_annealing import RidgeAnnealing
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.solver.steps import Step

# The default bound on the stopping measure. Empirical: float32 sweeps can reach it.
ALS_DEFAULT_TOL = 1e-6

# The weights of the two convergence tests in the stopping measure. Empirical.
_ALS_RESIDUAL_WEIGHT = 2
_ALS_STATIONARITY_WEIGHT = 100


def compute_initial_estimate(
    als_state: ALSState, start: LowRank | None, rank: int, rng: Generator, nonnegative: bool = False
) -> LowRank:
    """Return factors with `rank` columns: those of `start`, or by default a spectral initialization."""
    if start is None:
        estimate = als_state.compute_spectral_init(rank, rng)
    elif nonnegative and is_feasible_start(start, rank, nonnegative):
        return start
    else:
        estimate = start.balance_factors(rank).pad_with_noise(rank, rng)
    return _select_nonnegative_parts(estimate) if nonnegative else estimate


def is_feasible_start(start: LowRank, rank: int, nonnegative: bool) -> bool:
    """Return whether `start` has the given `rank` and satisfies the constraint `nonnegative`."""
    return start.rank == rank and not (nonnegative and min(start.left.min(), start.right.min()) < 0)


def _select_nonnegative_parts(model: LowRank) -> LowRank:
    """Replace each term u vᵀ by u₊ v₊ᵀ or u₋ v₋ᵀ, whichever is larger: the positive or the negative parts."""

    def compute_positive_norms(factor: Array) -> Array:
        return np.linalg.norm(factor.clip(0), axis=0)

    positive_norms = compute_positive_norms(model.left) * compute_positive_norms(model.right)
    negative_norms = compute_positive_norms(-model.left) * compute_positive_norms(-model.right)
    signs = np.where(positive_norms >= negative_norms, 1, -1)
    return LowRank((signs * model.left).clip(0), (signs * model.right).clip(0))


def iterate_als_sweeps(
    als_state: ALSState, observed: Observed, start: LowRank, ridge: float, is_cold_start: bool
) -> Iterator[Step[LowRank]]:
    """Yield the estimate after each sweep from `start`, with a ridge penalty that is annealed to `ridge`.

    `is_cold_start` is True if `start` is only a rough estimate. Otherwise the first sweep has no additional
    penalty.
    """
    als_state.reset_factors(start)
    annealing = RidgeAnnealing(observed, als_state.norm)
    outlier_resets = OutlierResets(als_state.reset_outlier_rows)
    residual = als_state.initial_error_estimate if is_cold_start else 0.0
    while True:
        annealed_ridges = annealing.compute_ridges(residual, als_state.compute_term_norms())
        ridges = np.maximum(annealed_ridges, ridge)
        residual, change = als_state.run_sweep(ridges)
        stopping_measure = compute_als_stopping_measure(residual, change, ridges.max() == ridge)
        yield Step(als_state.get_model(), residual=residual, change=change, stopping_measure=stopping_measure)
        # After a reset, the penalty stays at its level for the sweep that refits the reset rows.
        was_reset = annealing.is_active and outlier_resets.reset_if_stalled(residual, change)
        if not was_reset:
            annealing.decay_if_stalled(residual, change)


def compute_als_stopping_measure(residual: float, change: float, has_final_ridge: bool) -> float:
    """Return a value that is small if the fit is exact, or if it is stationary at the requested penalty."""
    stationarity = 1.0
    if has_final_ridge and residual != 0:
        stationarity = _ALS_STATIONARITY_WEIGHT * (change / residual) ** 2
    return min(_ALS_RESIDUAL_WEIGHT * residual, stationarity)
