"""The low-rank candidates for matrices. Their memory is proportional to the number of observed entries."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from algorithms.als import als
from algorithms.gauss_newton import gauss_newton
from kernels.data.observed import Observed
from kernels.factorization.als_iteration import iterate_als_sweeps
from kernels.factorization.als_sweeps import ALSState
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR
from kernels.solver.driver import iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from rankfill.auto.candidates.base import CandidateFamily, CandidateKey, KeyedMembers, SearchResult
from rankfill.auto.candidates.rank_search import find_exact_fit, reduce_rank, run_until_stalled, search_rank
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.validation import ValidationSet
from rankfill.preprocessing.scaling import ColumnScaler, fit_column_scaler, pool_deviations

# All constants in this module are empirical.

# Centering can raise the rank. The rank search centers only the columns whose mean exceeds this many standard
# deviations, since such a mean would take up most of the floating-point precision.
_CENTERING_THRESHOLD = 30
# Noisy data is also tried centered if the mean squared z-statistic of the column means exceeds this value.
_MEAN_SIGNIFICANCE_THRESHOLD = 4
# A column's noise estimate is at least this fraction of the median estimate, plus the absolute minimum.
_MIN_RELATIVE_NOISE = 0.05
_MIN_ABSOLUTE_NOISE = 1e-7

# The strengths of the Gaussian prior, tried in order while the error falls to the given fraction or below.
_PRIOR_STRENGTHS = 1.0, 2.0, 4.0, 8.0, 16.0
_PRIOR_IMPROVEMENT_RATIO = 0.998
# The stall ratio and the sweep limit for each strength.
_PRIOR_STALL_RATIO = 0.05
_PRIOR_MAX_SWEEPS = 8
# The stopping measure divides the change by the relative residual, or by this value if that is larger.
_PRIOR_MIN_RESIDUAL = 1e-4
# Components are dropped while the error stays within this multiple of the best error.
_TRUNCATION_ERROR_RATIO = 1.004

# The ridge candidate is tried from this rank, unless the smallest singular value exceeds the given multiple
# of the spectral norm of the noise. Its rank is the last multiple of the searched rank.
_RIDGE_MIN_RANK = 4
_RIDGE_MAX_SIGNAL_TO_NOISE = 2
_RIDGE_RANK_MULTIPLE = 2
# The ridge penalties as fractions of the spectral norm of the noise, tried in order while the error falls to
# the given fraction or below.
_RIDGE_FRACTIONS = 0.6, 0.36, 0.22, 0.13, 0.08
_RIDGE_IMPROVEMENT_RATIO = 0.99
# The stall ratio and the sweep limit for each penalty.
_RIDGE_STALL_RATIO = 0.03
_RIDGE_MAX_SWEEPS = 12

# Above this fraction of the shorter dimension, a fit absorbs too much of an outlier to reveal it.
_SCORING_MAX_RANK_FRACTION = 0.3

# The solver options of the refits.
_EXACT_REFIT_TOLERANCE = 1e-10
_EXACT_REFIT_MAX_ITERATIONS = 500
_PRIOR_REFIT_TOLERANCE = 0.01
_RIDGE_REFIT_TOLERANCE = 0.03
# The stall ratio and the sweep limit of the annealed sweeps that initialize a refit with no warm start.
_COLD_START_STALL_RATIO = 0.05
_COLD_START_MAX_SWEEPS = 40


class RidgeSettings(NamedTuple):
    """The `model` of the ridge candidate, and its penalty as a `fraction` of the noise's spectral norm."""

    model: LowRank
    fraction: float

    @property
    def key(self) -> CandidateKey:
        return CandidateKey("low_rank", "ridge", f"rank {self.model.rank} with ridge {self.fraction:g}")


