"""The loop that the ALS solvers of CP and Tucker models share: noise estimate, restarts and stopping."""

from collections.abc import Generator as StepGenerator
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from math import sqrt
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from kernels.data.observed import Observed
from kernels.factorization.als_sweeps import FLOAT32_MIN_STEP
from kernels.factorization.relaxation import AdaptiveRelaxation
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR, FLOAT64_MIN_DENOMINATOR
from kernels.solver.exceptions import ConvergenceWarning
from kernels.solver.generalization import diagnose_magnitude, diagnose_parameter_count, has_predicted_entries
from kernels.solver.protocols import Model
from kernels.solver.steps import Step

# All constants are empirical, from random CP and Tucker tensors with and without noise, and a color image.
SHRINKAGE_DEFAULT_TOL = 1e-6
# Weight of the squared ratio of the step to the residual in the stopping measure.
_SHRINKAGE_NOISY_MEASURE_WEIGHT = 0.03
# With this many entries for each parameter, the search uses the full penalties, which keep weak components
# small until the strong ones are fitted. With fewer they would suppress all, so they fall with the square of
# the count.
_SHRINKAGE_FULL_PENALTY_OVERSAMPLING = 7
# Every second trial multiplies the penalties by this gain, which finds components close to the noise level.
_SHRINKAGE_WEAK_TRIAL_GAIN = 0.1
# Upper limits of a relative ridge. During the search, a component at the limit can still grow again.
_SHRINKAGE_SEARCH_MAX_RIDGE = 5.0
_SHRINKAGE_FINAL_MAX_RIDGE = 100.0
# A trial of the search ends when its step is below this multiple of its residual, or after this many sweeps.
_SHRINKAGE_STALL_RATIO = 0.03
_SHRINKAGE_MAX_TRIAL_SWEEPS = 100
# The search starts no trial after this many sweeps, nor a third one after visiting this many entries.
_SHRINKAGE_MAX_SEARCH_SWEEPS = 800
_SHRINKAGE_MAX_SEARCH_ENTRIES = 2e6
# The search ends when this many trials have repeated the best residual, to this relative tolerance.
_SHRINKAGE_MAX_REPEATS = 2
_SHRINKAGE_AGREEMENT_TOLERANCE = 0.002
# A trial is accepted at once if there are this many entries for each parameter, and its weakest component has
# this multiple of the energy that noise would give it.
_SHRINKAGE_SAFE_OVERSAMPLING = 10
_SHRINKAGE_MIN_SIGNAL_RATIO = 10.0
# With fewer entries for each parameter, most trials end in a local minimum.
_SHRINKAGE_SCARCE_OVERSAMPLING = 3
# A fit that only initializes another ends at this relative residual.
_SHRINKAGE_ROUGH_RESIDUAL = 0.01
# Lower limit of the residual's degrees of freedom, as a fraction of the entry count.
_SHRINKAGE_MIN_FREE_FRACTION = 0.1
# Upper limit of the over-relaxation factor.
_SHRINKAGE_MAX_RELAXATION = 1.7


class SweepSettings(NamedTuple):
    """The parameters of one sweep."""

    parameter_variance: float  # Of the least-squares estimate of one parameter, in an orthonormal basis.
    max_ridge: float
    relaxation: float
    dtype: DTypeLike

    def compute_ridges(self, parameter_energies: Array) -> Array:
        """Return the Wiener ridge of components with these squared norms per parameter."""
        ridges = self.parameter_variance / (parameter_energies + FLOAT64_MIN_DENOMINATOR)
        return np.minimum(ridges, self.max_ridge)


class SweepResult[M](NamedTuple):
    """The model after a sweep, with the squared norms of its residual and step on the observed entries."""

    model: M
    squared_residual: float
    squared_step: float
    effective_parameter_count: float
    min_parameter_energy: float  # The squared norm of the weakest component, per parameter.


class SweepState[M](Protocol):
    """The operations that depend on the format of the model."""

    parameter_count: int  # The degrees of freedom of the model.

    def compute_initial_model(self, rng: Generator, start: M | None) -> M:
        """Return `start` at the required rank, or a first estimate if it is None."""

    def compute_restart_model(self, rng: Generator) -> M:
        """Return a new start, after a trial that may have ended in a local minimum."""

    def make_constant_model(self, value: float) -> M:
        """Return the model whose entries all equal `value`."""

    def run_sweep(self, model: M, settings: SweepSettings) -> SweepResult[M]:
        """Refit every parameter of `model` once."""