@dataclass(frozen=True, eq=False)
class LowRankSettings:
    """The result of the low-rank search.

    Attributes
    ----------
    scaler : ColumnScaler
        The units of the models. For noisy data, the noise has standard deviation 1 in every column.
    model : LowRank
        The fit to the training entries of the search.
    exact_solver : callable or None
        The solver that fits the data exactly, or None for noisy data.
    prior_strength : float
        For noisy data, the noise variance that the Gaussian prior assumes.
    ridge : RidgeSettings or None
        The settings of the ridge candidate, if there is one.
    """

    scaler: ColumnScaler
    model: LowRank
    exact_solver: Callable[..., Completion[LowRank]] | None = None
    prior_strength: float = _PRIOR_STRENGTHS[0]
    ridge: RidgeSettings | None = None

    @property
    def is_exact(self) -> bool:
        return self.exact_solver is not None

    @property
    def key(self) -> CandidateKey:
        label = f"rank {self.model.rank}"
        if not self.is_exact:
            label += f" with prior {self.prior_strength:g}"
        return CandidateKey("low_rank", "searched_rank", label)

    def make_member(self, model: LowRank) -> EnsembleMember:
        """Return the ensemble member for a `model` in the units of `scaler`."""
        return EnsembleMember(model, self.scaler, noise_std=0.0 if self.is_exact else 1.0)


class LowRankFamily(CandidateFamily[LowRankSettings]):
    """A factorization at the rank with the lowest validation error.

    Noisy data gets a Gaussian prior on the factors. If the singular values decay into the noise, there is a
    second candidate with a higher rank and one ridge penalty for all components.
    """

    def search(
        self, training: Observed, validation: ValidationSet, rng: Generator
    ) -> SearchResult[LowRankSettings]:
        standard_scaler = fit_column_scaler(training)
        settings = _choose_rank(training, standard_scaler, validation, rng)
        if not settings.is_exact:
            settings = _choose_prior(training, settings, standard_scaler, validation)
            settings = replace(settings, ridge=_choose_ridge(training, settings, validation, rng))
        residuals = {settings.key: validation.compute_residuals(settings.make_member(settings.model))}
        if settings.ridge is not None:
            ridge_member = settings.make_member(settings.ridge.model)
            residuals[settings.ridge.key] = validation.compute_residuals(ridge_member)
        return SearchResult(settings, residuals)

    def refit(
        self,
        training: Observed,
        settings: LowRankSettings,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        transformed = settings.scaler.transform_for_solver(training)
        if settings.exact_solver is not None:
            fit = settings.exact_solver(
                transformed,
                max(settings.model.rank, 1),
                start=settings.model,
                tol=_EXACT_REFIT_TOLERANCE,
                max_iter=_EXACT_REFIT_MAX_ITERATIONS,
                progress=False,
            )
        else:
            method = partial(_iterate_refit, settings=settings)
            start = settings.model if warm_start else None
            fit = iterate(method, transformed, start=start, tol=_PRIOR_REFIT_TOLERANCE, progress=False)
        yield settings.key, settings.make_member(fit.model)

        ridge = settings.ridge
        if ridge is not None and ridge.key in keys:
            ridge_fit = als(
                transformed,
                ridge.model.rank,
                ridge=ridge.fraction * training.noise_spectral_norm,
                start=ridge.model if warm_start else fit.model,
                tol=_RIDGE_REFIT_TOLERANCE,
                progress=False,
            )
            yield ridge.key, settings.make_member(ridge_fit.model)

    def get_scoring_member(self, settings: LowRankSettings) -> EnsembleMember | None:
        if not 0 < settings.model.rank <= _SCORING_MAX_RANK_FRACTION * min(settings.model.shape):
            return None
        return settings.make_member(settings.model)


def _choose_rank(
    training: Observed, standard_scaler: ColumnScaler, validation: ValidationSet, rng: Generator
) -> LowRankSettings:
    """Search for the rank, and determine whether a solver fits the data exactly."""
    has_large_mean = np.abs(standard_scaler.center) > _CENTERING_THRESHOLD * standard_scaler.scale
    # A zero center keeps the sign of the mean, as in the models that earlier versions saved.
    center = np.where(has_large_mean, standard_scaler.center, np.copysign(0.0, standard_scaler.center))
    scaler = replace(standard_scaler, center=center)
    transformed = scaler.transform_for_solver(training)
    # The sweeps run without the driver, so the solver's scale moves into the scaler.
    scaler = replace(scaler, scale=scaler.scale * transformed.scale)
    transformed = replace(transformed, scale=1.0)

    def compute_error(model: LowRank) -> float:
        """Return the validation error of `model`, or 0 if the fit is exact."""
        residuals = validation.compute_residuals(EnsembleMember(model, scaler))
        if validation.is_exact(residuals):
            return 0.0
        return float(np.linalg.norm(validation.error_weights * residuals))

    def is_exact(model: LowRank) -> bool:
        return compute_error(model) == 0

    als_model = search_rank(transformed, compute_error, rng)
    gauss_newton_model = find_exact_fit(transformed, als_model, compute_error)
    if gauss_newton_model is not None:
        return LowRankSettings(scaler, reduce_rank(gauss_newton_model, is_exact), exact_solver=gauss_newton)
    if is_exact(als_model):
        return LowRankSettings(scaler, reduce_rank(als_model, is_exact), exact_solver=als)
    return LowRankSettings(scaler, als_model)


def _equalize_noise(training: Observed, settings: LowRankSettings) -> LowRankSettings:
    """Rescale the columns of `settings` so that the residuals of each have standard deviation 1."""
    model = settings.model
    counts = training.column_counts
    squared_residuals = compute_residual(settings.scaler.transform(training), model.left, model.right) ** 2
    square_sums = np.bincount(training.cols, squared_residuals, counts.size)
    degrees_of_freedom = np.maximum(counts - model.rank, 0)
    noise_stds = pool_deviations(np.sqrt(square_sums / counts.clip(1)), degrees_of_freedom)
    noise_stds = noise_stds.clip(_MIN_RELATIVE_NOISE * np.median(noise_stds) + _MIN_ABSOLUTE_NOISE)
    scaler = replace(settings.scaler, scale=settings.scaler.scale * noise_stds)
    return LowRankSettings(scaler, LowRank(model.left, model.right / noise_stds[:, None]))


def _center_columns(settings: LowRankSettings, column_means: Array) -> LowRankSettings:
    """Express the model of `settings` relative to `column_means`, which takes one more component."""
    model = settings.model
    offsets = (settings.scaler.center - column_means) / settings.scaler.scale
    left = np.column_stack([model.left, np.ones(len(model.left))])
    right = np.column_stack([model.right, offsets])
    centered_model = LowRank(left, right).balance_factors(min(model.shape))
    return LowRankSettings(replace(settings.scaler, center=column_means), centered_model)


def _choose_prior(
    training: Observed, initial: LowRankSettings, standard_scaler: ColumnScaler, validation: ValidationSet
) -> LowRankSettings:
    """Equalize the noise of the columns, then choose the centering and the strength of the prior."""
    uncentered = _equalize_noise(training, initial)
    starts = [uncentered]
    standardized_means = (uncentered.scaler.center - standard_scaler.center) / standard_scaler.scale
    if np.mean(training.column_counts * standardized_means**2) > _MEAN_SIGNIFICANCE_THRESHOLD:
        starts.append(_center_columns(uncentered, standard_scaler.center))

    best = uncentered
    best_error = inf
    for start in starts:
        for settings, error in _generate_prior_fits(training, start, validation):
            if error < best_error:
                best = settings
                best_error = error

    def is_acceptable(model: LowRank) -> bool:
        return validation.compute_error(best.make_member(model)) <= _TRUNCATION_ERROR_RATIO * best_error

    return replace(best, model=reduce_rank(best.model, is_acceptable))


def _generate_prior_fits(
    training: Observed, start: LowRankSettings, validation: ValidationSet
) -> Iterator[tuple[LowRankSettings, float]]:
    """Yield the fit and its validation error for increasing prior strengths, while that error falls."""
    model = start.model
    if model.rank == 0:
        return
    transformed = start.scaler.transform(training)
    als_state = ALSState(transformed)
    previous_error = inf
    for strength in _PRIOR_STRENGTHS:
        steps = _iterate_with_prior(als_state, transformed, model, strength)
        model = run_until_stalled(steps, _PRIOR_STALL_RATIO, _PRIOR_MAX_SWEEPS).model
        error = validation.compute_error(start.make_member(model))
        if error > _PRIOR_IMPROVEMENT_RATIO * previous_error:
            return
        yield replace(start, model=model, prior_strength=strength), error
        previous_error = error


def _choose_ridge(
    training: Observed, settings: LowRankSettings, validation: ValidationSet, rng: Generator
) -> RidgeSettings | None:
    """Choose the penalty of the ridge candidate, or return None if that candidate does not apply."""
    if settings.model.rank < _RIDGE_MIN_RANK:
        return None
    noise_norm = training.noise_spectral_norm
    singular_values = settings.model.svd()[1]
    if singular_values[-1] * training.density > _RIDGE_MAX_SIGNAL_TO_NOISE * noise_norm:
        return None

    transformed = settings.scaler.transform(training)
    als_state = ALSState(transformed)
    rank = min(_RIDGE_RANK_MULTIPLE * settings.model.rank, *training.shape)
    model = settings.model.pad_with_noise(rank, rng)
    best = None
    best_error = inf
    for fraction in _RIDGE_FRACTIONS:
        steps = iterate_als_sweeps(als_state, transformed, model, fraction * noise_norm, is_cold_start=False)
        model = run_until_stalled(steps, _RIDGE_STALL_RATIO, _RIDGE_MAX_SWEEPS).model
        error = validation.compute_error(settings.make_member(model))
        if error > _RIDGE_IMPROVEMENT_RATIO * best_error:
            break
        best = RidgeSettings(model, fraction)
        best_error = error
    return best if best_error < inf else None


def _iterate_refit(
    observed: Observed, start: LowRank | None, rng: Generator, *, settings: LowRankSettings
) -> Iterator[Step[LowRank]]:
    """Return the sweeps that refit noisy data at the rank and the prior strength of `settings`."""
    als_state = ALSState(observed)
    rank = max(settings.model.rank, 1)
    if start is None:
        model = als_state.compute_spectral_init(rank, rng).pad_with_noise(rank, rng)
        # The prior alone can be too weak to stabilize the first sweeps.
        steps = iterate_als_sweeps(als_state, observed, model, 0, is_cold_start=True)
        model = run_until_stalled(steps, _COLD_START_STALL_RATIO, _COLD_START_MAX_SWEEPS).model
    else:
        model = start.pad_with_noise(rank, rng)
    noise_std = 1.0 / observed.scale
    return _iterate_with_prior(als_state, observed, model, settings.prior_strength * noise_std**2)


def _iterate_with_prior(
    als_state: ALSState, observed: Observed, start: LowRank, noise_variance: float
) -> Iterator[Step[LowRank]]:
    """Yield ALS sweeps with a Gaussian prior on each component, whose variance follows from its norm.

    No ridge penalty exceeds the spectral norm of noise with `noise_variance`.
    """
    als_state.reset_factors(start)
    row_count, column_count = observed.shape
    ridge_numerator = noise_variance * sqrt(row_count * column_count)
    max_ridge = sqrt(noise_variance) * observed.noise_spectral_norm
    while True:
        ridges = ridge_numerator / (als_state.compute_term_norms() + FLOAT32_MIN_DENOMINATOR)
        residual, change = als_state.run_sweep(ridges.clip(max=max_ridge))
        yield Step(
            als_state.get_model(),
            residual=residual,
            change=change,
            stopping_measure=change / max(residual, _PRIOR_MIN_RESIDUAL),
        )