class _RatedSweep[M: Model](NamedTuple):
    """A sweep, its estimated squared error on new entries, and its weakest component's signal ratio."""

    step: Step[M]
    error_variance: float
    min_signal_ratio: float


class ShrinkageSweeps[M: Model]:
    """ALS with ridge penalties that are proportional to the estimated error variance, so zero on exact data.

    A search with limited penalties, restarted if entries are few or a component is weak, is followed by
    sweeps with the full penalties. The error variance is estimated by generalized cross-validation. If it
    ends above the variance of the data, the estimate is the mean.
    """

    def __init__(self, observed: Observed, state: SweepState[M], *, allow_mean_fill: bool = True) -> None:
        self._observed = observed
        self._state = state
        self._parameter_count = state.parameter_count
        self._has_missing_entries = has_predicted_entries(observed)
        self._allow_mean_fill = allow_mean_fill and self._has_missing_entries
        self._data_variance = float(np.var(observed.values, dtype=float))
        self._repeat_count: int | None = None  # The trials that reproduced the search's best residual.

    def iterate_steps(self, observed: Observed, start: M | None, rng: Generator) -> Iterator[Step[M]]:
        """Yield the estimate after each sweep."""
        model = self._state.compute_initial_model(rng, start)
        error_variance = self._data_variance
        if start is not None:
            error_variance = float(np.mean((observed.values - model.predict(*observed.indices)) ** 2))
        if observed.size >= self._parameter_count:
            best = yield from self._search(model, error_variance, rng, is_warm_start=start is not None)
            model = best.step.model
            error_variance = best.error_variance
        for sweep in self._iterate_sweeps(model, error_variance, 1.0, _SHRINKAGE_FINAL_MAX_RIDGE):
            step = sweep.step
            squared_ratio = step.change**2 / max(step.residual**2, FLOAT64_MIN_DENOMINATOR)
            step = replace(
                step, stopping_measure=min(step.change, _SHRINKAGE_NOISY_MEASURE_WEIGHT * squared_ratio)
            )
            is_stalled = squared_ratio < _SHRINKAGE_STALL_RATIO**2
            if self._allow_mean_fill and is_stalled and sweep.error_variance > self._data_variance > 0:
                step = self._replace_with_mean(step)
            yield step

    def iterate_diagnosed_steps(
        self, observed: Observed, start: M | None, rng: Generator, tol: float
    ) -> Iterator[Step[M]]:
        """Yield the steps of `iterate_steps`. One that meets `tol` has a warning if it is unreliable."""
        for step in self.iterate_steps(observed, start, rng):
            yield replace(step, warning=self._diagnose_step(step)) if step.has_converged(tol) else step

    def compute_rough_fit(self, model: M) -> Step[M]:
        """Return the result of one trial from `model`, to initialize another format."""
        for sweep in self._iterate_trial(model, self._data_variance, 1.0):
            if sweep.step.residual < _SHRINKAGE_ROUGH_RESIDUAL:
                break
        return sweep.step

    def _diagnose_step(self, step: Step[M]) -> ConvergenceWarning | None:
        """Return a warning if the observed entries do not determine ``step.model``, and otherwise None."""
        if not self._has_missing_entries:
            return None
        return (
            step.warning
            or diagnose_parameter_count(self._observed, self._parameter_count)
            or diagnose_magnitude(self._observed, step.model, step.residual)
            or self._diagnose_search(step)
        )

    def _diagnose_search(self, step: Step[M]) -> ConvergenceWarning | None:
        """Return a warning if entries are scarce, and `step` is an inexact fit that no restart confirmed."""
        is_scarce = self._observed.size < _SHRINKAGE_SCARCE_OVERSAMPLING * self._parameter_count
        if not is_scarce or self._repeat_count != 0 or step.residual < _SHRINKAGE_ROUGH_RESIDUAL:
            return None
        reason = "the fit may be a local minimum, since no restart reproduced it"
        return ConvergenceWarning(f"{reason}. Lower the rank, or observe more entries.", reason=reason)

    def _replace_with_mean(self, step: Step[M]) -> Step[M]:
        """Return `step` with the mean of the observed values as its model, and a warning."""
        observed = self._observed
        reason = "the model predicts no better than the mean, so the estimate is the mean"
        return replace(
            step,
            model=self._state.make_constant_model(float(np.mean(observed.values, dtype=float))),
            residual=sqrt(self._data_variance * observed.size) / observed.norm,
            warning=ConvergenceWarning(f"{reason}. Lower the rank, or observe more entries.", reason=reason),
        )

    def _search(
        self, model: M, error_variance: float, rng: Generator, *, is_warm_start: bool
    ) -> StepGenerator[Step[M], None, _RatedSweep[M]]:
        """Run trials from `model` and new starts. Yield the best estimate so far, and return its sweep."""
        best = None
        sweep_count = 0
        repeat_count = 0
        penalty_gains = cycle((1.0, _SHRINKAGE_WEAK_TRIAL_GAIN))
        is_well_sampled = self._observed.size > _SHRINKAGE_SAFE_OVERSAMPLING * self._parameter_count
        while sweep_count < _SHRINKAGE_MAX_SEARCH_SWEEPS:
            for sweep in self._iterate_trial(model, error_variance, next(penalty_gains)):
                sweep_count += 1
                if best is None or sweep.step.residual < best.step.residual:
                    yield sweep.step
                else:
                    yield replace(best.step, can_stop=False)
            is_over_budget = sweep_count * self._observed.size > _SHRINKAGE_MAX_SEARCH_ENTRIES
            is_last_trial = is_over_budget and is_warm_start
            if best is not None:
                difference = abs(sweep.step.residual - best.step.residual)
                is_repeated = difference < _SHRINKAGE_AGREEMENT_TOLERANCE * best.step.residual
                repeat_count += is_repeated
                is_last_trial = is_over_budget or repeat_count == _SHRINKAGE_MAX_REPEATS
            if best is None or sweep.step.residual < best.step.residual:
                best = sweep
            if is_last_trial or (is_well_sampled and best.min_signal_ratio > _SHRINKAGE_MIN_SIGNAL_RATIO):
                break
            model = self._state.compute_restart_model(rng)
            error_variance = self._data_variance
        assert best is not None
        self._repeat_count = repeat_count
        return best

    def _iterate_trial(
        self, model: M, error_variance: float, penalty_gain: float
    ) -> Iterator[_RatedSweep[M]]:
        """Yield the search's sweeps from `model` until they stall."""
        oversampling = self._observed.size / self._parameter_count
        penalty_gain *= min(oversampling / _SHRINKAGE_FULL_PENALTY_OVERSAMPLING, 1) ** 2
        sweeps = self._iterate_sweeps(model, error_variance, penalty_gain, _SHRINKAGE_SEARCH_MAX_RIDGE)
        for sweep in islice(sweeps, _SHRINKAGE_MAX_TRIAL_SWEEPS):
            yield sweep
            if sweep.step.change < _SHRINKAGE_STALL_RATIO * sweep.step.residual:
                return

    def _iterate_sweeps(
        self, model: M, error_variance: float, penalty_gain: float, max_ridge: float
    ) -> Iterator[_RatedSweep[M]]:
        """Yield sweeps from `model`, each with penalties from the error variance of its predecessor."""
        observed = self._observed
        variance_gain = penalty_gain / observed.density
        if not self._has_missing_entries and observed.size <= self._parameter_count:
            variance_gain = 0.0  # The model can reproduce the data, and no entry is left to estimate noise.
        relaxation = AdaptiveRelaxation()
        dtype: DTypeLike = np.float32
        while True:
            settings = SweepSettings(
                parameter_variance=variance_gain * min(error_variance, self._data_variance),
                max_ridge=max_ridge,
                relaxation=min(relaxation.factor, _SHRINKAGE_MAX_RELAXATION),
                dtype=dtype,
            )
            sweep = self._state.run_sweep(model, settings)
            model = sweep.model
            residual = sqrt(sweep.squared_residual) / observed.norm
            change = sqrt(sweep.squared_step) / observed.norm
            free_fraction = max(
                1 - sweep.effective_parameter_count / observed.size, _SHRINKAGE_MIN_FREE_FRACTION
            )
            error_variance = sweep.squared_residual / observed.size / free_fraction**2
            signal_ratio = (
                sweep.min_parameter_energy * observed.density / max(error_variance, FLOAT32_MIN_DENOMINATOR)
            )
            step = Step(model, residual=residual, change=change, stopping_measure=change)
            yield _RatedSweep(step, error_variance, signal_ratio)
            relaxation.record_sweep(change)
            if change < FLOAT32_MIN_STEP:
                dtype = np.float64
